"""Two relays during outages of PostgreSQL and Redis, and during restarts."""

import asyncio
import http.client
import signal
import threading
import time
from contextlib import closing, contextmanager
from unittest.mock import Mock

import pytest
import urllib3
from redis import Redis

from routing.limits.limiter import LimiterId, LimitScope
from routing.limits.redis_quota import RedisQuota
from routing.limits.registry import LimiterRegistry
from routing.table import RoutingTable
from routing.transports.registry import TransportRegistry
from tests.support.deployments.relay_process import ProcessDeployment
from tests.support.polling import run_concurrently, wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.stub_agent import count_calls

pytestmark = pytest.mark.production


@pytest.fixture
def deployment(private_servers, tmp_path):
    with closing(ProcessDeployment(tmp_path, private_servers, fork=True)) as deployment:
        yield deployment


@pytest.fixture
def relays(relays, deployment):
    """Two relays that have counted each other, which determines their shares of a limit without Redis."""

    def read_heartbeats():
        return {row["seen_at"] for row in deployment.execute_sql("SELECT seen_at FROM registry_relayinstance")}

    for _ in range(2):  # a relay counts at one heartbeat, and has applied the count by the next
        previous = read_heartbeats()
        wait_until(lambda previous=previous: previous.isdisjoint(read_heartbeats()))
    return relays


@contextmanager
def generate_traffic(thread_pool, send_call, caller_count=6):
    """Call `send_call(caller_index)` in a loop per caller, for at most a minute. Assert that every call succeeds."""
    stop_event, responses, deadline = threading.Event(), [], time.monotonic() + 60

    def send_calls(caller_index):
        while not stop_event.wait(0.01) and time.monotonic() < deadline:
            responses.append(send_call(caller_index))

    callers = [thread_pool.submit(send_calls, index) for index in range(caller_count)]
    try:
        yield responses
    finally:
        stop_event.set()
    for caller in callers:
        caller.result()
    assert [response for response in responses if response.status != 200] == []


def wait_for_more_responses(responses, count=40):
    expected_count = len(responses) + count
    wait_until(lambda: len(responses) >= expected_count)


def test_calls_succeed_while_redis_and_then_postgres_is_suspended(
    private_servers, deployment, relays, new_agent, thread_pool
):
    capability, agent = relays[0].create_capability(), new_agent(delay=0.05)
    relays[0].register(agent, capability, max_concurrency=4)
    relays[1].wait_for_endpoint(agent)
    relays[0].reach(capability, session="known").assert_ok()
    idempotency_header = {"Idempotency-Key": "during the outage"}

    with generate_traffic(
        thread_pool, lambda index: relays[index % 2].reach(capability, timeout_ms=10_000)
    ) as responses:
        wait_for_more_responses(responses)
        with private_servers.suspend_server(private_servers.redis):
            wait_for_more_responses(responses, 100)
        private_servers.restart_redis()
        wait_until(lambda: all("Redis is available again" in relay.output for relay in relays))
        assert agent.max_in_flight_count <= 5  # for a moment, one relay may hold more than its share

        with private_servers.suspend_server(private_servers.postgres):
            write_requests = [
                lambda: relays[0].post("/api/keys", name="during"),
                lambda: relays[0].reach(capability, headers=idempotency_header, timeout_ms=1000),
                lambda: relays[0].reach(capability, session="new", timeout_ms=1000),
            ]
            rejections = run_concurrently(3, lambda index: write_requests[index]())
            assert {response.problem for response in rejections} == {(503, "unavailable")}
            assert [response["delivered"] for response in rejections] == ["no", "no", "no"]
            relays[0].reach(capability, session="known").assert_ok()
            relays[0].with_api_key(None).get("/readyz").assert_ok()
            wait_for_more_responses(responses)
        wait_until(lambda: relays[0].reach(capability, headers=idempotency_header).status == 200)

    assert deployment.list_journal_entries("during") == []
    agent.max_in_flight_count = 0
    run_concurrently(12, lambda _: relays[1].reach(capability).assert_ok())
    assert agent.max_in_flight_count == 4  # one relay can use the whole limit again
    assert [row["event"] for row in deployment.list_journal_entries(agent.id)] == ["registered", "serving"]
    count_sql = "SELECT sum(count) AS n FROM routing_statistic WHERE kind = 'attempt'"
    wait_until(lambda: deployment.execute_sql(count_sql) == [{"n": count_calls(agent)}])


def test_concurrency_limit_holds_during_a_quick_redis_restart(private_servers, relays, new_agent, thread_pool):
    capability, agent = relays[0].create_capability(), new_agent(delay=3)
    relays[0].register(agent, capability, max_concurrency=4)
    relays[1].wait_for_endpoint(agent)
    first_calls = thread_pool.submit(run_concurrently, 4, lambda _: relays[0].reach(capability).assert_ok())
    wait_until(lambda: agent.in_flight_count == 4)
    private_servers.restart_redis()
    agent.delay = 0.5
    run_concurrently(6, lambda _: relays[1].reach(capability).assert_ok())
    first_calls.result()
    # A relay that has noticed uses its share of the limit, in addition to the permits that the other holds.
    has_noticed_outage = "Redis is unavailable" in relays[1].output
    assert agent.max_in_flight_count <= (6 if has_noticed_outage else 4)


def test_rolling_restart_under_load_loses_no_call(deployment, relays, new_agent, thread_pool):
    capability, agent = relays[0].create_capability(), new_agent(delay=0.2)
    relays[0].register(agent, capability)
    relays[1].wait_for_endpoint(agent)

    def call_with_failover(index):
        """Like a proxy, fail over only if the connection is refused."""
        try:
            return relays[index % 2].reach(capability)
        except urllib3.exceptions.NewConnectionError:
            return relays[1 - index % 2].reach(capability)

    with generate_traffic(thread_pool, call_with_failover, caller_count=10) as responses:
        for relay in relays:
            wait_for_more_responses(responses)
            relay.process.send_signal(signal.SIGTERM)
            wait_until(lambda relay=relay: relay.get("/readyz").status == 503)
            assert relay.process.wait(30) == 0
            last_relay = deployment.start_relay(port=relay.port)
        wait_for_more_responses(responses)
    assert count_calls(agent) == len(responses)
    assert last_relay.process.poll() is None
    count_sql = "SELECT sum(count) AS n FROM routing_statistic WHERE kind = 'call'"
    wait_until(lambda: deployment.execute_sql(count_sql) == [{"n": len(responses)}])


def test_connection_during_shutdown_is_served_or_refused_but_never_reset(deployment):
    relay = deployment.start_relay()

    def connect_until_refused(_):
        served_count = 0
        while True:
            with closing(http.client.HTTPConnection("127.0.0.1", relay.port, timeout=30)) as connection:
                try:
                    connection.request("GET", "/healthz")
                except ConnectionRefusedError:
                    return served_count
                assert connection.getresponse().status == 200
            served_count += 1

    relay.process.send_signal(signal.SIGTERM)
    assert sum(run_concurrently(8, connect_until_refused)) > 0
    assert relay.process.wait(30) == 0


def test_redis_quota_reconnects_when_redis_has_become_a_replica(private_servers):
    url = f"redis://127.0.0.1:{private_servers.redis_port}/0"

    async def count_connections_in_three_syncs():
        registry = LimiterRegistry(RoutingTable(TransportRegistry()))
        quota = RedisQuota(url, registry, Mock(id="relay", live_relay_count=1))
        limiter = registry.get_limiter(LimiterId(LimitScope.ENDPOINT, "agent"), 1, None)
        count_before = redis.info()["total_connections_received"]
        for _ in range(3):
            limiter.acquired_count = 1
            quota._changed_limiters.add(limiter)
            await quota.sync_once()
        return redis.info()["total_connections_received"] - count_before

    with Redis.from_url(url) as redis:
        redis.replicaof("127.0.0.1", reserve_port())
        assert asyncio.run(count_connections_in_three_syncs()) == 3
