"""A handler and its caller observe the same behaviour on every channel."""

import asyncio
import itertools
import threading
import time
from types import SimpleNamespace

import pytest

import agent_reach
from agent_reach import current_call
from tests.support.client_library.client_fixtures import get_statistics
from tests.support.polling import wait_until
from tests.support.stubs.handlers import (
    STREAMING_HANDLERS,
    UNARY_HANDLERS,
    create_client,
    reach_async,
    register_handler,
)
from tests.support.stubs.kafka_broker import get_mock_broker

CHANNELS = ("http", "in_process", "mq")
CONFIG = """
reach_policy: {circuit_breaker: {consecutive_failures: 1000, error_rate_threshold: 1}}
capabilities: [{name: work}]
health_check: {interval_seconds: 0.5}
channels:
  - {type: http, name: h}
  - {type: in_process, name: i}
  - {type: mq, name: m, broker: "kafka://%s", fetch_wait_ms: 10}
"""

every_unary_handler = pytest.mark.parametrize("handler", UNARY_HANDLERS.values(), ids=UNARY_HANDLERS)
every_streaming_handler = pytest.mark.parametrize("handler", STREAMING_HANDLERS.values(), ids=STREAMING_HANDLERS)


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config=CONFIG % get_mock_broker().address)


@pytest.fixture(scope="module")
def endpoint(relay):
    """One endpoint on all channels, which serves the function that the test assigns to its `handler`."""
    endpoint = SimpleNamespace(handler=None)
    with register_handler(relay, "work", lambda payload: endpoint.handler(payload), CHANNELS):
        yield endpoint


@pytest.fixture(params=CHANNELS)
def channel(request):
    return request.param


@pytest.fixture
def client(relay, channel):
    return create_client(relay, channels=[channel], timeout_ms=20_000)


async def collect_events(events):
    return [event async for event in events]


@every_unary_handler
def test_result_is_returned_as_json(endpoint, client, handler):
    endpoint.handler = handler
    assert client.reach("work", {"é": (1, 2**70, None)}) == {"é": [1, 2**70, None]}
    assert reach_async(client, "work", "") == ""
    assert list(client.stream("work", 5)) == [5]


@every_unary_handler
def test_rejection_carries_its_detail(endpoint, client, handler):
    endpoint.handler = handler
    with pytest.raises(agent_reach.Rejected, match="unsupported payload") as raised:
        client.reach("work", "reject")
    assert raised.value.problem["upstream_body"] == {"detail": {"reason": "unsupported payload"}}


@every_unary_handler
def test_failure_hides_the_exception_message(endpoint, client, handler):
    endpoint.handler = handler
    for payload in "fail", "exit", "invalid result":
        with pytest.raises(agent_reach.AgentFailed) as raised:
            client.reach("work", payload)
        assert raised.value.delivered == "yes"
        assert "a secret" not in str(raised.value)


@every_streaming_handler
def test_generator_yields_events_or_a_list(endpoint, client, handler):
    endpoint.handler = handler
    items = [{"line": "a\nb"}, "42", None, *range(30)]
    assert list(client.stream("work", items)) == items
    assert asyncio.run(collect_events(client.astream("work", items))) == items
    assert client.reach("work", items) == items
    assert list(client.stream("work", [])) == []


@every_streaming_handler
def test_generator_can_reject_before_its_first_event(endpoint, client, handler):
    endpoint.handler = handler
    with pytest.raises(agent_reach.Rejected):
        next(client.stream("work", ["reject"]))


@every_streaming_handler
def test_generator_failure_follows_the_earlier_events(endpoint, client, handler):
    endpoint.handler = handler
    events = client.stream("work", [1, "fail"])
    assert next(events) == 1
    with pytest.raises(agent_reach.AgentFailed):
        next(events)


def test_closing_a_stream_stops_its_generator(endpoint, client):
    stopped = threading.Event()

    def count_forever(payload):
        try:
            for number in itertools.count():
                yield number
                time.sleep(0.01)
        finally:
            stopped.set()

    endpoint.handler = count_forever
    assert list(itertools.islice(client.stream("work", None), 3)) == [0, 1, 2]
    assert stopped.wait(30)


def test_deadline_cancels_an_async_handler_and_calls_on_timeout(endpoint, client, thread_pool):
    cancellations = threading.Semaphore(0)

    async def sleep_long(payload):
        try:
            await asyncio.sleep(60)
        finally:
            cancellations.release()

    async def get_delivered(error):
        return error.delivered

    endpoint.handler = sleep_long
    sync_call = thread_pool.submit(client.reach, "work", 1, timeout_ms=1000, on_timeout=lambda error: error.code)
    assert reach_async(client, "work", 1, timeout_ms=1000, on_timeout=get_delivered) == "unknown"
    assert sync_call.result() == "timeout"
    assert cancellations.acquire(timeout=30)
    assert cancellations.acquire(timeout=30)


def test_nested_calls_inherit_the_trace_deadline_and_hops(endpoint, client):
    calls = []

    def call_recursively(depth):
        calls.append((current_call(), current_call().deadline - time.monotonic()))
        return depth and client.reach("work", depth - 1)

    endpoint.handler = call_recursively
    client.reach("work", 2, timeout_ms=10_000)
    assert [call.hops for call, _ in calls] == [1, 2, 3]
    assert len({call.trace_id for call, _ in calls}) == 1
    assert {call.caller for call, _ in calls} == {"admin"}
    assert max(remaining_seconds for _, remaining_seconds in calls) < 10


def test_recursion_stops_at_16_hops(endpoint, client):
    async def call_recursively(depth):
        try:
            return await client.areach("work", depth + 1)
        except agent_reach.InvalidRequest as error:
            return [depth, error.code]

    endpoint.handler = call_recursively
    assert client.reach("work", 1) == [16, "too_many_hops"]


def test_large_result_is_complete(endpoint, client):
    endpoint.handler = lambda size: "ü" * size
    assert client.reach("work", 1_200_000) == "ü" * 1_200_000


def test_calls_are_counted_in_the_statistics(module_deployment, relay, endpoint, channel):
    endpoint.handler = len
    caller = relay.create_api_key(reaches=["work"])
    for _ in range(7):
        create_client(caller).reach("work", "abc", channels=[channel])
    wait_until(lambda: get_statistics(module_deployment, relay, caller.name, "caller").get("outcomes") == {"ok": 7})


def test_stream_events_renew_the_deadline_of_nested_calls(endpoint, client):
    def call_periodically(event_count):
        for _ in range(event_count):
            time.sleep(0.1)
            yield client.reach("work", 0)

    endpoint.handler = call_periodically
    assert list(client.stream("work", 11, timeout_ms=1000)) == [[]] * 11
