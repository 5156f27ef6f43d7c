"""Calls between a caller and a handler in the same process."""

import asyncio
import json
import random
from hashlib import sha256

import pytest

import agent_reach
from agent_reach import AgentEndpoint, current_call
from registry.models import Endpoint
from tests.support.client_library.client_fixtures import get_statistics
from tests.support.environment import make_unique_name
from tests.support.polling import run_concurrently, wait_until
from tests.support.stubs.handlers import create_client, echo_or_fail, get_outcome_code, reach_async, register_handler

IN_PROCESS = ["in_process"]


def get_trace_id(payload):
    return current_call().trace_id


def get_used_channel(deployment, client, capability, **options):
    """Call a capability whose handler is `get_trace_id`, and return the channel in its call log entry."""
    entry = deployment.wait_for_call_log_entry({"trace_id": client.reach(capability, None, **options)})
    return entry["attempts"][0]["channel"]


@pytest.mark.parametrize(
    ("options", "expected_channel"),
    [
        ({}, "in_process"),
        ({"require": {"dc": "a"}}, "in_process"),
        ({"session": "s"}, "http"),
        ({"idempotency_key": "once"}, "http"),
        ({"prefer": {"dc": "b"}}, "http"),
    ],
    ids=str,
)
def test_http_handler_is_called_in_process_unless_the_call_needs_the_relay(
    admin, shared_deployment, client, capability, options, expected_channel
):
    with register_handler(admin, capability, get_trace_id, metadata={"dc": "a"}):
        assert get_used_channel(shared_deployment, client, capability, **options) == expected_channel


def test_limited_api_key_calls_through_the_relay(admin, shared_deployment, capability):
    limited_client = create_client(admin.create_api_key(reaches=["*"], max_concurrency=5))
    with register_handler(admin, capability, get_trace_id):
        assert get_used_channel(shared_deployment, limited_client, capability) == "http"


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        ({"require": {"dc": "b"}}, "no_endpoint"),
        ({"timeout": 5}, "invalid_request"),
        ({"timeout_ms": 0}, "invalid_request"),
    ],
    ids=str,
)
def test_unsatisfiable_options_get_the_relays_error(admin, client, capability, options, expected_code):
    with register_handler(admin, capability, len, metadata={"dc": "a"}):
        assert get_outcome_code(client, capability, "", **options) == expected_code


def test_pending_capability_is_served_once_approved(admin, client):
    capability = make_unique_name("capability")
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS):
        assert get_outcome_code(client, capability) == "capability_pending"
        admin.post(f"/api/capabilities/{capability}/approve").assert_ok()
        wait_until(lambda: get_outcome_code(client, capability) == "ok")


def test_grants_of_the_callers_api_key_apply(admin, capability, unauthorized_client):
    caller = admin.create_api_key(reaches=[capability])
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS):
        assert get_outcome_code(create_client(caller), capability) == "ok"
        assert get_outcome_code(create_client(unauthorized_client), capability) == "forbidden"
        assert get_outcome_code(create_client(admin.with_api_key("unknown")), capability) == "unauthenticated"
        admin.delete(f"/api/keys/{caller.key_id}").assert_ok()
        wait_until(lambda: get_outcome_code(create_client(caller), capability) == "unauthenticated")


def test_drained_endpoint_gets_no_calls(admin, client, capability):
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS) as handle:
        assert get_outcome_code(client, capability) == "ok"
        admin.patch(f"/api/endpoints/{handle.agent_id}", drained=True).assert_ok()
        wait_until(lambda: get_outcome_code(client, capability) == "no_endpoint")


def test_aliases_versions_and_schemas_apply(admin, client):
    alias = make_unique_name("alias")
    capability = admin.create_capability(default_version="1", aliases=[alias])
    schemas = {"input_schema": {"required": ["n"]}, "output_schema": {"type": "integer"}}
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", **schemas).assert_ok()
    with register_handler(admin, capability, lambda payload: payload["n"], IN_PROCESS):
        assert client.reach(alias, {"n": 1}) == 1
        with pytest.raises(agent_reach.InvalidRequest, match=r"payload\.n: .* required") as raised:
            client.reach(capability, {})
        assert raised.value.code == "invalid_payload"
        assert get_outcome_code(client, capability, {"n": "one"}) == "invalid_result"
        assert get_outcome_code(client, capability, {"n": 1}, schema_version="2") == "schema_incompatible"


def test_open_breaker_rejects_calls_and_is_reported(admin, client):
    capability = admin.create_capability(policy={"circuit_breaker": {"open_state_seconds": 600}})
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS) as handle:
        assert [get_outcome_code(client, capability, "fail") for _ in range(5)] == ["upstream_error"] * 5
        assert get_outcome_code(client, capability, "fail") == "no_endpoint"
        wait_until(lambda: admin.get(f"/api/endpoints/{handle.agent_id}")["breaker"] == "open")


def test_breaker_closes_after_a_successful_probe(admin, client):
    capability = admin.create_capability(policy={"circuit_breaker": {"open_state_seconds": 0.2}})
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS) as handle:
        for _ in range(5):
            get_outcome_code(client, capability, "fail")
        wait_until(lambda: admin.get(f"/api/endpoints/{handle.agent_id}")["breaker"] != "closed")
        wait_until(lambda: get_outcome_code(client, capability) == "ok")
        wait_until(lambda: admin.get(f"/api/endpoints/{handle.agent_id}")["breakers"] == {"in_process": "closed"})


def test_failed_call_that_is_not_idempotent_stays_in_process(admin, client, pool):
    capability, remote_agent = pool({})
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS):
        assert get_outcome_code(client, capability, "fail") == "upstream_error"
    assert remote_agent.calls == []


def test_failed_idempotent_call_continues_at_the_relay_in_the_same_trace(admin, client, pool):
    (capability, remote_agent), trace_ids = pool({}), []
    with register_handler(admin, capability, lambda _: trace_ids.append(get_trace_id(None)) or 1 / 0, IN_PROCESS):
        assert client.reach(capability, "payload", idempotent=True) == "payload"
    (trace_id,) = trace_ids
    assert trace_id in remote_agent.calls[0].headers["traceparent"]
    assert remote_agent.calls[0].headers["Reach-Hops"] == "1"


def test_in_process_attempt_counts_towards_max_attempts(admin, client, pool):
    capability, remote_agent = pool({"status": 500}, policy={"max_attempts": 3, "retry_backoff": {"base_ms": 0}})
    with register_handler(admin, capability, echo_or_fail, IN_PROCESS):
        assert get_outcome_code(client, capability, "fail", idempotent=True) == "upstream_error"
    assert len(remote_agent.calls) == 2


@pytest.mark.parametrize("reach", [agent_reach.Client.reach, reach_async])
def test_blocked_handler_delays_neither_its_timeout_nor_other_calls_nor_heartbeats(
    admin, shared_deployment, client, capability, blocking_handler, reach
):
    def get_heartbeat_time():
        return Endpoint.objects.get(agent_id=handle.agent_id).heartbeat_at

    with register_handler(admin, capability, lambda blocks: blocks and blocking_handler(None), IN_PROCESS) as handle:
        with pytest.raises(agent_reach.ReachTimeout) as raised:
            reach(client, capability, True, timeout_ms=100)
        assert raised.value.delivered == "unknown"
        assert reach(client, capability, False) is False
        previous_heartbeat_time = get_heartbeat_time()
        wait_until(lambda: get_heartbeat_time() != previous_heartbeat_time)
        assert shared_deployment.wait_for_call_log_entry({"trace_id": raised.value.trace_id})["in_doubt"]
        blocking_handler.released.set()


def test_payload_and_result_are_copied(admin, client, capability):
    stored_result, payload = {"items": []}, {"items": [1]}
    with register_handler(admin, capability, lambda received: received["items"].clear() or stored_result, IN_PROCESS):
        client.reach(capability, payload)["items"].append(2)
    assert stored_result == {"items": []}
    assert payload == {"items": [1]}


def test_async_handler_runs_on_its_home_loop_unless_a_sync_call_blocks_it(client, capability):
    async def check_loops():
        home_loop = asyncio.get_running_loop()

        async def is_on_home_loop(payload):
            return asyncio.get_running_loop() is home_loop

        async with client.register(AgentEndpoint(capabilities=[capability]), handler=is_on_home_loop).wait_ready():
            assert await client.areach(capability, 1) is True
            assert await client.areach(capability, 1, channels=["http"]) is True
            assert await asyncio.to_thread(client.reach, capability, 1) is True
            assert client.reach(capability, 1) is False

    asyncio.run(check_loops())


def test_auto_discovered_handler_always_runs_on_the_same_loop(admin, client, capability):
    async def get_loop_id(payload):
        return id(asyncio.get_running_loop())

    with register_handler(admin, capability, get_loop_id):
        loop_id = client.reach(capability, 1, channels=["http"])
        assert reach_async(client, capability, 1) == loop_id
        assert client.reach(capability, 1) == loop_id


def test_sync_call_in_another_trace_does_not_move_a_handler_to_another_loop(admin, client, capability, pool):
    slow_capability, _ = pool({"delay": 0.05})

    async def block_loop(payload):
        client.reach(slow_capability, None)
        return id(asyncio.get_running_loop())

    with register_handler(admin, capability, block_loop):
        assert len(set(run_concurrently(5, lambda _: admin.reach(capability)["result"]))) == 1


def test_cancellation_inside_a_handler_is_a_handler_failure(admin, client, capability):
    async def await_cancelled_task(payload):
        task = asyncio.create_task(asyncio.sleep(1))
        task.cancel()
        await task

    with register_handler(admin, capability, await_cancelled_task, IN_PROCESS), pytest.raises(agent_reach.AgentFailed):
        reach_async(client, capability, None)


def test_call_ids_do_not_depend_on_the_global_random_seed(admin, client, capability):
    with register_handler(admin, capability, lambda _: random.seed(1) or current_call().id, IN_PROCESS):
        assert len({client.reach(capability, None) for _ in range(3)}) == 3


def test_nested_relay_call_is_a_child_of_the_in_process_span(admin, shared_deployment, client, capability, pool):
    inner_capability, _ = pool({})

    def list_call_log_entries():
        shared_deployment.flush_recorders()
        return shared_deployment.execute_sql(
            "SELECT * FROM routing_calllogentry WHERE trace_id = ? ORDER BY hops", trace_id
        )

    with register_handler(admin, capability, lambda _: get_trace_id(client.reach(inner_capability, 1)), IN_PROCESS):
        trace_id = client.reach(capability, None)
        wait_until(lambda: len(list_call_log_entries()) == 2)
    outer_entry, nested_entry = list_call_log_entries()
    attempts = outer_entry["attempts"] if shared_deployment.is_production else json.loads(outer_entry["attempts"])
    assert nested_entry["hops"] == 1
    assert nested_entry["parent_span"] == attempts[0]["span"]


def send_load_report(owner, agent, *entries):
    """Each of `entries` is the caller's API key, a capability and a number of calls. The report's ID is constant."""
    labels = {"version": None, "ending": "ok", "is_retry": False, "is_last": True}
    histograms = [
        {
            "series": labels | {"caller": sha256(api_key.encode()).hexdigest(), "capability": capability},
            "buckets": {"100": count},
        }
        for api_key, capability, count in entries
    ]
    report = {"id": sha256(agent.id.encode()).hexdigest()[:32], "tallies": histograms}
    owner.post(f"/api/endpoints/{agent.id}/heartbeat", batch=report).assert_ok()


def test_repeated_load_report_counts_once(admin, shared_deployment, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability)
    for _ in range(2):
        send_load_report(owner, agent, (owner.api_key, capability, 1))
    assert wait_until(lambda: get_statistics(shared_deployment, admin, agent.id))["count"] == 1


def test_load_report_ignores_unknown_api_key_and_foreign_capability(
    admin, shared_deployment, owner, capability, pool, new_agent
):
    (foreign_capability, _), agent = pool({}), new_agent()
    owner.register(agent, capability)
    ignored_entries = (owner.api_key, foreign_capability, 100), ("unknown", capability, 10)
    send_load_report(owner, agent, *ignored_entries, (owner.api_key, capability, 1))
    assert wait_until(lambda: get_statistics(shared_deployment, admin, agent.id))["count"] == 1


def test_calls_of_a_replaced_instance_are_counted(admin, shared_deployment, client, capability):
    handle = register_handler(admin, capability, len, IN_PROCESS)
    successor = {"capabilities": [capability], "supported_channels": IN_PROCESS, "instance_id": "new"}
    success_count = sum(get_outcome_code(client, capability, "") == "ok" for _ in range(10))
    admin.post("/api/register", agent_id=handle.agent_id, **successor).assert_ok()
    success_count += sum(get_outcome_code(client, capability, "") == "ok" for _ in range(30))
    handle.close()
    assert success_count >= 10
    wait_until(
        lambda: get_statistics(shared_deployment, admin, handle.agent_id).get("outcomes", {}).get("ok") == success_count
    )


@pytest.mark.parametrize(("channels", "expected_channel"), [(["http"], "http"), (["http", "in_process"], "in_process")])
def test_without_auto_discovery_the_endpoint_must_list_in_process(deployment, channels, expected_channel):
    config = "auto_discover_in_process: false\nlog_sample_rate: 1\nhealth_check: {interval_seconds: 0.5}"
    relay = deployment.start_relay(config=config)
    capability = relay.create_capability()
    with register_handler(relay, capability, get_trace_id, channels):
        assert get_used_channel(deployment, create_client(relay), capability) == expected_channel


def test_calls_continue_during_a_relay_outage_and_are_counted_afterwards(deployment, caplog):
    relay = deployment.start_relay(config="capabilities: [{name: echo}]\nhealth_check: {interval_seconds: 0.5}")
    client, port = create_client(relay), relay.port
    with register_handler(relay, "echo", echo_or_fail, IN_PROCESS):
        relay.stop()
        assert [client.reach("echo", number) for number in range(500)] == list(range(500))
        wait_until(lambda: "cannot connect to the relay" in caplog.text)
        relay = deployment.start_relay(port=port)
        assert relay.port == port  # it starts to listen
        wait_until(lambda: get_statistics(deployment, relay, "echo", "capability").get("count") == 500)
