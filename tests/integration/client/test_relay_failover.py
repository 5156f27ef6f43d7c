"""Failover between relays, and detection of a relay that is unresponsive."""

import asyncio
import socket

import pytest
from aiohttp import web

import agent_reach
from agent_reach import Client, relay_client
from agent_reach.transports import connection_pool
from tests.support.ports import reserve_port
from tests.support.stubs.stub_agent import abort_connection


@pytest.fixture
def start_stub_relay(new_agent):
    return lambda **options: new_agent(path="/api/reach", **options)


@pytest.fixture
def disconnecting_client(admin, start_stub_relay):
    """A client whose first relay reads the request and disconnects."""
    return Client(f"{start_stub_relay(handler=abort_connection).origin},{admin.url}", admin.api_key)


def build_problem_response(code, status):
    problem = {"code": code, "detail": "A stub's response.", "delivered": "no"}
    return web.json_response(problem, status=status, content_type="application/problem+json")


def test_refused_connection_is_not_delivered():
    with pytest.raises(agent_reach.Unavailable) as raised:
        Client(f"http://127.0.0.1:{reserve_port()}", "key").reach("work", 1)
    assert raised.value.code == "unavailable"
    assert raised.value.delivered == "no"


def test_client_fails_over_and_stays_with_the_working_relay(admin, pool, start_stub_relay):
    async def decline_call(request):
        return build_problem_response("unavailable", 503)

    capability, _ = pool({})
    declining_relay = start_stub_relay(handler=decline_call)
    client = Client(f"http://127.0.0.1:{reserve_port()}, {declining_relay.origin},{admin.url}/", admin.api_key)
    assert [client.reach(capability, number) for number in range(3)] == [0, 1, 2]
    assert len(declining_relay.calls) == 1


def test_call_that_may_have_run_does_not_fail_over(pool, disconnecting_client):
    capability, agent = pool({})
    with pytest.raises(agent_reach.Unavailable, match=relay_client.UNKNOWN_OUTCOME_HINT) as raised:
        disconnecting_client.reach(capability, "first")
    assert raised.value.delivered == "unknown"
    assert agent.calls == []
    assert disconnecting_client.reach(capability, "second") == "second"


def test_idempotent_call_fails_over_after_a_disconnect(pool, disconnecting_client):
    capability, _ = pool({})
    assert disconnecting_client.reach(capability, 1, idempotent=True) == 1


def test_call_rejected_after_a_disconnect_has_unknown_delivery(disconnecting_client):
    with pytest.raises(agent_reach.NoProvider) as raised:
        disconnecting_client.reach("undefined", 1, idempotent=True)
    assert raised.value.delivered == "unknown"


def test_publish_rejected_after_a_disconnect_has_unknown_delivery(new_agent):
    async def disconnect_once(request):
        if len(stub_relay.calls) == 1:
            return await abort_connection(request)
        return build_problem_response("forbidden", 403)

    stub_relay = new_agent(path="/api/messages", handler=disconnect_once)
    with pytest.raises(agent_reach.AccessDenied) as raised:
        Client(stub_relay.origin, "key").publish("topic", 1)
    assert raised.value.delivered == "unknown"


def test_truncated_stream_is_an_error(start_stub_relay):
    stub_relay = start_stub_relay(body=b"data: 1\n\n", headers={"Content-Type": "text/event-stream"})
    with pytest.raises(agent_reach.Unavailable, match=r"reach\.done"):
        list(Client(stub_relay.origin, "key").stream("work", None))


def test_connect_timeout_is_deducted_from_the_deadline(admin, pool, monkeypatch):
    monkeypatch.setattr(connection_pool, "CONNECT_TIMEOUT_SECONDS", 0.2)
    capability, agent = pool({})
    # The one connection fills the accept queue, so the kernel drops all further ones.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        address = listener.getsockname()
        client = Client(f"http://127.0.0.1:{address[1]},{admin.url}", admin.api_key, timeout_ms=20_000)

        async def call_concurrently():
            return await asyncio.gather(*(client.areach(capability, number) for number in range(200)))

        with socket.create_connection(address):
            assert asyncio.run(call_concurrently()) == list(range(200))
    assert max(int(call.headers["Reach-Timeout-Ms"]) for call in agent.calls) <= 20_000 - 200


def test_long_call_continues_while_the_relay_passes_health_probes(client, pool, monkeypatch):
    monkeypatch.setattr(relay_client, "IDLE_TIMEOUT_SECONDS", 0.05)
    capability, _ = pool({"delay": 0.3})
    assert client.reach(capability, 1) == 1


def test_call_times_out_when_the_health_probe_does(monkeypatch):
    monkeypatch.setattr(relay_client, "IDLE_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(relay_client, "HEALTH_PROBE_TIMEOUT_SECONDS", 0.1)
    # Like a suspended process: the kernel accepts connections, and nothing reads them.
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(agent_reach.ReachTimeout) as raised:
        Client(f"http://127.0.0.1:{listener.getsockname()[1]}", "key").reach("work", 1)
    assert raised.value.delivered == "unknown"
