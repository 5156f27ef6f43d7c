"""The relay's limiters and queues, in virtual time. tests/integration/dispatch also runs them through Redis."""

import asyncio
import time
from collections import Counter
from itertools import pairwise
from unittest.mock import Mock

import pytest

from agent_reach.dispatch.attempt import Attempt
from benchmarks.support.simulator import Reply
from routing.limits.limiter import LimiterId, LimitScope
from routing.limits.redis_quota import REDIS_TIMEOUT_SECONDS, RedisQuota
from tests.support.stubs.scripted_dispatcher import ScriptedDispatcher
from tests.support.stubs.scripted_pool import BREAKER_DISABLED, HANG, SERVER_ERROR, SUCCESS, build_throttled_reply
from tests.support.virtual_time import virtual_time


def count_codes(results):
    return Counter("ok" if isinstance(result, Attempt) else result.code for result in results)


def create_relay_with_channel(**channel_fields):
    return ScriptedDispatcher(channels=[{"type": "http", "name": "http", **channel_fields}])


@pytest.mark.parametrize(
    ("limiter_id", "expected_key"),
    [
        (LimiterId(LimitScope.API_KEY, "3"), "the key 3"),
        (LimiterId(LimitScope.ENDPOINT, "a"), "the endpoint a"),
        (LimiterId(LimitScope.CHANNEL, "http"), "the channel http"),
        (LimiterId(LimitScope.CHANNEL_SHARE, "http for a"), "the share of the channel http for a"),
        (LimiterId(LimitScope.ENDPOINT, "a", True), "reads and cancellations for the endpoint a"),
    ],
)
def test_redis_key_matches_released_relays(limiter_id, expected_key):
    assert limiter_id.format_redis_key() == f"agent_reach:limit:{expected_key}"


@virtual_time
async def test_queue_does_not_drain_into_endpoint_that_starts_failing():
    relay = ScriptedDispatcher()
    relay.add_pool(policy=BREAKER_DISABLED)
    failing, _ = (relay.add_endpoint(agent_id, Reply(0.03), max_concurrency=1) for agent_id in "ab")
    calls = relay.start_calls(120)
    await asyncio.sleep(0.8)
    failing.reply = SERVER_ERROR._replace(seconds=0.001)
    assert 1 <= count_codes(await calls)["upstream_error"] <= 10


@pytest.mark.parametrize("limit", [{"max_concurrency": 1}, {"rate_per_second": 5}], ids=["concurrency", "rate"])
@virtual_time
async def test_sustained_overload_spends_permits_on_calls_that_can_finish(limit):
    relay, tasks = ScriptedDispatcher(), []
    relay.add_endpoint("a", Reply(0.2), **limit)
    for _ in range(100):
        tasks.append(asyncio.create_task(relay.run_call(timeout_ms=1200)))
        await asyncio.sleep(0.08)
    results = (await asyncio.gather(*tasks))[20:]
    assert count_codes(results)["ok"] >= 25
    assert [result for result in results if result.delivered == "unknown"] == []


@virtual_time
async def test_queued_calls_wait_for_retry_after():
    relay = ScriptedDispatcher()
    transport = relay.add_endpoint("a", build_throttled_reply(1), max_concurrency=1)
    await relay.start_calls(3)
    intervals = [later - earlier for earlier, later in pairwise(transport.start_times)]
    assert intervals == pytest.approx([1.01, 1.01], abs=0.003)


@virtual_time
async def test_queued_call_moves_to_endpoint_whose_retry_after_has_elapsed():
    relay = ScriptedDispatcher()
    throttled = relay.add_endpoint("a", build_throttled_reply(1), max_concurrency=1)
    await relay.run_call()
    throttled.reply = SUCCESS
    relay.add_endpoint("b", HANG, max_concurrency=1)
    blocker = relay.start_calls(1)
    await asyncio.sleep(0.1)
    assert (await relay.run_call(timeout_ms=20_000)).agent_id == "a"
    await blocker


@virtual_time
async def test_rate_limit_does_not_burst_after_wait_for_channel():
    relay = create_relay_with_channel(max_concurrency=2)
    for agent_id in "ab":
        relay.add_endpoint(agent_id, Reply(2), capability="blocking")
    rate_limited = relay.add_endpoint("c", rate_per_second=4)
    blockers = relay.start_calls(2, "blocking")
    await asyncio.sleep(0.1)
    calls = relay.start_calls(5)
    await blockers
    released_at = time.monotonic()
    assert count_codes(await calls) == {"ok": 5}
    assert rate_limited.start_times[-1] - released_at > 0.8


@virtual_time
async def test_timed_out_calls_return_channel_permits():
    relay = create_relay_with_channel(max_concurrency=4, timeout_ms=300)
    relay.add_pool("hanging", policy=BREAKER_DISABLED)
    relay.add_endpoint("a", HANG, capability="hanging")
    healthy = relay.add_endpoint("b", Reply(0.1))
    for _ in range(3):
        results = await asyncio.gather(*(relay.run_call("hanging", timeout_ms=50 + index) for index in range(100)))
        assert count_codes(results) == {"timeout": 100}
    assert relay.count_held_permits() == 0
    assert count_codes(await relay.start_calls(12)) == {"ok": 12}
    assert healthy.max_in_flight_count == 4


@virtual_time
async def test_hung_endpoint_gets_at_most_half_of_channel():
    relay = create_relay_with_channel(max_concurrency=4, timeout_ms=300)
    hung = relay.add_endpoint("a", HANG, capability="hanging")
    relay.add_endpoint("b")
    early_calls = asyncio.gather(relay.start_calls(2, "hanging"), relay.start_calls(1, "hanging", timeout_ms=1000))
    await asyncio.sleep(0.1)
    assert hung.in_flight_count == 3
    late_calls = relay.start_calls(10, "hanging")
    await asyncio.sleep(2)
    assert hung.in_flight_count == 2
    assert relay.limiters.count_backlog() == {"a": 10}
    assert count_codes(await relay.start_calls(6, timeout_ms=1000)) == {"ok": 6}
    await asyncio.gather(early_calls, late_calls)


@virtual_time
async def test_control_request_does_not_wait_for_permit_of_running_task():
    relay = ScriptedDispatcher()
    transport = relay.add_endpoint("a", Reply(60), max_concurrency=1)
    running_task = relay.start_calls(1)
    await asyncio.sleep(1)
    transport.reply = SUCCESS
    assert (await relay.run_call(is_control_request=True, timeout_ms=1000)).agent_id == "a"
    await running_task


@virtual_time
async def test_relay_stall_is_not_attributed_to_redis(monkeypatch):
    async def respond_during_stall(keys, arguments):
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.simulate_stall, 1.2 * REDIS_TIMEOUT_SECONDS)
        await asyncio.sleep(0.001)
        return []

    limiters = ScriptedDispatcher().limiters
    quota = RedisQuota("redis://127.0.0.1:1", limiters, Mock(id="relay", live_relay_count=1))
    monkeypatch.setattr(quota, "_script", respond_during_stall)
    await quota.sync_once()
    assert limiters.is_distributed
