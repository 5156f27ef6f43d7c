"""Measures sequential call latency through each interface, for payloads of 100 B to 10 MB, against a direct POST."""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

from agent_reach import Client
from benchmarks.support.harness import (
    LOAD_CORE,
    BenchmarkHarness,
    BenchmarkRelay,
    add_stores_option,
    build_store_environment,
    measure_ms,
    wait_for_url,
)

PAYLOAD_SIZES = {"100 B": 100, "10 KB": 10**4, "1 MB": 10**6, "10 MB": 10**7}
WORDS = ["order", "茶叶", "naïve", 'a "quote"', "two\nlines", "C:\\temp", "🚀", "[1]"]

Operation = Callable[[], object]


def build_records(size_bytes: int, seed: int) -> dict[str, Any]:
    """Return a payload of about `size_bytes`, with nesting, numbers, escapes and non-ASCII text."""
    rng, items = random.Random(seed), []
    while size_bytes > 0:
        text = " ".join(rng.choices(WORDS, k=min(size_bytes // 20, rng.randrange(30))))
        items.append({"id": rng.getrandbits(40), "score": rng.random(), "tags": [{"text": text}]})
        size_bytes -= len(json.dumps(items[-1], ensure_ascii=False).encode()) + 2
    return {"items": items}


def create_post_operation(url: str, path: str, api_key: str, body: Any, **headers: str) -> Operation:
    """Return a function that POSTs `body`. It is encoded in advance, so that only the server is timed."""
    connection, data = HTTPConnection(url.removeprefix("http://")), json.dumps(body, ensure_ascii=False).encode()
    headers |= {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}

    def send_request() -> None:
        connection.request("POST", path, data, headers)
        if b"answer answer" not in (response_body := connection.getresponse().read()):
            sys.exit(f"No result: {path} returned {response_body[:500]!r}.")

    return send_request


def create_operations(
    harness: BenchmarkHarness, relay: BenchmarkRelay, upstream_url: str, payload: Any, runner: asyncio.Runner
) -> dict[str, Operation]:
    create_relay_post, client = (
        partial(create_post_operation, relay.url, api_key=relay.api_key),
        Client(relay.url, relay.api_key),
    )
    payload_path = harness.write_file(json.dumps(payload, ensure_ascii=False), ".json")
    command = [str(Path(sys.executable).with_name("agent-reach")), "call", "benchmark", f"@{payload_path}"]
    environment = {**os.environ, "AGENT_REACH_URL": relay.url, "AGENT_REACH_KEY": relay.api_key}
    envelope = {"jsonrpc": "2.0", "id": 1}
    mcp_request = envelope | {"method": "tools/call", "params": {"name": "benchmark", "arguments": payload}}
    mcp_headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
    message = {"messageId": "m-1", "role": "ROLE_USER", "parts": [{"data": payload}]}
    a2a_request = envelope | {"method": "SendMessage", "params": {"message": message}}
    return {
        "The agent itself": create_post_operation(upstream_url, "/reach", "", payload),
        "`/api/reach`": create_relay_post("/api/reach", body={"capability": "benchmark", "payload": payload}),
        "`reach`": partial(client.reach, "benchmark", payload),
        "`areach`": lambda: runner.run(client.areach("benchmark", payload)),
        "`agent-reach call`": partial(subprocess.check_output, command, env=environment),
        "An HTTP tool": create_relay_post("/api/tools/search/call", body={"arguments": payload}),
        "`/mcp`": create_relay_post("/mcp", body=mcp_request, **mcp_headers),
        "`/a2a/…`": create_relay_post("/a2a/benchmark", body=a2a_request, **{"A2A-Version": "1.0"}),
    }


def add_tool(relay: BenchmarkRelay, upstream_url: str) -> None:
    schema = {"items": [{"id": "integer", "score": "number", "tags": [{"text": "string"}]}]}
    relay.post_json("/api/tools", name="search", endpoint=upstream_url, input_schema=schema)


def measure_median_ms(operation: Operation) -> float:
    operation()
    latencies_ms, deadline = list[float](), time.monotonic() + 0.5
    while len(latencies_ms) < 5 or time.monotonic() < deadline:
        latencies_ms.append(measure_ms(operation))
    return median(latencies_ms)


def time_interfaces(
    harness: BenchmarkHarness, relay: BenchmarkRelay, upstream_url: str, payload: Any
) -> dict[str, float]:
    with asyncio.Runner() as runner:
        return {
            label: measure_median_ms(operation)
            for label, operation in create_operations(harness, relay, upstream_url, payload, runner).items()
        }


def print_latency_table(columns: dict[str, dict[str, float]]) -> None:
    print(f"| Milliseconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for label in next(iter(columns.values())):
        latencies_ms = (column[label] for column in columns.values())
        print(f"| {label} | {' | '.join(f'{ms:.{2 if ms < 10 else 0}f}' for ms in latencies_ms)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    add_stores_option(parser)
    options = parser.parse_args()
    with BenchmarkHarness() as harness:
        port, relay = harness.start_stub("http_agent"), harness.start_relay(build_store_environment(options.stores))
        wait_for_url(upstream_url := f"http://127.0.0.1:{port}")
        os.sched_setaffinity(0, {LOAD_CORE})
        relay.create_pool("benchmark", [port])
        add_tool(relay, upstream_url)
        time.sleep(3)  # for Celery to start
        print_latency_table(
            {
                name: time_interfaces(harness, relay, upstream_url, build_records(size, options.seed))
                for name, size in PAYLOAD_SIZES.items()
            }
        )


if __name__ == "__main__":
    main()
