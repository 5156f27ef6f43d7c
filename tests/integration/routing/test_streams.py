"""Calls with `stream: true`."""

import asyncio
import json
import re
import socket
import struct
import time
from typing import NamedTuple

import pytest
from aiohttp import web

from reach_common.http import sse
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier, count_calls

RESET = object()
HANG = 60


class ParsedStream(NamedTuple):
    agent_events: bytes
    final_event: str
    final_data: dict


def script_stream(*steps):
    """Return the options of an agent that writes each bytes step, waits for each barrier, and sleeps each number."""

    async def run_steps(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        for step in steps:
            if step is RESET:
                request.transport.abort()
            elif isinstance(step, bytes):
                await response.write(step)
            elif isinstance(step, RequestBarrier):
                await step.wait()
            else:
                await asyncio.sleep(step)
        return response

    return {"handler": run_steps}


def parse_stream(response):
    match = re.fullmatch(rb"(.*)event: (reach\.\w+)\ndata: (.*)\n\n", response.assert_ok().data, re.DOTALL)
    return ParsedStream(match[1], match[2].decode(), json.loads(match[3]))


def test_caller_gets_normalized_events_and_then_done_event(caller, pool):
    capability, agent = pool(script_stream(b"event: a\r\ndata: 1\r\n\r\nda", 0.02, b"ta: 2\n\n"))
    response = caller.reach(capability, stream=True)
    stream = parse_stream(response)
    assert response.headers["Content-Type"] == "text/event-stream"
    assert stream.agent_events == b"event: a\ndata: 1\n\ndata: 2\n\n"
    assert stream.final_event == "reach.done"
    assert stream.final_data["agent_id"] == agent.id


def test_plain_json_response_becomes_one_event(caller, pool):
    capability, _ = pool({"body": b'{\n "a": "b\\nc"\n}'})
    stream = parse_stream(caller.reach(capability, stream=True))
    assert stream.agent_events == b'data: { "a": "b\\nc"}\n\n'
    assert stream.final_event == "reach.done"


@pytest.mark.parametrize(
    "last_steps",
    [
        pytest.param((b"data: ha", 0.05, RESET), id="connection reset"),
        pytest.param((b"data: ha",), id="incomplete event"),
        pytest.param((b"event: reach.error\ndata: {}\n\ndata: 2\n\n",), id="reserved event name"),
    ],
)
def test_broken_stream_ends_with_error_event_and_is_not_retried(caller, pool, last_steps):
    capability, *agents = pool(*[script_stream(b"data: 1\n\n", *last_steps)] * 2, idempotent=True)
    stream = parse_stream(caller.reach(capability, stream=True))
    assert stream.agent_events == b"data: 1\n\n"
    assert stream.final_event == "reach.error"
    assert stream.final_data["code"] == "upstream_error"
    assert stream.final_data["delivered"] == "yes"
    assert count_calls(*agents) == 1


def test_broken_streams_open_breaker_and_first_event_of_probe_closes_it(admin, caller, pool):
    policy = {"circuit_breaker": {"open_state_seconds": 0.2}}
    capability, agent = pool(script_stream(b"data: 1\n\n", 0.02, RESET), policy=policy)
    for _ in range(5):
        caller.reach(capability, stream=True)
    admin.wait_for_endpoint(agent, breaker="half_open")
    agent.handler = script_stream(b"data: 1\n\n", HANG)["handler"]
    with caller.start_call(capability, stream=True) as stream:
        assert next(stream.lines) == b"data: 1\n"
        assert admin.get_endpoint(agent)["breaker"] == "closed"


def test_failure_before_first_event_fails_over(caller, pool):
    failing_options = script_stream(b": comment\n\n", 0.02, RESET)
    capability, _, healthy_agent = pool(failing_options, script_stream(b"data: 1\n\n"), idempotent=True)
    final_data = parse_stream(caller.reach(capability, stream=True)).final_data
    assert final_data["agent_id"] == healthy_agent.id
    assert final_data["attempts"] == 2


def test_deadline_before_first_event_is_a_plain_timeout(caller, pool):
    capability, _ = pool(script_stream(b": comment\n\n", HANG))
    assert caller.reach(capability, stream=True, timeout_ms=300).problem == (504, "timeout")


def test_hedged_stream_forwards_only_attempt_with_first_event(caller, pool):
    policy = {"balancer": "weighted", "timeout": {"base_timeout_ms": 300}}
    capability, slow_agent, fast_agent = pool(*[script_stream(b"data: fast\n\n")] * 2, idempotent=True, policy=policy)
    for _ in range(50):  # hedging needs a latency history
        caller.reach(capability, stream=True, idempotent=False)
    slow_barrier, fast_barrier = RequestBarrier(), RequestBarrier()
    slow_agent.handler = script_stream(slow_barrier, b"data: slow\n\n")["handler"]
    fast_agent.handler = script_stream(b"data: fast\n\n", fast_barrier, 0.1)["handler"]
    with caller.start_call(capability, stream=True) as response:
        assert response.status == 200
        slow_barrier.release()
        wait_until(lambda: not slow_agent.in_flight_count)
        fast_barrier.release()
        stream = parse_stream(response.read_response())
    assert stream.agent_events == b"data: fast\n\n"
    assert stream.final_data["attempts"] == 2


def test_events_are_neither_buffered_nor_compressed(caller, pool):
    capability, _ = pool(script_stream(b"data: 0\n\n", HANG))
    with caller.start_call(capability, headers={"Accept-Encoding": "gzip"}, stream=True) as stream:
        assert next(stream.lines) == b"data: 0\n"
        assert "Content-Encoding" not in stream.headers


def test_deadline_becomes_idle_timeout_after_first_event(caller, pool):
    events = [b"data: %d\n\n" % index for index in range(12)]
    capability, agent = pool(script_stream(*(step for event in events for step in (event, 0.1)), HANG))
    stream = parse_stream(caller.reach(capability, stream=True, timeout_ms=1000))
    assert stream.agent_events == b"".join(events)
    assert stream.final_data["code"] == "timeout"
    wait_until(lambda: agent.calls[0].cancelled)


def test_idle_stream_gets_keep_alive_comment(caller, pool, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.05)
    capability, _ = pool(script_stream(b"data: 1\n\n", HANG))
    with caller.start_call(capability, stream=True) as stream:
        assert [next(stream.lines) for _ in range(3)] == [b"data: 1\n", b"\n", b": keep-alive\n"]


def test_caller_disconnect_cancels_stream_at_agent(caller, pool):
    capability, agent = pool(script_stream(b"data: 1\n\n", HANG))
    with caller.start_call(capability, stream=True) as stream:
        assert next(stream.lines) == b"data: 1\n"
    wait_until(lambda: agent.calls[0].cancelled)


@pytest.mark.parametrize(
    ("is_reset", "expected_event", "expected_status"), [(False, "reach.done", 200), (True, "reach.error", 502)]
)
def test_connection_reset_is_not_end_of_unframed_body(
    admin, caller, capability, thread_pool, is_reset, expected_event, expected_status
):
    def call_with_response_body(body, **options):
        response = thread_pool.submit(caller.reach, capability, **options)
        with server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + body)
            time.sleep(0.1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
        return response.result()

    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        admin.post("/api/register", agent_id=capability, capabilities=[capability], url=url).assert_ok()
        stream = parse_stream(call_with_response_body(b"data: 1\n\n", stream=True))
        assert stream.agent_events == b"data: 1\n\n"
        assert stream.final_event == expected_event
        assert call_with_response_body(b"12").status == expected_status
