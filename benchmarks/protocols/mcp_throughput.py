"""Measures calls per second through `/mcp` to an MCP server, in both protocol versions, against LiteLLM."""

import argparse
import json
from statistics import median
from time import sleep
from typing import Any

from benchmarks.support.harness import LOAD_CORE, PROXY_CORE, BenchmarkHarness, Target
from benchmarks.support.payloads import build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk

VERSIONS = ("2026-07-28", "2025-11-25")
BASELINE_LABEL = f"LiteLLM, {VERSIONS[1]}"
# A JSON-RPC error and a tool error also have status 200, so the script checks for the tool's result.
REQUIRE_SUCCESS_SCRIPT = """
response = function(status, headers, body)
  if not body:find("answer answer", 1, true) or body:find('"isError": ?true') then
    io.stderr:write("Not a success: ", body, "\\n")
    os.exit(1)
  end
end
"""


def build_request(version: str, tool: str, arguments: dict[str, Any]) -> tuple[bytes, str]:
    """Return the request body, and the wrk script that sets the headers and checks each response."""
    params: dict[str, Any] = {"name": tool, "arguments": arguments}
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": version}
    if version == VERSIONS[0]:
        metadata = {"protocolVersion": version, "clientCapabilities": {}}
        params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in metadata.items()}
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": tool}
    script = "".join(f'wrk.headers["{name}"] = "{value}"\n' for name, value in headers.items()) + REQUIRE_SUCCESS_SCRIPT
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode(), script


def start_mcp_server(harness: BenchmarkHarness, core: int, *options: str) -> str:
    return f"http://127.0.0.1:{harness.start_stub('mcp_server', *options, core=core)}/mcp"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of each of LiteLLM's runs; the others take a third")
    parser.add_argument("--bytes", type=int, default=1000, help="of the arguments")
    options = parser.parse_args()
    arguments, short_run_seconds = build_payload(options.bytes), max(1, options.seconds // 3)

    with BenchmarkHarness() as harness:
        upstream_url, relay = start_mcp_server(harness, LOAD_CORE), harness.start_relay()
        relay.post_json("/api/register", agent_id="instant", protocol="mcp", url=upstream_url)
        relay_target = Target(f"{relay.url}/mcp", relay.post_json("/api/keys", name="user", tools=["*"])["key"])
        sdk_target = Target(start_mcp_server(harness, PROXY_CORE, "sdk"))
        litellm_target = harness.start_litellm(
            "/mcp/", mcp_servers={"instant": {"url": upstream_url, "transport": "http"}}
        )
        cases = {
            **{
                f"`/mcp`, {version}": (relay_target, *build_request(version, "search", arguments), short_run_seconds)
                for version in VERSIONS
            },
            **{
                f"The SDK's server alone, {version}": (
                    sdk_target,
                    *build_request(version, "search", arguments),
                    short_run_seconds,
                )
                for version in VERSIONS
            },
            # LiteLLM rejects 2026-07-28. It runs last, before the pause, because it keeps processing calls that wrk
            # drops.
            BASELINE_LABEL: (litellm_target, *build_request(VERSIONS[1], "instant-search", arguments), options.seconds),
        }
        rates: dict[str, list[float]] = {label: [] for label in cases}
        for is_warm in (False, *[True] * options.rounds):
            for label, (target, body, script, seconds) in cases.items():
                result = run_wrk(harness, target, body, CONNECTION_COUNT, seconds if is_warm else 2, script)
                rates[label] += [result.rate] if is_warm else []
            sleep(1)
        megabytes = relay.read_total_rss_megabytes()

    print("| | Calls/s | Lowest to highest | Times LiteLLM's |\n|---|--:|--:|--:|")
    for label, case_rates in rates.items():
        rate_range, speedup = (
            f"{min(case_rates):,.0f} to {max(case_rates):,.0f}",
            median(case_rates) / median(rates[BASELINE_LABEL]),
        )
        print(f"| {label} | {median(case_rates):,.0f} | {rate_range} | {speedup:.1f} |")
    print(f"\nMemory after the load, Celery included: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
