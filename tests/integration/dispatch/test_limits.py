"""Concurrency and rate limits. With --production they are enforced through Redis, and `relays` has two relays."""

import json
import time
from itertools import pairwise

import pytest

from routing.limits.registry import LimiterRegistry
from tests.support.polling import run_concurrently, wait_until
from tests.support.stubs.stub_agent import RequestBarrier, count_calls, respond_from_payload


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr("routing.lifecycle.HEARTBEAT_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("routing.limits.registry.RECHECK_SECONDS", 0.05)


def wait_for_backlog(relay, agent, expected_count):
    wait_until(lambda: relay.get_endpoint(agent)["backlog"] == expected_count)


def format_channel_config(**fields):
    return json.dumps({"channels": [{"type": "http", "name": "http", **fields}]})


@pytest.fixture
def saturated_pool(admin, caller, capability, new_agent, thread_pool):
    """A capability whose only agent has its only permit in use, until its barrier is released."""
    agent = new_agent(barrier=RequestBarrier())
    admin.register(agent, capability, max_concurrency=1)
    blocking_call = thread_pool.submit(admin.reach, capability)
    wait_until(lambda: agent.in_flight_count)
    yield capability, agent
    agent.barrier.release()
    blocking_call.result().assert_ok()


def test_call_waits_for_first_endpoint_with_capacity(admin, caller, capability, thread_pool, new_agent):
    heavy_agent, light_agent = (new_agent(barrier=RequestBarrier()) for _ in range(2))
    admin.register(heavy_agent, capability, weight=100, max_concurrency=2)
    admin.register(light_agent, capability, weight=1, max_concurrency=2)
    futures = [thread_pool.submit(caller.reach, capability) for _ in range(12)]
    wait_for_backlog(admin, light_agent, 8)
    wait_until(lambda: heavy_agent.in_flight_count == light_agent.in_flight_count == 2)
    light_agent.barrier.release()
    wait_until(lambda: count_calls(light_agent) == 10)
    heavy_agent.barrier.release()
    assert {future.result().status for future in futures} == {200}
    assert heavy_agent.max_in_flight_count == light_agent.max_in_flight_count == 2


def test_queue_serves_by_priority_then_round_robin(admin, caller, thread_pool, saturated_pool):
    capability, agent = saturated_pool
    batch_caller = admin.create_api_key(reaches=["*"])
    futures = [thread_pool.submit(batch_caller.reach, capability, "batch") for _ in range(5)]
    wait_for_backlog(admin, agent, 5)
    futures += [thread_pool.submit(caller.reach, capability, name, priority=name) for name in ("low", "normal", "high")]
    wait_for_backlog(admin, agent, 8)
    agent.barrier.release()
    assert {future.result().status for future in futures} == {200}
    payloads = [json.loads(request.body) for request in agent.calls[1:]]
    assert payloads == ["high", "batch", "normal", "batch", "batch", "batch", "batch", "low"]
    wait_for_backlog(admin, agent, 0)


def test_deadline_in_queue_is_undelivered_and_not_endpoint_fault(admin, caller, saturated_pool):
    capability, agent = saturated_pool
    for response in run_concurrently(8, lambda _: caller.reach(capability, timeout_ms=200)):
        assert response.problem == (504, "timeout")
        assert response["delivered"] == "no"
        assert agent.id in response["detail"]
    assert admin.get_endpoint(agent)["breaker"] == "closed"
    assert count_calls(agent) == 1


def test_queued_call_moves_to_new_endpoint(admin, caller, thread_pool, saturated_pool, new_agent):
    capability, agent = saturated_pool
    future = thread_pool.submit(caller.reach, capability)
    wait_for_backlog(admin, agent, 1)
    admin.register(added_agent := new_agent(), capability)
    assert future.result().assert_ok()["agent_id"] == added_agent.id


def test_rate_limit_longer_than_deadline_fails_immediately(admin, caller, capability, new_agent):
    admin.register(new_agent(), capability, rate_per_second=0.01)
    caller.reach(capability).assert_ok()
    response = caller.reach(capability, timeout_ms=30_000)
    assert response.problem == (429, "rate_limited")
    assert 90 < int(response.headers["Retry-After"]) <= 100


def test_permits_are_returned_however_calls_end(admin, caller, capability, new_agent, thread_pool):
    agent = new_agent(handler=respond_from_payload)
    admin.register(agent, capability, max_concurrency=2)
    for _ in range(2):
        caller.abandon_call(capability, agent, payload={"sleep": 60})
        responses = run_concurrently(4, lambda _: caller.reach(capability, {"sleep": 60}, timeout_ms=100))
        assert {response["code"] for response in responses} <= {"timeout", "overloaded", "no_endpoint"}
        assert caller.reach(capability, {"status": 500}).status == 502
        caller.reach(capability).assert_ok()
    wait_until(lambda: agent.in_flight_count == 0)
    agent.max_in_flight_count, agent.barrier = 0, RequestBarrier()
    futures = [thread_pool.submit(caller.reach, capability) for _ in range(4)]
    wait_for_backlog(admin, agent, 2)
    wait_until(lambda: agent.in_flight_count == 2)
    agent.barrier.release()
    assert {future.result().status for future in futures} == {200}
    assert agent.max_in_flight_count == 2


@pytest.mark.production
def test_queued_calls_wait_for_retry_after(admin, caller, capability, new_agent):
    agent = new_agent(status=429, headers={"Retry-After": "1"}, delay=0.2)
    admin.register(agent, capability, max_concurrency=1)
    run_concurrently(3, lambda _: caller.reach(capability))
    assert len(agent.calls) == 3
    assert min(later.received_at - earlier.received_at for earlier, later in pairwise(agent.calls)) > 1


@pytest.mark.production
@pytest.mark.parametrize("limit", [{"max_concurrency": 1}, {"rate_per_second": 5}], ids=["concurrency", "rate"])
def test_sustained_overload_spends_permits_on_calls_that_can_finish(
    admin, caller, capability, new_agent, thread_pool, limit
):
    admin.register(new_agent(delay=0.2), capability, **limit)
    futures, warm_up_count = [], 20
    while sum(future.done() and future.result().status == 200 for future in futures[warm_up_count:]) < 10:
        assert len(futures) < 200
        futures.append(thread_pool.submit(caller.reach, capability, timeout_ms=1200))
        time.sleep(0.08)
    assert sum(future.result().json().get("delivered") == "unknown" for future in futures[warm_up_count:]) <= 5


class TestOwnDeployment:
    @pytest.fixture
    def run_limited_calls(self, deployment, thread_pool, new_agent, monkeypatch):
        """A function that sends 15 calls through all relays under one limit, and returns the agent."""
        # A relay that times out on Redis falls back to its own share, on top of what another relay holds.
        monkeypatch.setattr("routing.limits.redis_quota.REDIS_TIMEOUT_SECONDS", 30)

        def run_limited_calls(scope, **limit):
            limits = {"endpoint": {}, "channel": {}, "api_key": {}, scope: limit}
            config = format_channel_config(**limits["channel"])
            relays = [deployment.start_relay(config=config) for _ in range(2 if deployment.is_production else 1)]
            caller = relays[0].create_api_key(reaches=["*"], **limits["api_key"])
            capability, agent = relays[0].create_capability(), new_agent(delay=0.03, barrier=RequestBarrier())
            relays[0].register(agent, capability, **limits["endpoint"])
            relays[-1].wait_for_endpoint(agent)
            clients = [caller.with_relay(relay) for relay in relays]
            started_at = time.monotonic()
            futures = [thread_pool.submit(clients[index % len(clients)].reach, capability) for index in range(15)]
            wait_until(lambda: agent.in_flight_count >= 3)
            agent.barrier.release()
            assert {future.result().status for future in futures} == {200}
            assert all(relay.services.get(LimiterRegistry).is_distributed for relay in relays[1:])
            return agent, agent.calls[-1].received_at - started_at

        return run_limited_calls

    @pytest.mark.parametrize("scope", ["endpoint", "channel", "api_key"])
    def test_concurrency_limit_holds_across_relays(self, run_limited_calls, scope):
        agent, _ = run_limited_calls(scope, max_concurrency=3)
        assert agent.max_in_flight_count == 3

    @pytest.mark.parametrize("scope", ["endpoint", "channel", "api_key"])
    def test_rate_limit_holds_across_relays(self, run_limited_calls, scope):
        _, elapsed_seconds = run_limited_calls(scope, rate_per_second=20)
        assert elapsed_seconds >= (15 - 3) / 20 - 0.01  # the burst is 3 calls

    def test_hung_endpoint_leaves_channel_capacity_for_others(self, deployment, thread_pool, new_agent):
        relay = deployment.start_relay(config=format_channel_config(max_concurrency=10, timeout_ms=60_000))
        hung_capability, other_capability = relay.create_capability(), relay.create_capability()
        relay.register(hung_agent := new_agent(barrier=RequestBarrier()), hung_capability)
        relay.register(new_agent(), other_capability)
        futures = [thread_pool.submit(relay.reach, hung_capability) for _ in range(20)]
        wait_for_backlog(relay, hung_agent, 11)
        run_concurrently(5, lambda _: relay.reach(other_capability, timeout_ms=20_000).assert_ok())
        hung_agent.barrier.release()
        assert {future.result().status for future in futures} == {200}

    def test_full_queue_evicts_call_of_caller_that_filled_it(self, deployment, thread_pool, new_agent):
        relay = deployment.start_relay(config="max_queue: 3")
        capability, agent = relay.create_capability(), new_agent(barrier=RequestBarrier())
        relay.register(agent, capability, max_concurrency=1)
        batch_futures = [thread_pool.submit(relay.reach, capability)]
        wait_until(lambda: agent.in_flight_count)
        batch_futures += [thread_pool.submit(relay.reach, capability) for _ in range(3)]
        wait_for_backlog(relay, agent, 3)
        response = relay.reach(capability)
        assert response.problem == (429, "overloaded")
        assert response["delivered"] == "no"
        assert response.headers["Retry-After"] == "1"
        other_future = thread_pool.submit(relay.create_api_key(reaches=["*"]).reach, capability)
        wait_until(lambda: any(future.done() for future in batch_futures))
        agent.barrier.release()
        assert other_future.result().status == 200
        assert sorted(future.result().status for future in batch_futures) == [200, 200, 200, 429]

    @pytest.mark.production
    def test_rate_limit_does_not_burst_after_wait_for_channel(self, deployment, thread_pool, new_agent):
        relay = deployment.start_relay(config=format_channel_config(max_concurrency=2))
        blocking_capability, limited_capability = relay.create_capability(), relay.create_capability()
        barrier = RequestBarrier()
        for blocking_agent in (blocking_agents := [new_agent(barrier=barrier) for _ in range(2)]):
            relay.register(blocking_agent, blocking_capability)
        relay.register(agent := new_agent(), limited_capability, rate_per_second=4)
        thread_pool.submit(run_concurrently, 2, lambda _: relay.reach(blocking_capability))
        wait_until(lambda: count_calls(*blocking_agents) == 2)
        future = thread_pool.submit(run_concurrently, 5, lambda _: relay.reach(limited_capability).assert_ok())
        wait_for_backlog(relay, agent, 5)
        time.sleep(1)  # long enough for each call to have had a token
        released_at = time.monotonic()
        barrier.release()
        future.result()
        assert agent.calls[-1].received_at - released_at > 0.8

    @pytest.mark.production
    def test_timed_out_calls_return_channel_permits(self, deployment, new_agent):
        relay = deployment.start_relay(config=format_channel_config(max_concurrency=4, timeout_ms=300))
        policy = {"circuit_breaker": {"consecutive_failures": 9999, "error_rate_threshold": 1}}
        hung_capability, other_capability = relay.create_capability(policy=policy), relay.create_capability()
        relay.register(hung_agent := new_agent(delay=60), hung_capability)
        relay.register(agent := new_agent(delay=0.1), other_capability)
        for _ in range(3):
            responses = run_concurrently(100, lambda index: relay.reach(hung_capability, timeout_ms=50 + index))
            assert {response["code"] for response in responses} <= {"timeout", "overloaded", "no_endpoint"}
        wait_until(lambda: hung_agent.in_flight_count == 0)

        def is_channel_filled():
            run_concurrently(12, lambda _: relay.reach(other_capability).assert_ok())
            return agent.max_in_flight_count >= 4

        wait_until(is_channel_filled)  # an endpoint gets the last permit only while it responds promptly
        assert agent.max_in_flight_count == 4

    @pytest.mark.production
    def test_busy_relay_does_not_starve_other_relay(self, relays, thread_pool, new_agent):
        busy_relay, other_relay = relays
        capability, agent = busy_relay.create_capability(), new_agent(delay=0.1, barrier=RequestBarrier())
        busy_relay.register(agent, capability, max_concurrency=1)
        other_relay.wait_for_endpoint(agent)
        for _ in range(30):
            thread_pool.submit(busy_relay.reach, capability)
        wait_for_backlog(busy_relay, agent, 29)
        future = thread_pool.submit(other_relay.reach, capability, "other")
        wait_for_backlog(busy_relay, agent, 30)
        agent.barrier.release()
        future.result().assert_ok()
        assert [request.body for request in agent.calls].index(b'"other"') < 14
