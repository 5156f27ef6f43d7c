"""Measures the console with many endpoints and a month of history: page loads, live update delay, and CPU cost."""

import argparse
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median, quantiles

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from benchmarks.support.console_session import ADMIN_PASSWORD, ConsoleSession
from benchmarks.support.harness import (
    LOAD_CORE,
    BenchmarkHarness,
    BenchmarkRelay,
    add_stores_option,
    build_store_environment,
    measure_ms,
)
from benchmarks.support.payloads import TOOL_SCHEMAS, build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk
from tests.support.ports import reserve_port

CONSOLE_COUNT, BREAKER_TRIP_COUNT, PAGE_LOAD_COUNT = 20, 7, 7
CPU_SAMPLE_SECONDS = 60


def time_pages(session: ConsoleSession) -> None:
    trace_path = re.findall(r"/traces/\w+/", session.fetch_page("/calls/"))[0]
    pages = ["/", "/?page=7", "/?q=pool_1", "/findings/", "/incidents/", "/capabilities/"]
    pages += [
        f"/{page}/?span={span}" for page in ("endpoints/large-0", "capabilities/large") for span in ("1h", "24h", "30d")
    ]
    pages += ["/endpoints/large-0/drain/", "/capabilities/large/1/retire/", "/calls/", "/calls/?outcome=failed"]
    pages += ["/calls/?caller=planner&outcome=timeout", trace_path, "/map/", "/try/", "/keys/"]
    pages += ["/tools/", "/tools/tool_0/", "/tools/tool_0/?span=30d", "/tools/tool_0/try/"]
    pages += ["/messages/", "/messages/dead-letters/", "/messages/dead-letters/1/", "/messages/timeouts/"]
    pages += ["/contexts/", "/contexts/talk-0/", "/tool-requests/"]
    print(f"| Page | Median of {PAGE_LOAD_COUNT} | Slowest |\n|---|--:|--:|")
    for page in pages:
        latencies_ms = [measure_ms(partial(session.fetch_page, page)) for _ in range(PAGE_LOAD_COUNT)]
        print(f"| `{page}` | {median(latencies_ms):.0f} ms | {max(latencies_ms):.0f} ms |", flush=True)


def time_breaker_updates(relay: BenchmarkRelay, session: ConsoleSession) -> None:
    """Print the delay between the response to the call that opens a breaker and the incident on an open console."""
    delays_ms, unreachable_url = [], f"http://127.0.0.1:{reserve_port()}/"
    with session.connect_overview(1) as socket:
        for index in range(BREAKER_TRIP_COUNT):
            name = relay.post_json("/api/capabilities", name=f"unreachable_{index}")["name"]
            relay.post_json("/api/register", agent_id=name, capabilities=[name], url=unreachable_url)
            time.sleep(5)
            for _ in range(5):
                relay.reach(name)
            started_at = time.monotonic()
            while f'data-incident="{name}"' not in str(socket.recv(30)):
                pass
            delays_ms.append(1000 * (time.monotonic() - started_at))
    print(
        f"\nAn open breaker is shown after {median(delays_ms):.0f} ms (median of {BREAKER_TRIP_COUNT}), "
        f"and at most {max(delays_ms):.0f} ms."
    )


def _drain_socket(socket: ClientConnection) -> None:
    with suppress(ConnectionClosed):
        for _ in socket:
            pass


@contextmanager
def open_consoles(session: ConsoleSession, console_count: int) -> Iterator[None]:
    os.sched_setaffinity(0, {LOAD_CORE})  # this process reads the sockets
    with ExitStack() as stack:
        for index in range(console_count):
            threading.Thread(
                target=_drain_socket, args=[stack.enter_context(session.connect_overview(1 + index))]
            ).start()
        yield


def measure_console_cpu(relay: BenchmarkRelay, session: ConsoleSession) -> None:
    """Print an idle relay's CPU use with and without open consoles.

    The difference is the capacity that a saturated relay loses, and is much less noisy than calls/s.
    """
    cpu_fractions = []
    for console_count in (0, CONSOLE_COUNT):
        with open_consoles(session, console_count):
            initial_cpu_seconds = relay.read_cpu_seconds()
            time.sleep(CPU_SAMPLE_SECONDS)
            cpu_fractions.append((relay.read_cpu_seconds() - initial_cpu_seconds) / CPU_SAMPLE_SECONDS)
    print(
        f"An idle relay uses {cpu_fractions[0]:.1%} of its core, "
        f"and {cpu_fractions[1]:.1%} with {CONSOLE_COUNT} consoles.",
        flush=True,
    )


def measure_throughput_loss(
    harness: BenchmarkHarness, relay: BenchmarkRelay, session: ConsoleSession, upstream_port: int, rounds: int
) -> None:
    target = relay.create_pool("benchmark", [upstream_port])
    ratios = []

    def measure_rate(console_count: int) -> float:
        with open_consoles(session, console_count):
            return run_wrk(harness, target, target.encode_body(build_payload(1000)), CONNECTION_COUNT, 10).rate

    for index in range(rounds):
        rates = {
            console_count: measure_rate(console_count)
            for console_count in ((0, CONSOLE_COUNT) if index % 2 else (CONSOLE_COUNT, 0))
        }
        ratios.append(rates[CONSOLE_COUNT] / rates[0])
        print(
            f"{rates[0]:,.0f} calls/s with no console, and {rates[CONSOLE_COUNT]:,.0f} with {CONSOLE_COUNT}", flush=True
        )
    lower_quartile, median_loss, upper_quartile = quantiles((1 - ratio for ratio in ratios), method="inclusive")
    print(
        f"{CONSOLE_COUNT} consoles cost {median_loss:.1%} of the throughput "
        f"(median of {rounds} rounds; interquartile range {lower_quartile:.1%} to {upper_quartile:.1%})."
    )


def seed_database(
    harness: BenchmarkHarness, environment: dict[str, str], upstream_port: int, endpoint_count: int
) -> None:
    """Register `endpoint_count` endpoints.

    Per ten, add a tool, a context, a subscription with 1,000 messages, and 100 dead letters.
    """
    relay = harness.start_relay(environment)
    relay.create_pool("large", [upstream_port] * (endpoint_count // 5))
    for index in range(endpoint_count * 4 // 25):
        relay.create_pool(f"pool_{index}", [upstream_port] * 5)
    for index in range(endpoint_count // 10):
        relay.post_json(
            "/api/tools", name=f"tool_{index}", endpoint=f"http://127.0.0.1:{upstream_port}/", **TOOL_SCHEMAS
        )
        relay.send_json("PUT", f"/api/subscriptions/inbox_{index}", {"topics": [f"subscribed.{index}"]})
        for topic, message_count in ((f"subscribed.{index}", 1000), (f"unrouted.{index}", 100)):
            relay.send_json(
                "POST",
                "/api/messages",
                [{"id": str(index), "topic": topic, "payload": index} for index in range(message_count)],
            )
        messages = [{"role": role, "content": "a turn of a talk " * 20} for role in ("user", "assistant") * 500]
        relay.post_json(f"/api/contexts/talk-{index}/messages", messages=messages)
        relay.post("/api/requests", id="request", topic=f"subscribed.{index}", payload=None, timeout_ms=50)  # times out
    relay.stop()
    harness.run_module("benchmarks.support.seed_history", environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoints", type=int, default=1000, help="a fifth in one pool, and the rest in pools of 5")
    parser.add_argument("--rounds", type=int, default=9)
    add_stores_option(parser)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, since the report has quartiles")
    with BenchmarkHarness() as harness:
        environment = {"REACH_ADMIN_PASSWORD": ADMIN_PASSWORD, "REACH_DATA_DIR": str(harness.directory / "data")}
        environment |= build_store_environment(options.stores)
        upstream_port = harness.start_stub("http_agent")
        seed_database(harness, environment, upstream_port, options.endpoints)
        relay = harness.start_relay(environment)
        time.sleep(20)  # for Celery to check every endpoint
        session = ConsoleSession(relay)
        time_pages(session)
        time_breaker_updates(relay, session)
        measure_console_cpu(relay, session)
        measure_throughput_loss(harness, relay, session, upstream_port, options.rounds)
        relay.stop()
        harness.run_module("benchmarks.support.time_periodic_tasks", environment)


if __name__ == "__main__":
    main()
