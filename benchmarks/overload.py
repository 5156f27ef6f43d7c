"""Measures the outcomes of calls that arrive at a fixed rate, below and above the relay's capacity."""

import argparse
import asyncio
import os
import time
from collections import Counter
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import uvloop

from benchmarks.support.harness import LOAD_CORE, BenchmarkHarness, Target
from benchmarks.support.payloads import build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk
from reach_project.server.process import raise_file_limit

DEADLINE_SECONDS, TOLERANCE_SECONDS, DRAIN_TIMEOUT_SECONDS = 1, 1, 30
OUTCOMES_BY_STATUS = {b"200": "Answered", b"429": "Refused", b"504": "Timed out"}
COLUMNS = *OUTCOMES_BY_STATUS.values(), "Other", "Late"


class LoadGenerator:
    """An open-loop load generator on raw connections, because an HTTP library is too slow to overload the relay.

    Each call reuses an idle connection or opens a new one.
    """

    def __init__(self, target: Target) -> None:
        body = target.encode_body(build_payload(1000), timeout_ms=1000 * DEADLINE_SECONDS)
        self._port = urlsplit(target.url).port or 80
        head = f"POST /api/reach HTTP/1.1\r\nHost: relay\r\nAuthorization: Bearer {target.api_key}\r\n"
        self.request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        self.idle_connections: list[CallerConnection] = []
        self.outcome_counts: Counter[str] = Counter()
        self._connect_tasks: list[asyncio.Task[Any]] = []

    async def send_calls(self, calls_per_second: float, seconds: int) -> int:
        """Send `calls_per_second` for `seconds`, wait for the responses, and return the number of calls sent."""
        loop, started_at, call_count = asyncio.get_running_loop(), time.monotonic(), 0
        while (now := time.monotonic()) < started_at + seconds:
            for _ in range(int((now - started_at) * calls_per_second) - call_count):
                call_count += 1
                if self.idle_connections:
                    self.idle_connections.pop().send_call(now)
                else:
                    connect_coroutine = loop.create_connection(
                        partial(CallerConnection, self, now), "127.0.0.1", self._port
                    )
                    self._connect_tasks.append(loop.create_task(connect_coroutine))
            await asyncio.sleep(0.002)
        while self.outcome_counts.total() < call_count and time.monotonic() < now + DRAIN_TIMEOUT_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for task in self._connect_tasks:
            if not task.cancel() and not task.exception():
                task.result()[0].abort()
        self.outcome_counts["Late"] += call_count - self.outcome_counts.total()
        return call_count


class CallerConnection(asyncio.Protocol):
    def __init__(self, generator: LoadGenerator, started_at: float) -> None:
        self._generator, self._started_at = generator, started_at

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self.send_call(self._started_at)

    def send_call(self, started_at: float) -> None:
        self._started_at = started_at
        self._transport.write(self._generator.request)

    def data_received(self, data: bytes) -> None:
        """Count the outcome. The relay sends a small response in one write, so `data` is all of it."""
        is_late = time.monotonic() - self._started_at > DEADLINE_SECONDS + TOLERANCE_SECONDS
        self._generator.outcome_counts["Late" if is_late else OUTCOMES_BY_STATUS.get(data[9:12], "Other")] += 1
        self._generator.idle_connections.append(self)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--loads", type=float, nargs="+", default=[0.5, 1, 1.25, 1.5], help="as fractions of the relay's capacity"
    )
    parser.add_argument("--seconds", type=int, default=10)
    options = parser.parse_args()
    raise_file_limit()
    print(f"| Load | Calls/s | {' | '.join(COLUMNS)} |\n|{'--:|' * (len(COLUMNS) + 2)}")
    for load_factor in options.loads:
        with BenchmarkHarness() as harness:
            upstream_port, relay = harness.start_stub("http_agent"), harness.start_relay()
            os.sched_setaffinity(0, {LOAD_CORE})
            target = relay.create_pool("benchmark", [upstream_port])
            time.sleep(3)  # for Celery to start
            rate, generator = (
                load_factor
                * run_wrk(harness, target, target.encode_body(build_payload(1000)), CONNECTION_COUNT, 4).rate,
                LoadGenerator(target),
            )
            call_count = uvloop.run(generator.send_calls(rate, options.seconds))
        cells = " | ".join(f"{generator.outcome_counts[column] / call_count:.0%}" for column in COLUMNS)
        print(f"| {load_factor:g} | {rate:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
