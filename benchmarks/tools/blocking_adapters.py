"""Measures the latency of plain calls while tool adapters with blocking libraries wait, or convert large results."""

import argparse
import asyncio
import json
import os
import sqlite3
import sys
import time
from contextlib import closing
from statistics import quantiles

import aiohttp
import uvloop

from benchmarks.support.harness import LOAD_CORE, BenchmarkHarness, Target, wait_for_url
from benchmarks.support.payloads import build_payload
from tests.support.ports import reserve_port

TOOL_CALLER_COUNT, PLAIN_CALLS_PER_SECOND = 8, 100
WORKLOADS = {"waiting": {"ms": 1000, "rows": 1}, "converting": {"ms": 0, "rows": 1000}}
# SQLite has no sleep function, so a recursive query provides the delay.
SQL_STATEMENT = """
WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < :rows + 1000 * :ms)
SELECT id, hex(zeroblob(40)) AS text FROM n WHERE id <= :rows
"""


async def measure_latency(
    plain_target: Target, tool_target: Target | None, arguments: dict[str, int], seconds: int
) -> str:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def time_request(target: Target, body: bytes, delay_seconds: float = 0) -> float:
            await asyncio.sleep(delay_seconds)
            started_at = time.monotonic()
            async with session.post(
                target.url, data=body, headers={"Authorization": f"Bearer {target.api_key}"}
            ) as response:
                if response.status != 200:
                    sys.exit(await response.text())
                await response.read()
            return 1000 * (time.monotonic() - started_at)

        async def call_tool_until(deadline: float) -> int:
            call_count = 0
            while tool_target and (not call_count or time.monotonic() < deadline):
                await time_request(tool_target, json.dumps({"arguments": arguments}).encode())
                call_count += 1
            return call_count

        await call_tool_until(0)  # warm-up: the adapter imports its library on first use
        started_at, body = time.monotonic(), plain_target.encode_body(build_payload(1000))
        tool_callers = asyncio.gather(*(call_tool_until(started_at + seconds) for _ in range(TOOL_CALLER_COUNT)))
        latencies_ms = await asyncio.gather(
            *(
                time_request(plain_target, body, index / PLAIN_CALLS_PER_SECOND)
                for index in range(seconds * PLAIN_CALLS_PER_SECOND)
            )
        )
        tool_call_rate = sum(await tool_callers) / (time.monotonic() - started_at)
    percentiles = quantiles(latencies_ms, n=100)
    return f"{tool_call_rate:.0f} | {percentiles[49]:.1f} ms | {percentiles[98]:.1f} ms | {max(latencies_ms):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5)
    options = parser.parse_args()
    with BenchmarkHarness() as harness:
        upstream_port, soap_port, grpc_port, relay = (
            reserve_port(),
            reserve_port(),
            reserve_port(),
            harness.start_relay(),
        )
        harness.start_process(LOAD_CORE, sys.executable, "-m", "benchmarks.stubs.http_agent", upstream_port)
        harness.start_process(
            LOAD_CORE, sys.executable, "-m", "benchmarks.stubs.soap_grpc_services", soap_port, grpc_port
        )
        wait_for_url(f"http://127.0.0.1:{soap_port}/")
        os.sched_setaffinity(0, {LOAD_CORE})
        with closing(sqlite3.connect(database_path := harness.directory / "shop.sqlite3")) as database:
            database.execute("CREATE TABLE orders (id)")
        plain_target = relay.create_pool("benchmark", [upstream_port])
        time.sleep(3)  # for Celery to start
        print("| Concurrent load | Tool calls/s | p50 | p99 | Slowest |\n|---|--:|--:|--:|--:|")
        print(f"| None | {uvloop.run(measure_latency(plain_target, None, {}, options.seconds))} |")
        for protocol, fields in {
            "soap": {"endpoint": f"http://127.0.0.1:{soap_port}/", "operation": "ask"},
            "grpc": {"endpoint": f"grpc://127.0.0.1:{grpc_port}", "method": "shop.Rows/Get"},
            "sql": {"endpoint": f"sqlite:///{database_path}", "statement": SQL_STATEMENT},
        }.items():
            schema = {"ms": "integer", "rows": "integer"}
            relay.post_json("/api/tools", name=protocol, protocol=protocol, input_schema=schema, **fields)
            tool_target = Target(f"{relay.url}/api/tools/{protocol}/call", relay.api_key)
            for label, arguments in WORKLOADS.items():
                cells = uvloop.run(measure_latency(plain_target, tool_target, arguments, options.seconds))
                print(f"| `{protocol}`, {label} | {cells} |")


if __name__ == "__main__":
    main()
