"""Calls through a relay: results, errors and propagation."""

import asyncio

import pytest
from aiohttp import web

import agent_reach
from agent_reach import AgentEndpoint, Client, areach, part_of, reach, register, stream
from tests.support.client_library.client_fixtures import is_registered
from tests.support.stubs.handlers import register_handler

pytestmark = pytest.mark.usefixtures("relay_environment")


def test_agent_with_its_own_server_is_registered_until_close(admin, capability, new_agent):
    agent = new_agent()
    endpoint = AgentEndpoint(
        agent_id=agent.id, capabilities=[capability], weight=10, health_check_url=agent.health_url, metadata={"dc": "a"}
    )
    with register(endpoint, relay_url=admin.url).wait_ready():
        assert reach(capability=capability, payload={"a": 1}, timeout_ms=30_000, strategy="priority") == {"a": 1}
        assert asyncio.run(areach(capability, [2])) == [2]
        assert admin.get_endpoint(agent)["weight"] == 10
        assert admin.get_endpoint(agent)["metadata"] == {"dc": "a"}
    assert not is_registered(admin, agent.id)


@pytest.mark.parametrize(
    ("agent_options", "call_options", "error_class", "code", "delivered"),
    [
        ({"status": 500}, {}, agent_reach.AgentFailed, "upstream_error", "yes"),
        ({"status": 422}, {}, agent_reach.Rejected, "rejected", "yes"),
        ({"delay": 60}, {"timeout_ms": 1000}, agent_reach.ReachTimeout, "timeout", "unknown"),
        ({}, {"key": "wrong"}, agent_reach.AccessDenied, "unauthenticated", "no"),
        ({}, {"timeout_ms": "soon"}, agent_reach.InvalidRequest, "invalid_request", "no"),
        pytest.param({"body": b"1e400"}, {}, agent_reach.AgentFailed, "invalid_result", "yes", id="float overflow"),
    ],
)
def test_error_has_a_class_a_code_and_delivered(pool, agent_options, call_options, error_class, code, delivered):
    capability, _ = pool(agent_options)
    with pytest.raises(error_class) as raised:
        reach(capability, 1, **call_options)
    assert raised.value.code == code
    assert raised.value.delivered == delivered


def test_on_timeout_does_not_hide_other_errors():
    with pytest.raises(agent_reach.NoProvider) as raised:
        reach("undefined", 1, on_timeout=str)
    assert raised.value.code == "unknown_capability"
    assert raised.value.delivered == "no"


def test_stream_decodes_the_events_of_a_third_party_server(pool):
    events = b': hello\r\n\r\nevent: token\r\ndata: {"a":\r\ndata: 1}\r\n\r\ndata: [DONE]\r\n\r\n'
    capability, _ = pool({"body": events, "headers": {"Content-Type": "text/event-stream"}})
    assert list(stream(capability, None)) == [{"a": 1}, "[DONE]"]


def test_part_of_propagates_the_trace_deadline_and_hops(admin, pool):
    inner_capability, inner_agent = pool({})

    async def forward_call(request):
        with part_of(request.headers):
            return web.json_response(await areach(inner_capability, 1))

    outer_capability, _ = pool({"handler": forward_call})
    trace_id = admin.reach(outer_capability, timeout_ms=30_000).assert_ok()["trace_id"]
    headers = inner_agent.calls[0].headers
    assert headers["Reach-Hops"] == "2"
    assert trace_id in headers["traceparent"]
    assert int(headers["Reach-Timeout-Ms"]) < 30_000


@pytest.mark.parametrize("channel", ["http", "in_process"])
def test_sync_call_between_async_handlers_does_not_deadlock(admin, capability, channel):
    inner_capability, client = admin.create_capability(), Client(channels=[channel], timeout_ms=20_000)

    async def double_number(number):
        return 2 * number

    async def call_twice(number):
        return client.reach(inner_capability, number) + await client.areach(inner_capability, number)

    with register_handler(admin, inner_capability, double_number), register_handler(admin, capability, call_twice):
        assert client.reach(capability, 1) == 4


def test_idempotency_key_runs_the_handler_once(admin, capability):
    payloads = []
    with register_handler(admin, capability, payloads.append):
        for _ in range(2):
            reach(capability, 1, idempotency_key=capability)
    assert payloads == [1]
