"""Measures calls per second through `/a2a/…` to an A2A agent, including task affinity writes, against LiteLLM."""

import argparse
import json
import sqlite3
import sys
from contextlib import closing
from statistics import median
from typing import Any

import psycopg

from benchmarks.stubs.a2a_agent import build_agent_card
from benchmarks.support.harness import (
    BenchmarkHarness,
    Target,
    add_stores_option,
    build_store_environment,
    wait_for_url,
)
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk

MESSAGE_TEXT = "a question " * 80
BASELINE_LABEL = "LiteLLM, 1.0"
# A JSON-RPC error also has status 200, so the script checks every response for the agent's artifact.
WRK_SCRIPT = """
wrk.headers["A2A-Version"] = "%s"
function response(_, _, reply)
  if not reply:find('"artifactId"', 1, true) then io.stderr:write(reply); os.exit(2) end
end
"""


def build_request(version: str, **ids: str) -> tuple[bytes, str]:
    """Return the request body and the wrk script for A2A `version`."""
    message: dict[str, Any] = {"messageId": "m-1", "role": "ROLE_USER", "parts": [{"text": MESSAGE_TEXT}], **ids}
    if version == "0.3":
        message |= {"kind": "message", "role": "user", "parts": [{"kind": "text", "text": MESSAGE_TEXT}]}
    method = "SendMessage" if version == "1.0" else "message/send"
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}
    return json.dumps(body).encode(), WRK_SCRIPT % version


def start_litellm_proxy(harness: BenchmarkHarness, upstream_port: int) -> Target:
    agent_card = build_agent_card(upstream_port) | {
        "url": f"http://127.0.0.1:{upstream_port}",
        "protocolVersion": "1.0",
    }
    return harness.start_litellm(
        "/a2a/benchmark", agents=[{"agent_name": "benchmark", "agent_card_params": agent_card}]
    )


def count_task_affinities(harness: BenchmarkHarness, stores: list[str] | None) -> int:
    database: Any = (
        psycopg.connect(stores[0]) if stores else sqlite3.connect(harness.directory / "data" / "relay.sqlite3")
    )
    with closing(database):
        return int(database.execute("SELECT count(*) FROM a2a_taskaffinity").fetchone()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=4, help="of each run; LiteLLM's take twice as long")
    add_stores_option(parser)
    options = parser.parse_args()

    with BenchmarkHarness() as harness:
        upstream_port, relay = (
            harness.start_stub("a2a_agent"),
            harness.start_relay(build_store_environment(options.stores)),
        )
        wait_for_url(url := f"http://127.0.0.1:{upstream_port}/")
        relay.post_json("/api/capabilities", name="benchmark")
        relay.post_json("/api/register", agent_id="instant", protocol="a2a", url=url)
        relay_target = Target(
            f"{relay.url}/a2a/benchmark", relay.post_json("/api/keys", name="user", reaches=["*"])["key"]
        )
        cases = {
            "A new conversation, 1.0": (relay_target, *build_request("1.0")),
            "A new task in an existing context, 1.0": (relay_target, *build_request("1.0", contextId="c-1")),
            "A new conversation, 0.3 translated to 1.0": (relay_target, *build_request("0.3")),
            BASELINE_LABEL: (start_litellm_proxy(harness, upstream_port), *build_request("1.0")),
        }
        memory_megabytes = []
        for target, body, script in cases.values():
            run_wrk(harness, target, body, CONNECTION_COUNT, 2, script)  # warm-up
            memory_megabytes.append(relay.read_total_rss_megabytes())
        rates: dict[str, list[float]] = {label: [] for label in cases}
        for _ in range(options.rounds):
            for label, (target, body, script) in cases.items():
                initial_count, seconds = (
                    count_task_affinities(harness, options.stores),
                    options.seconds * (1 if target is relay_target else 2),
                )
                rates[label].append(rate := run_wrk(harness, target, body, CONNECTION_COUNT, seconds, script).rate)
                if (
                    target is relay_target
                    and count_task_affinities(harness, options.stores) - initial_count < rate * seconds
                ):
                    sys.exit("No result: fewer task affinities were stored than calls succeeded.")

    print("| | Calls/s | Lowest to highest | Times LiteLLM's |\n|---|--:|--:|--:|")
    for label, case_rates in rates.items():
        rate = median(case_rates)
        rate_range = f"{min(case_rates):,.0f} to {max(case_rates):,.0f}"
        print(f"| {label} | {rate:,.0f} | {rate_range} | {rate / median(rates[BASELINE_LABEL]):.1f} |")
    print(
        f"\nMemory, Celery included: {memory_megabytes[1]:.0f} MB, "
        f"and {memory_megabytes[2]:.0f} MB after translating from 0.3"
    )


if __name__ == "__main__":
    main()
