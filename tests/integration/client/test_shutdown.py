"""`close` waits for each call until its deadline, on every channel."""

import asyncio
import time
from concurrent.futures import wait

import pytest

import agent_reach
from agent_reach.handlers import active_calls
from tests.support.client_library.client_fixtures import is_registered
from tests.support.clients.api_client import ApiClient
from tests.support.polling import wait_until
from tests.support.stubs.handlers import create_client, register_handler
from tests.support.stubs.kafka_broker import get_mock_broker

CONFIG = """
channels:
  - {type: http, name: h}
  - {type: in_process, name: i}
  - {type: mq, name: m, broker: "kafka://%s", fetch_wait_ms: 20}
"""
PENDING_CHECK_SECONDS = 0.5  # for a `close` that must not return; one that does not wait returns in milliseconds

on_every_channel = pytest.mark.parametrize("channel", ["http", "in_process", "mq"])


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config=CONFIG % get_mock_broker().address)


@pytest.fixture
def capability(relay):
    return relay.create_capability()


@pytest.fixture
def no_grace_period(monkeypatch):
    """Only a call's own deadline keeps `close` waiting."""
    monkeypatch.setattr(active_calls, "DEFAULT_DRAIN_SECONDS", 0)
    monkeypatch.setattr(active_calls, "GRACE_PERIOD_SECONDS", 0)


@pytest.fixture
def start_blocked_call(relay, capability, blocking_handler, thread_pool):
    """A function that registers `blocking_handler` and calls it. It returns the handle and the call's future."""

    def start_call(channel="http", timeout_ms=600_000):
        handle = register_handler(relay, capability, lambda payload: payload and blocking_handler(payload), [channel])
        client = create_client(relay, channels=[channel], timeout_ms=timeout_ms)
        call = thread_pool.submit(client.reach, capability, "result")
        assert blocking_handler.started.wait(30)
        return handle, call

    return start_call


@on_every_channel
@pytest.mark.usefixtures("no_grace_period")
def test_close_waits_for_a_call_within_its_deadline(relay, start_blocked_call, blocking_handler, thread_pool, channel):
    handle, call = start_blocked_call(channel)
    closing = thread_pool.submit(handle.close)
    assert not wait([closing], PENDING_CHECK_SECONDS).done
    blocking_handler.released.set()
    assert call.result(30) == "result"
    closing.result(30)
    assert not is_registered(relay, handle.agent_id)


@on_every_channel
@pytest.mark.usefixtures("no_grace_period")
def test_close_abandons_a_handler_past_its_deadline(relay, start_blocked_call, thread_pool, channel):
    handle, call = start_blocked_call(channel, timeout_ms=1000)
    thread_pool.submit(handle.close).result(30)
    assert isinstance(call.exception(30), agent_reach.ReachError)
    assert not is_registered(relay, handle.agent_id)


@pytest.mark.parametrize("channel", ["http", "mq"])
def test_close_timeout_fails_the_call_in_flight(relay, start_blocked_call, thread_pool, channel):
    handle, call = start_blocked_call(channel)
    thread_pool.submit(handle.close, timeout=0.1).result(30)
    assert isinstance(call.exception(30), agent_reach.AgentFailed)
    assert not is_registered(relay, handle.agent_id)


def test_aclose_accepts_a_timeout(relay, start_blocked_call, thread_pool):
    handle, _ = start_blocked_call("in_process")
    thread_pool.submit(asyncio.run, handle.aclose(timeout=0)).result(30)
    assert not is_registered(relay, handle.agent_id)


def test_close_timeout_ends_an_earlier_close(start_blocked_call, thread_pool):
    handle, _ = start_blocked_call()
    first_close = thread_pool.submit(handle.close)
    assert not wait([first_close], PENDING_CHECK_SECONDS).done
    handle.close(timeout=0)
    assert wait([first_close], 30).done


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5"])
def test_close_rejects_an_invalid_timeout(relay, capability, timeout):
    with register_handler(relay, capability, len) as handle:
        with pytest.raises(agent_reach.InvalidRequest, match=r"^timeout "):
            handle.close(timeout=timeout)
        assert is_registered(relay, handle.agent_id)


@pytest.mark.usefixtures("no_grace_period")
def test_close_ends_an_endless_stream(relay, capability, thread_pool):
    def generate_forever(payload):
        while True:
            yield time.sleep(0.05)

    handle = register_handler(relay, capability, generate_forever)
    events = create_client(relay).stream(capability, 0, channels=["http"], timeout_ms=1000)
    next(events)
    reading = thread_pool.submit(list, events)
    thread_pool.submit(handle.close).result(30)
    assert isinstance(reading.exception(30), agent_reach.AgentFailed)


def test_closing_endpoint_declines_calls_and_passes_health_checks(start_blocked_call, thread_pool):
    handle, _ = start_blocked_call()
    thread_pool.submit(handle.close)
    agent = ApiClient(handle.endpoint.health_check_url.removesuffix("/healthz"), handle.endpoint.auth_token)
    wait_until(lambda: agent.post("/").status == 503)
    assert agent.post("/").headers["Reach-Delivered"] == "no"
    assert agent.get("/").status == 200


def test_sync_close_on_the_handlers_loop_loses_no_call(relay, capability, thread_pool):
    async def close_during_call():
        started, released = asyncio.Event(), asyncio.Event()

        async def wait_for_release(payload):
            started.set()
            await released.wait()
            return payload

        handle = register_handler(relay, capability, wait_for_release)
        call = thread_pool.submit(relay.reach, capability, "result")
        await started.wait()
        handle.close()
        released.set()
        return await asyncio.wrap_future(call)

    assert asyncio.run(close_during_call()).assert_ok()["result"] == "result"


def test_close_waits_for_a_handler_whose_caller_timed_out(start_blocked_call, blocking_handler, thread_pool):
    handle, call = start_blocked_call(timeout_ms=1000)
    assert call.exception(30).code == "timeout"
    closing = thread_pool.submit(handle.close)
    assert not wait([closing], PENDING_CHECK_SECONDS).done
    blocking_handler.released.set()
    closing.result(30)


def test_handler_can_close_its_own_handle(relay, capability):
    handle = register_handler(relay, capability, lambda _: handle.close() or "closed")
    assert relay.reach(capability, timeout_ms=20_000).assert_ok()["result"] == "closed"
