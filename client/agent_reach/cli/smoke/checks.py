"""The smoke checks. Each takes the fixture, raises on failure and returns its metrics.

`CHECKS` gives their order. The output names each check by its function name without the `check_` prefix.
"""

import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import track

from agent_reach import current_call
from agent_reach.cli.exit_codes import CommandError, ExitCode
from agent_reach.cli.smoke.fixtures import DEADLINE_MS, SmokeFixture

BURST_CALL_COUNT, BURST_CONCURRENCY = 200, 20
MESSAGE_COUNT = 200

Metrics = dict[str, float]


def check_call(fixture: SmokeFixture) -> Metrics:
    return {"latency_ms": _measure_echo_latency_ms(fixture, fixture.start_agent("echo", lambda payload: payload), 0)}


def check_chain(fixture: SmokeFixture) -> Metrics:
    inner_capability = fixture.start_agent("second", lambda _: [_get_trace_id_and_hops()])
    outer_capability = fixture.start_agent(
        "first", lambda _: [_get_trace_id_and_hops(), *fixture.call_capability(inner_capability, None).result]
    )
    response = fixture.call_capability(outer_capability, None)
    trace_ids, hop_counts = zip(*response.result, strict=True)
    _assert_condition(
        bool(trace_ids[0]) and trace_ids[0] == trace_ids[1],
        f"Expected one trace ID in both agents, got {trace_ids}.",
    )
    _assert_condition(hop_counts == (1, 2), f"Expected hop counts (1, 2), got {hop_counts}.")
    return {"latency_ms": response.latency_ms, "hops": hop_counts[-1]}


def check_burst(fixture: SmokeFixture) -> Metrics:
    call_echo = partial(_measure_echo_latency_ms, fixture, fixture.start_agent("burst", lambda payload: payload))
    executor = ThreadPoolExecutor(BURST_CONCURRENCY)
    try:
        results = executor.map(call_echo, range(BURST_CALL_COUNT))
        console, hide_progress = Console(stderr=True), not sys.stderr.isatty()
        latencies_ms = sorted(
            track(results, "burst", BURST_CALL_COUNT, console=console, transient=True, disable=hide_progress)
        )
    finally:
        executor.shutdown(cancel_futures=True)
    percentiles = {
        f"p{percentile}_ms": latencies_ms[math.ceil(len(latencies_ms) * percentile / 100) - 1]
        for percentile in (50, 99)
    }
    return {"calls": len(latencies_ms), **percentiles, "max_ms": latencies_ms[-1]}


def check_tool(fixture: SmokeFixture) -> Metrics:
    capability = fixture.start_agent("double", lambda arguments: {"doubled": 2 * arguments["number"]})
    definition = {"protocol": "capability", "endpoint": capability, "input_schema": {"number": "integer"}}
    tool_name = fixture.create_resource(
        "/api/tools", "tool", description="Temporary resource of `agent-reach smoke`", **definition
    )
    response = fixture.call_tool(tool_name, {"number": 21})
    _assert_condition(response.result == {"doubled": 42}, f"Expected doubled=42, got {response.result}.")
    return {"latency_ms": response.latency_ms}


def check_exchange(fixture: SmokeFixture) -> Metrics:
    payload = {"text": "Grüße, 世界"}
    response = fixture.send_request(
        fixture.start_subscriber("question", lambda message: message.reply(message.payload)), payload
    )
    _assert_condition(response.result == payload, f"Expected {payload}, got {response.result}.")
    return {"latency_ms": response.latency_ms}


def check_messages(fixture: SmokeFixture) -> Metrics:
    handled_payloads: list[int] = []
    topic = fixture.start_subscriber(
        "events", lambda message: handled_payloads.append(message.payload), BURST_CONCURRENCY
    )
    started_at, executor = time.monotonic(), ThreadPoolExecutor(BURST_CONCURRENCY)
    try:
        list(executor.map(partial(fixture.client.publish, topic), range(MESSAGE_COUNT)))
    finally:
        executor.shutdown(cancel_futures=True)
    deadline = time.monotonic() + DEADLINE_MS / 1000
    while (backlog := fixture.get_backlog(topic)) and time.monotonic() < deadline:
        time.sleep(0.05)
    _assert_condition(not backlog, f"Backlog is {backlog} of {MESSAGE_COUNT} messages after {DEADLINE_MS} ms.")
    _assert_condition(
        sorted(handled_payloads) == list(range(MESSAGE_COUNT)),
        f"Expected {MESSAGE_COUNT} messages once each, got {len(set(handled_payloads))} distinct messages in "
        f"{len(handled_payloads)} deliveries.",
    )
    return {
        "messages": len(handled_payloads),
        "backlog": backlog,
        "total_ms": round((time.monotonic() - started_at) * 1000, 1),
    }


CHECKS = check_call, check_chain, check_burst, check_tool, check_exchange, check_messages


def _measure_echo_latency_ms(fixture: SmokeFixture, capability: str, number: int) -> float:
    payload = {"number": number, "text": "Grüße, 世界"}
    response = fixture.call_capability(capability, payload)
    _assert_condition(response.result == payload, f"Expected {payload}, got {response.result}.")
    return response.latency_ms


def _get_trace_id_and_hops() -> tuple[Any, ...]:
    call = current_call()
    assert call
    return call.trace_id, call.hops


def _assert_condition(condition: bool, failure_message: str) -> None:
    if not condition:
        raise CommandError(ExitCode.FAILED, f"{failure_message} Check any proxy between this host and the relay.")
