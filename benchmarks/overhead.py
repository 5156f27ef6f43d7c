"""Measures the relay's calls per second, added latency, start-up time and memory, against Envoy and LiteLLM."""

import argparse
import time
from statistics import median

from benchmarks.support.harness import BenchmarkHarness, Target
from benchmarks.support.payloads import build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, WrkResult, run_wrk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of each run at 32 connections")
    parser.add_argument("--bytes", type=int, default=1000, help="of the payload")
    options = parser.parse_args()
    payload = build_payload(options.bytes)

    with BenchmarkHarness() as harness:
        upstream_port = harness.start_stub("http_agent")
        setup_relay = harness.start_relay()
        api_key = setup_relay.create_pool("benchmark", [upstream_port]).api_key
        setup_relay.stop()
        started_at = time.monotonic()
        relay = harness.start_relay()
        startup_seconds = time.monotonic() - started_at

        route = {"path": "/reach", "target": f"http://127.0.0.1:{upstream_port}/reach"}
        targets = {
            "direct": Target(f"http://127.0.0.1:{upstream_port}/reach"),
            "relay": Target(f"{relay.url}/api/reach", api_key, "benchmark"),
            "Envoy": harness.start_envoy([upstream_port]),
            "LiteLLM": harness.start_litellm("/reach", {"pass_through_endpoints": [route]}),
        }
        concurrent_results: dict[str, list[WrkResult]] = {name: [] for name in targets}
        sequential_results: dict[str, list[WrkResult]] = {name: [] for name in targets}
        for target in targets.values():
            run_wrk(harness, target, target.encode_body(payload), CONNECTION_COUNT, 2)  # warm-up
        for _ in range(options.rounds):
            for name, target in targets.items():
                concurrent_results[name].append(
                    run_wrk(harness, target, target.encode_body(payload), CONNECTION_COUNT, options.seconds)
                )
                sequential_results[name].append(run_wrk(harness, target, target.encode_body(payload), 1, 3))
        megabytes = relay.read_total_rss_megabytes()

    median_rates = {name: median(result.rate for result in results) for name, results in concurrent_results.items()}
    p50_ms = {name: median(result.p50_ms for result in results) for name, results in sequential_results.items()}
    added_ms = {name: p50_ms[name] - p50_ms["direct"] for name in targets}
    print("| | Calls/s | Lowest to highest | p50, one connection | Added |\n|---|--:|--:|--:|--:|")
    for name, results in concurrent_results.items():
        rate_range = f"{min(results).rate:,.0f} to {max(results).rate:,.0f}"
        print(
            f"| {name} | {median_rates[name]:,.0f} | {rate_range} | {p50_ms[name]:.3f} ms | {added_ms[name]:.3f} ms |"
        )
    print(
        "\nCalls/s:",
        ", ".join(f"{median_rates['relay'] / median_rates[peer]:.2f} times {peer}'s" for peer in ("Envoy", "LiteLLM")),
    )
    print(f"Added latency: {added_ms['relay'] / added_ms['Envoy']:.1f} times Envoy's")
    print(f"Start-up: {startup_seconds:.1f} s. Memory after the load, Celery included: {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
