"""Registering, staying registered, and being replaced."""

import logging
import threading
import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

import agent_reach
from agent_reach import AgentEndpoint, Client
from agent_reach.concurrency import backoff
from agent_reach.provider import channels, registration
from agent_reach.provider.channels import QUIET_PERIOD_SECONDS
from registry.actions.endpoints import purge_endpoint
from registry.models import Endpoint, Incident
from tests.support.client_library.client_fixtures import is_registered, list_agent_ids
from tests.support.clients.api_client import ApiClient
from tests.support.environment import ADMIN_API_KEY, make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.handlers import create_client, register_handler

CONFIG = "capabilities: [{name: echo}]\nhealth_check: {interval_seconds: 0.5, unhealthy_after: 6}"
UNUSED_URL = "http://127.0.0.1:1/"


@pytest.fixture(autouse=True)
def _shorten_backoff(monkeypatch):
    monkeypatch.setattr(backoff, "MAX_BACKOFF_SECONDS", 0.1)


def run_due_health_checks(deployment):
    """Check every endpoint, as if the previous check had been 5 s ago."""
    Endpoint.objects.update(check_claimed_at=timezone.now() - timedelta(seconds=5))
    deployment.run_task("routing.tasks.check_health")


def test_server_accepts_only_its_own_token(admin, capability):
    with register_handler(admin, capability, len, auth_token="own-token") as handle:
        origin = handle.endpoint.health_check_url.removesuffix("/healthz")
        for token in None, "wrong", ADMIN_API_KEY:
            assert ApiClient(origin, token).post("/reach").status == 401
        assert ApiClient(origin, "own-token").post("/reach").status == 200


def test_server_accepts_a_large_payload(admin, client, capability):
    with register_handler(admin, capability, len):
        assert client.reach(capability, "a" * 5_000_000, channels=["http"]) == 5_000_000


def test_advertise_host_and_port_are_registered(admin, capability):
    port = reserve_port()
    with register_handler(admin, capability, len, advertise_host="localhost", port=port) as handle:
        assert handle.endpoint.health_check_url == f"http://localhost:{port}/healthz"


def test_port_in_use_raises_in_wait_ready(admin, client, capability):
    port = reserve_port()
    with register_handler(admin, capability, len, port=port):
        handle = client.register(AgentEndpoint(capabilities=[capability]), handler=len, port=port)
        with handle, pytest.raises(agent_reach.InvalidRequest, match=f"port={port}"):
            handle.wait_ready()


def test_unexpected_error_raises_in_wait_ready(client, capability):
    handle = client.register(AgentEndpoint(capabilities=[capability]), handler=len, port=70_000)
    with handle, pytest.raises(agent_reach.InvalidRequest, match="port"):
        handle.wait_ready()


def test_wait_ready_timeout_names_the_endpoint_and_the_relay():
    relay_url = f"http://127.0.0.1:{reserve_port()}"
    handle = Client(relay_url, "key").register(AgentEndpoint("search-1", ["search"], url=UNUSED_URL))
    with handle, pytest.raises(agent_reach.ReachTimeout, match=f"search-1.*timeout=0.05.*{relay_url}"):
        handle.wait_ready(0.05)


def test_server_listens_on_the_port_of_the_endpoint_url(admin, client, capability):
    with register_handler(admin, capability, len, url=f"http://127.0.0.1:{reserve_port()}/behind/a/proxy"):
        assert client.reach(capability, "ab", channels=["http"]) == 2


def test_rejection_is_raised_and_logged(client, caplog):
    with client.register(AgentEndpoint(make_unique_name("agent"), ["a"], url="nowhere")) as handle:
        with pytest.raises(agent_reach.InvalidRequest) as raised:
            handle.wait_ready()
        assert raised.value.problem["field"] == "url"
    assert f"{handle.agent_id}: {raised.value}" in caplog.text


def test_pending_capability_is_logged(admin, caplog):
    capability = make_unique_name("capability")
    with register_handler(admin, capability, len) as handle:
        assert handle.pending_capabilities == [capability]
        assert f"{capability} is pending" in caplog.text


def test_quota_rejection_is_logged_and_retried_after_the_backoff(deployment, caplog, monkeypatch):
    assert registration.REJECTION_BACKOFF_SECONDS == 10
    monkeypatch.setattr(registration, "REJECTION_BACKOFF_SECONDS", 0.5)
    relay = deployment.start_relay(config="capabilities: [{name: echo}]\nquotas: {endpoints: 1}")
    client = create_client(relay.create_api_key(provides=["echo"]))
    first = client.register(AgentEndpoint("first", ["echo"], url=UNUSED_URL)).wait_ready()
    with first, client.register(AgentEndpoint("second", ["echo"]), handler=len) as second:
        with pytest.raises(agent_reach.AccessDenied, match=r"quotas\.endpoints=1") as raised:
            second.wait_ready()
        assert raised.value.code == "quota_exceeded"
        (record,) = [record for record in caplog.records if "quotas.endpoints=1" in record.getMessage()]
        assert record.levelno == logging.ERROR
        first.close()
        wait_until(lambda: is_registered(relay, "second"))
        assert time.time() - record.created >= 0.5


def test_relay_outage_evicts_only_the_agents_that_stopped(deployment):
    relay = deployment.start_relay(config=CONFIG)
    running_ids, stopped_ids = set("abcdefgh"), set("ij")
    with ExitStack() as exit_stack:
        for agent_id in running_ids:
            handle = create_client(relay).register(AgentEndpoint(agent_id, ["echo"], url=UNUSED_URL))
            exit_stack.enter_context(handle).wait_ready()
        for agent_id in stopped_ids:
            relay.post("/api/register", agent_id=agent_id, capabilities=["echo"], url=UNUSED_URL).assert_ok()
            relay.post(f"/api/endpoints/{agent_id}/heartbeat").assert_ok()
        run_due_health_checks(deployment)
        assert list_agent_ids(relay, health="healthy") == running_ids | stopped_ids

        port, outage = relay.port, timedelta(minutes=10)
        relay.stop()
        Endpoint.objects.update(heartbeat_at=F("heartbeat_at") - outage)
        restarted_at = timezone.now()
        relay = deployment.start_relay(port=port)
        assert relay.port == port  # it starts to listen
        run_due_health_checks(deployment)
        wait_until(lambda: Endpoint.objects.filter(heartbeat_at__gte=restarted_at).count() == len(running_ids))
        for _ in range(6):
            run_due_health_checks(deployment)
        assert list_agent_ids(relay, health="unreachable") == stopped_ids
        assert list_agent_ids(relay, health="healthy") == running_ids
        assert set(Incident.objects.values_list("agent_id", flat=True)) == stopped_ids


def test_registration_waits_for_a_relay_to_start(deployment):
    port = reserve_port()
    client = Client(f"http://127.0.0.1:{port}", ADMIN_API_KEY)
    with client.register(AgentEndpoint("echo-1", ["echo"]), handler=len) as handle:
        with pytest.raises(agent_reach.ReachTimeout):
            handle.wait_ready(0.05)
        relay = deployment.start_relay(port=port, config=CONFIG)
        assert relay.port == port  # it starts to listen
        handle.wait_ready()
        assert relay.reach("echo", "ab").assert_ok()["result"] == 2


def test_purged_endpoint_registers_again(admin, shared_deployment, capability):
    with register_handler(admin, capability, len) as handle:
        purge_endpoint(handle.agent_id, "a test")

        def list_events():
            return [entry["event"] for entry in shared_deployment.list_journal_entries(handle.agent_id)]

        wait_until(lambda: list_events().count("registered") == 2)


def test_replaced_process_cannot_deregister_its_successor(admin, client, capability):
    endpoint = AgentEndpoint(make_unique_name("agent"), [capability])
    old_handle = client.register(endpoint, handler=lambda _: "old").wait_ready()
    with client.register(endpoint, handler=lambda _: "new").wait_ready():
        old_handle.close()
        assert admin.reach(capability).assert_ok()["result"] == "new"


def test_agent_reclaims_its_id_from_a_dead_instance(admin, shared_deployment, capability, monkeypatch):
    monkeypatch.setattr(registration, "REJECTION_BACKOFF_SECONDS", 0.1)

    def get_result_after_health_check():
        Endpoint.objects.filter(agent_id=handle.agent_id).update(check_claimed_at=timezone.now() - timedelta(seconds=5))
        shared_deployment.run_task("routing.tasks.check_health")
        return admin.reach(capability, "ab").json().get("result")

    with register_handler(admin, capability, len) as handle:
        dead_instance = {"health_check_url": f"http://127.0.0.1:{reserve_port()}/", "instance_id": "from-a-backup"}
        admin.post("/api/register", agent_id=handle.agent_id, capabilities=[capability], **dead_instance).assert_ok()
        assert wait_until(get_result_after_health_check) == 2


@pytest.mark.parametrize("has_agent_ids", [False, True], ids=["generated IDs", "fixed IDs"])
def test_redeploying_and_scaling_under_load_fails_no_call(deployment, relays, thread_pool, monkeypatch, has_agent_ids):
    if len(relays) > 1:
        monkeypatch.setattr(channels, "QUIET_PERIOD_SECONDS", QUIET_PERIOD_SECONDS)
    capability, stopped = relays[0].create_capability(), threading.Event()

    def start_replica(index):
        endpoint = AgentEndpoint(f"replica-{index}" if has_agent_ids else None, [capability])
        return create_client(relays[0]).register(endpoint, handler=time.sleep).wait_ready()

    def count_statuses(relay):
        return Counter(relay.reach(capability, 0.05).status for _ in iter(stopped.is_set, True))

    def check_fleet(expected_count):
        run_due_health_checks(deployment)
        assert len(list_agent_ids(relays[0])) == expected_count
        for relay in relays:
            assert relay.reach(capability, 0.05).status == 200

    replicas = [start_replica(0), start_replica(1)]
    check_fleet(2)
    callers = [thread_pool.submit(count_statuses, relay) for relay in relays * 3]
    try:
        replicas[0].close()  # stop, then start
        replicas[0] = start_replica(0)
        check_fleet(2)
        old_replica, replicas[1] = replicas[1], start_replica(1)  # start, then stop
        old_replica.close()
        extra_replicas = [start_replica(index) for index in range(2, 10)]
        check_fleet(10)
        list(thread_pool.map(agent_reach.Handle.close, extra_replicas))
        check_fleet(2)
    finally:
        stopped.set()
        status_counts = sum((caller.result() for caller in callers), Counter())
        for replica in replicas:
            replica.close()
    assert status_counts.keys() == {200}
    assert not Incident.objects.exists()


def test_only_generated_agent_ids_are_pruned(deployment):
    client = create_client(deployment.start_relay(config=CONFIG))
    for agent_id in None, "named@home":
        client.register(AgentEndpoint(agent_id, ["echo"]), handler=len).wait_ready().close()
    Endpoint.objects.update(heartbeat_at=timezone.now() - timedelta(days=30))
    deployment.run_task("routing.tasks.prune")
    assert list(Endpoint.objects.values_list("agent_id", flat=True)) == ["named@home"]
