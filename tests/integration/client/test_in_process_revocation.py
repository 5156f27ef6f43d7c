"""In-process calls lose access with their API key or grant, also when they are in flight."""

import asyncio
import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest

import agent_reach
from agent_reach import Client
from agent_reach.handlers.active_calls import AbortSignal
from agent_reach.local_dispatch import endpoint
from agent_reach.local_dispatch.dispatcher import local_dispatcher
from registry.actions.keys import ApiKeySpec, update_api_key
from tests.support.polling import wait_until
from tests.support.stubs.handlers import create_client, get_outcome_code, reach_async, register_handler

# The relay asks for one heartbeat every 30 minutes, so only the library's own limit can deliver a revocation.
CONFIG = "health_check: {interval_seconds: 3600}\n"


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config=CONFIG)


@pytest.fixture
def start_provider(relay, thread_pool, monkeypatch):
    """A function that serves a handler in-process. Its provider and its caller each have their own API key."""
    for name in "MAX_SNAPSHOT_AGE_SECONDS", "MAX_SNAPSHOT_AGE_IN_USE_SECONDS":
        assert getattr(endpoint, name) < 5  # the documented bound on a revocation
        monkeypatch.setattr(endpoint, name, 0.1)
    handles = []

    def start_provider(handler):
        capability = relay.create_capability()
        provider, caller = relay.create_api_key(provides=[capability]), relay.create_api_key(reaches=[capability])
        handles.append(register_handler(provider, capability, handler, ["in_process"]))
        client = create_client(caller, timeout_ms=600_000)
        return SimpleNamespace(
            capability=capability, provider=provider, caller=caller, client=client, handle=handles[-1]
        )

    yield start_provider
    for handle in handles:
        handle.close(timeout=0)


def generate_slowly(payload):
    for _ in range(2000):
        yield time.sleep(0.02)


def revoke_api_key(relay, api):
    relay.delete(f"/api/keys/{api.key_id}").assert_ok()


def remove_grants(relay, api):
    update_api_key(api.key_id, ApiKeySpec(name=api.name), "a test")


@pytest.mark.parametrize(
    ("remove_access", "role", "expected_code"),
    [
        (revoke_api_key, "caller", "unauthenticated"),
        (revoke_api_key, "provider", "forbidden"),
        (remove_grants, "caller", "forbidden"),
        (remove_grants, "provider", "forbidden"),
    ],
)
def test_stream_ends_when_access_is_removed(relay, start_provider, remove_access, role, expected_code):
    setup = start_provider(generate_slowly)
    events = setup.client.stream(setup.capability, None)
    next(events)
    remove_access(relay, getattr(setup, role))
    with pytest.raises(agent_reach.AccessDenied) as raised:
        list(events)
    assert raised.value.code == expected_code
    with pytest.raises(agent_reach.ReachError):
        next(setup.client.stream(setup.capability, None))


def test_new_calls_are_refused_before_calls_in_flight_are_aborted(relay, start_provider, monkeypatch):
    abort_call, is_routable_at_abort = AbortSignal.abort, []

    def record_and_abort(signal, error):
        is_routable_at_abort.append(setup.capability in local_dispatcher.pools_by_capability)
        abort_call(signal, error)

    setup = start_provider(generate_slowly)
    events = setup.client.stream(setup.capability, None)
    next(events)
    assert setup.capability in local_dispatcher.pools_by_capability
    monkeypatch.setattr(AbortSignal, "abort", record_and_abort)
    remove_grants(relay, setup.provider)
    with pytest.raises(agent_reach.AccessDenied):
        list(events)
    assert is_routable_at_abort[0] is False


@pytest.mark.parametrize("reach", [Client.reach, reach_async])
def test_call_in_flight_is_cancelled_when_its_api_key_is_revoked(relay, start_provider, thread_pool, reach):
    started, cancelled = threading.Event(), threading.Event()

    async def sleep_long(payload):
        started.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    setup = start_provider(sleep_long)
    call = thread_pool.submit(reach, setup.client, setup.capability, None)
    assert started.wait(30)
    revoke_api_key(relay, setup.caller)
    assert call.exception(30).code == "unauthenticated"
    assert call.exception().delivered == "unknown"
    assert cancelled.wait(30)


def test_drain_lets_a_stream_continue(relay, start_provider, thread_pool, blocking_handler):
    def generate_until_released(blocks):
        yield "first"
        if blocks:
            yield blocking_handler("last")

    setup = start_provider(generate_until_released)
    events = setup.client.stream(setup.capability, True)
    next(events)
    reading = thread_pool.submit(list, events)
    relay.patch(f"/api/endpoints/{setup.handle.agent_id}", drained=True).assert_ok()
    wait_until(lambda: get_outcome_code(setup.client, setup.capability, False) != "ok")
    assert not wait([reading], 0.2).done
    blocking_handler.released.set()
    assert reading.result(30) == ["last"]
