"""Measures the client library's call latency on each channel, against its underlying primitives, and its memory use."""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import quantiles
from typing import Any

import aiohttp

from agent_reach import AgentEndpoint, Client
from benchmarks.support.harness import LOAD_CORE, PROXY_CORE, BenchmarkHarness, wait_for_url
from benchmarks.support.payloads import build_payload
from tests.support.ports import reserve_port

BROKER_SCRIPT = """
import time, confluent_kafka
cluster = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
(node,) = cluster.list_topics(timeout=10).brokers.values()
open(PATH, "w").write(f"{node.host}:{node.port}")
time.sleep(3600)
"""
AGENTS_SCRIPT = """
import sys
from agent_reach import AgentEndpoint, register
async def echo(payload): return payload
for kind, handler in (("async", echo), ("blocking", lambda payload: payload)):
    handle = register(AgentEndpoint(None, [f"{sys.argv[1]}_{kind}"], supported_channels=sys.argv[1:]), handler=handler)
handle.serve_forever()
"""
MEMORY_SCRIPT = """
read_rss = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
before = read_rss()
import agent_reach
agent_reach.reach("http_async", 1)
print(read_rss() - before)
"""


async def echo_payload(payload: Any) -> Any:
    return payload


def print_latency_row(label: str, latencies_seconds: list[float]) -> None:
    percentiles = quantiles(latencies_seconds[len(latencies_seconds) // 10 :], n=100)  # the first tenth is warm-up
    print(f"| {label} | {percentiles[49] * 1000:.3f} ms | {percentiles[98] * 1000:.3f} ms |", flush=True)


def time_sync_calls(label: str, call: Callable[[], object], seconds: float) -> None:
    latencies_seconds, deadline = [], time.perf_counter() + seconds
    while (started_at := time.perf_counter()) < deadline:
        call()
        latencies_seconds.append(time.perf_counter() - started_at)
    print_latency_row(label, latencies_seconds)


async def time_async_calls(label: str, call: Callable[[], Awaitable[object]], seconds: float) -> None:
    latencies_seconds, deadline = [], time.perf_counter() + seconds
    while (started_at := time.perf_counter()) < deadline:
        await call()
        latencies_seconds.append(time.perf_counter() - started_at)
    print_latency_row(label, latencies_seconds)


def time_channel(client: Client, label: str, prefix: str, payload: Any, seconds: float, **options: Any) -> None:
    for kind in ("async", "blocking"):
        call = partial(client.areach, f"{prefix}_{kind}", payload, **options)
        asyncio.run(time_async_calls(f"{label}, `areach`, {kind} handler", call, seconds))
    for kind in ("blocking", "async"):
        call = partial(client.reach, f"{prefix}_{kind}", payload, **options)
        time_sync_calls(f"{label}, `reach`, {kind} handler", call, seconds)


async def time_baselines(payload: Any, upstream_url: str, seconds: float) -> None:
    with ThreadPoolExecutor(1) as executor:
        time_sync_calls("Baseline: a `ThreadPoolExecutor`", lambda: executor.submit(len, payload).result(), seconds)
    await time_async_calls("Baseline: `asyncio.to_thread`", partial(asyncio.to_thread, len, payload), seconds)
    async with aiohttp.ClientSession() as session:

        async def post_payload() -> object:
            async with session.post(upstream_url, json=payload) as response:
                return await response.json(content_type=None)

        await time_async_calls("Baseline: aiohttp, directly to the stub agent", post_payload, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=1000, help="of the payload, and so of the result")
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    parser.add_argument("--fetch-wait-ms", type=int, default=1, help="the mock cluster holds every fetch this long")
    options = parser.parse_args()
    payload = build_payload(options.bytes)

    with BenchmarkHarness() as harness:
        broker_address_file, upstream_port = harness.write_file("", ".txt"), reserve_port()
        harness.start_process(
            PROXY_CORE, sys.executable, "-c", BROKER_SCRIPT.replace("PATH", repr(str(broker_address_file)))
        )
        harness.start_process(PROXY_CORE, sys.executable, "-m", "benchmarks.stubs.http_agent", upstream_port)
        wait_for_url(f"http://127.0.0.1:{upstream_port}/")
        while not broker_address_file.read_text():
            time.sleep(0.05)
        broker_url = f"kafka://{broker_address_file.read_text()}"
        mq_channel = f'{{type: mq, name: mq, broker: "{broker_url}", fetch_wait_ms: {options.fetch_wait_ms}}}'
        config_path = harness.write_file(
            f"channels: [{{type: http, name: http}}, {{type: in_process, name: local}}, {mq_channel}]", ".yaml"
        )
        relay = harness.start_relay(config_path=config_path)
        for prefix in ("local", "http", "mq"):
            for kind in ("async", "blocking"):
                relay.post_json("/api/capabilities", name=f"{prefix}_{kind}")
        environment = {"AGENT_REACH_URL": relay.url, "AGENT_REACH_KEY": relay.api_key}
        client, seconds = Client(relay.url, relay.api_key), options.seconds
        for kind, handler in (("async", echo_payload), ("blocking", lambda payload: payload)):
            endpoint = AgentEndpoint(f"local-{kind}", [f"local_{kind}"], supported_channels=["in_process"])
            harness.enter_context(client.register(endpoint, handler=handler)).wait_ready()

        print("| | p50 | p99 |\n|---|--:|--:|")
        time_channel(client, "In-process", "local", payload, seconds)
        asyncio.run(time_baselines(payload, f"http://127.0.0.1:{upstream_port}/reach", seconds))
        for label, channel in (("HTTP", "http"), ("mq", "mq")):  # mq runs last, because its polling uses CPU
            harness.start_process(LOAD_CORE, sys.executable, "-c", AGENTS_SCRIPT, channel, environment=environment)
            time.sleep(5)
            time_channel(client, label, channel, payload, seconds)
        megabytes = float(subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT], env=environment))
        print(f"\nImporting the library and making a call adds {megabytes:.1f} MB.")


if __name__ == "__main__":
    main()
