"""Measures calls per second with each feature, pool size and payload size, relative to a plain call."""

import argparse
import secrets
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.support.harness import (
    BenchmarkHarness,
    BenchmarkRelay,
    Target,
    add_stores_option,
    build_store_environment,
)
from benchmarks.support.payloads import build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk

RUN_SECONDS = 4
SCHEMA = {"type": "object", "properties": {"messages": {"type": "array", "items": {"required": ["role", "content"]}}}}
UNIQUE_IDEMPOTENCY_KEY_SCRIPT = """
local count = 0
request = function()
  count = count + 1
  wrk.headers["Idempotency-Key"] = "%s" .. count
  return wrk.format()
end
"""


def generate_cases(relay: BenchmarkRelay, upstream_port: int) -> Iterator[tuple[str, Target, bytes, str]]:
    """Yield (label, target, request body, wrk script) for each case. The first is the plain call."""
    payload = build_payload(1000)

    def create_pool(endpoint_count: int = 1, **fields: Any) -> Target:
        return relay.create_pool(f"case_{secrets.token_hex(4)}", [upstream_port] * endpoint_count, **fields)

    target = create_pool()
    yield "A plain call, 1 KB", target, target.encode_body(payload), ""
    for label, size in (("100 B", 100), ("100 KB", 100_000), ("10 MB", 10_000_000)):
        yield f"A payload of {label}", target, target.encode_body(build_payload(size)), ""
    yield "Idempotent", target, target.encode_body(payload, idempotent=True), ""
    yield "In a session", target, target.encode_body(payload, session="one"), ""
    yield "A stream of one event", target, target.encode_body(payload, stream=True), ""
    yield (
        "With an Idempotency-Key",
        target,
        target.encode_body(payload),
        UNIQUE_IDEMPOTENCY_KEY_SCRIPT % secrets.token_hex(4),
    )
    for label, max_concurrency in (("Under an API key's limit", 1000), ("Queued for an API key's limit of 4", 4)):
        api_key = relay.post_json("/api/keys", name="limited", reaches=["*"], max_concurrency=max_concurrency)["key"]
        yield label, target._replace(api_key=api_key), target.encode_body(payload), ""
    target = create_pool(default_version="1")
    relay.post_json(
        f"/api/capabilities/{target.capability}/schemas", version="1", input_schema=SCHEMA, output_schema={}
    )
    yield "With both schemas", target, target.encode_body(payload), ""
    for endpoint_count in (5, 20, 200):
        target = create_pool(endpoint_count)
        yield f"A pool of {endpoint_count}", target, target.encode_body(payload), ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_stores_option(parser)
    environment = build_store_environment(parser.parse_args().stores)
    with BenchmarkHarness() as harness:
        upstream_port, relay = harness.start_stub("http_agent"), harness.start_relay(environment)
        time.sleep(2)  # for Celery to start
        print("| | Calls/s | Relative to a plain call |\n|---|--:|--:|")
        plain_rate = 0.0
        for label, target, body, script in generate_cases(relay, upstream_port):
            rate = run_wrk(harness, target, body, CONNECTION_COUNT, RUN_SECONDS, script).rate
            plain_rate = plain_rate or rate
            print(f"| {label} | {rate:,.0f} | {rate / plain_rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
