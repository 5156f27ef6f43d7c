"""Measures calls, registrations, heartbeats, console pages and periodic tasks with 10 to 10,000 endpoints."""

import argparse
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

from benchmarks import interfaces
from benchmarks.support.console_session import ADMIN_PASSWORD, ConsoleSession
from benchmarks.support.harness import (
    LOAD_CORE,
    BenchmarkHarness,
    BenchmarkRelay,
    RequestError,
    Target,
    add_stores_option,
    build_store_environment,
    measure_ms,
)
from benchmarks.support.payloads import build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk

PAGES = ("/", "/capabilities/benchmark/", "/endpoints/agent-0/", "/map/")
HEALTH_CHECK_INTERVAL_SECONDS = 10
ROLLUP_WAIT_SECONDS = 35  # until the last batch of statistics has been written and rolled up


def register_endpoint(relay: BenchmarkRelay, upstream_port: int, index: int, **fields: Any) -> None:
    tags = ["benchmark", "few"] if index < 5 else ["benchmark"]
    url = f"http://127.0.0.1:{upstream_port}/reach"
    relay.post_json("/api/register", agent_id=f"agent-{index}", capabilities=tags, url=url, **fields)


def measure_pool_sizes(harness: BenchmarkHarness, relay: BenchmarkRelay, upstream_port: int, sizes: list[int]) -> None:
    """Grow the pool to each of `sizes`, and measure it.

    The endpoints have no health check, because probes would compete with calls for the relay's core.
    """
    session, endpoint_count, columns = ConsoleSession(relay), 0, {}
    interfaces.add_tool(relay, upstream_url := f"http://127.0.0.1:{upstream_port}")
    small_pool, full_pool = (Target(f"{relay.url}/api/reach", relay.api_key, name) for name in ("few", "benchmark"))
    runs = (small_pool, 10), (full_pool, 40)  # long enough to include the cost of statistics and roll-ups
    print("| Endpoints | Calls/s, to 5 of them | To all of them | A registration | Slowest page | Memory |")
    print("|--:|--:|--:|--:|--:|--:|")
    for size in sizes:
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(partial(register_endpoint, relay, upstream_port), range(endpoint_count, size - 9)))
        registration_ms = median(
            measure_ms(partial(register_endpoint, relay, upstream_port, index)) for index in range(size - 9, size)
        )
        rates = [
            run_wrk(harness, target, target.encode_body(build_payload(1000)), CONNECTION_COUNT, seconds).rate
            for target, seconds in runs
        ]
        time.sleep(ROLLUP_WAIT_SECONDS)
        slowest_page_ms = max(median(measure_ms(partial(session.fetch_page, path)) for _ in range(3)) for path in PAGES)
        rate_cells, endpoint_count = " | ".join(f"{rate:,.0f}" for rate in rates), size
        print(
            f"| {size:,} | {rate_cells} | {registration_ms:.0f} ms "
            f"| {slowest_page_ms:.0f} ms | {relay.read_total_rss_megabytes():.0f} MB |",
            flush=True,
        )
        columns[f"{size:,}"] = interfaces.time_interfaces(
            harness, relay, upstream_url, interfaces.build_records(1000, size)
        )
    print("\nOne call at a time, to all of them:\n")
    interfaces.print_latency_table(columns)


def measure_heartbeat_rate(harness: BenchmarkHarness, relay: BenchmarkRelay, endpoint_count: int) -> None:
    """Send heartbeats round-robin over many connections, because the relay commits concurrent ones in one batch."""
    path = f'"/api/endpoints/agent-" .. (index % {endpoint_count}) .. "/heartbeat"'
    lua_script = f"index = 0\nrequest = function() index = index + 1; return wrk.format(nil, {path}) end\n"
    send_heartbeats = partial(run_wrk, harness, Target(relay.url, relay.api_key), b"{}", 300, 10, lua_script)
    send_heartbeats()  # warm-up: an endpoint's first heartbeat marks it healthy
    print(f"\nThe relay accepts {send_heartbeats().rate:,.0f} heartbeats a second, from {endpoint_count:,} endpoints.")


def time_health_checks(
    harness: BenchmarkHarness,
    relay: BenchmarkRelay,
    environment: dict[str, str],
    upstream_port: int,
    endpoint_count: int,
) -> None:
    """Time the periodic tasks after the relay has been stopped for one interval, so that every health check is due."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as unresponsive_server, ThreadPoolExecutor(8) as executor:

        def register_with_retries(index: int) -> int:
            """Register an endpoint, retrying on 503 as the client library does, and return the number of retries."""
            port = upstream_port if index % 10 else unresponsive_server.getsockname()[1]
            for retry_count in range(5):
                try:
                    register_endpoint(relay, upstream_port, index, health_check_url=f"http://127.0.0.1:{port}/healthz")
                    return retry_count
                except RequestError as error:
                    if error.response.status != 503:
                        raise
            sys.exit("A registration got status 503 five times.")

        started_at, total_retry_count = (
            time.monotonic(),
            sum(executor.map(register_with_retries, range(endpoint_count))),
        )
        print(
            f"Registering {endpoint_count:,} endpoints with health checks took {time.monotonic() - started_at:.0f} s, "
            f"with {total_retry_count} retries after status 503."
        )
        relay.stop()
        time.sleep(HEALTH_CHECK_INTERVAL_SECONDS)
        print(f"\nWith {endpoint_count:,} health checks, a tenth of which hang:\n", flush=True)
        harness.run_module("benchmarks.support.time_periodic_tasks", environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 1000, 10_000])
    add_stores_option(parser)
    options = parser.parse_args()
    with BenchmarkHarness() as harness:
        environment = {"REACH_ADMIN_PASSWORD": ADMIN_PASSWORD, "REACH_DATA_DIR": str(harness.directory / "data")}
        environment |= build_store_environment(options.stores)
        upstream_port, relay = harness.start_stub("http_agent"), harness.start_relay(environment)
        os.sched_setaffinity(0, {LOAD_CORE})
        for name in ("few", "benchmark"):
            relay.post_json("/api/capabilities", name=name)
        measure_pool_sizes(harness, relay, upstream_port, options.sizes)
        measure_heartbeat_rate(harness, relay, min(200, options.sizes[-1] // 2))
        time_health_checks(harness, relay, environment, upstream_port, options.sizes[-1] // 2)


if __name__ == "__main__":
    main()
