"""Measures messaging: throughput against Redis Streams, latency, large backlogs, and the effect on calls."""

import argparse
import asyncio
import json
import os
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from statistics import median, quantiles
from typing import Any

import aiohttp
import uvloop
from redis.asyncio import Redis

from agent_reach import Client
from benchmarks.support.harness import (
    LOAD_CORE,
    PROXY_CORE,
    BenchmarkHarness,
    BenchmarkRelay,
    add_stores_option,
    build_store_environment,
    wait_for_url,
)
from benchmarks.support.payloads import build_payload
from tests.support.ports import reserve_port

PAYLOAD = json.dumps(build_payload(1000))
BATCH_SIZE = 100
STEADY_CALLS_SCRIPT = """
import asyncio, sys, time, agent_reach
async def time_call(delay_seconds):
    await asyncio.sleep(delay_seconds)
    started_at = time.monotonic()
    await agent_reach.areach("benchmark", "a" * 1000)
    return 1000 * (time.monotonic() - started_at)
async def main():
    print(await asyncio.gather(*(time_call(index / 100) for index in range(int(100 * float(sys.argv[1]))))))
asyncio.run(main())
"""

BatchOperation = Callable[[], Awaitable[int]]  # returns the number of messages processed

_message_counter = count()


class MessagingClient:
    def __init__(self, relay: BenchmarkRelay, session: aiohttp.ClientSession) -> None:
        self.relay, self._session = relay, session

    async def post_json(self, path: str, body: str) -> Any:
        headers = {"Authorization": f"Bearer {self.relay.api_key}"}
        async with self._session.post(self.relay.url + path, data=body, headers=headers) as response:
            response.raise_for_status()
            return json.loads(await response.read() or "null")

    def create_subscription(self) -> str:
        """Create a subscription to a new topic of the same name, and return that name."""
        self.relay.send_json("PUT", f"/api/subscriptions/{(name := secrets.token_hex(4))}", {"topics": [name]})
        return name

    async def publish_batch(
        self, topic: str, batch_size: int, ordering_key_count: int = 0, payload: str = PAYLOAD
    ) -> int:
        def encode_message(index: int) -> str:
            key_field = f'"key":"{index % ordering_key_count}",' if ordering_key_count else ""
            return f'{{"id":"{secrets.token_hex(16)}","topic":"{topic}",{key_field}"payload":{payload}}}'

        messages = [encode_message(next(_message_counter)) for _ in range(batch_size)]
        await self.post_json("/api/messages", messages[0] if batch_size == 1 else f"[{','.join(messages)}]")
        return batch_size

    async def consume_batch(self, subscription: str, max_messages: int = BATCH_SIZE) -> int:
        response = await self.post_json(
            f"/api/subscriptions/{subscription}/pull", json.dumps({"max": max_messages, "wait_ms": 200})
        )
        if receipts := [message["receipt"] for message in response["messages"]]:
            await self.post_json(f"/api/subscriptions/{subscription}/ack", json.dumps({"receipts": receipts}))
        return len(receipts)


async def measure_message_rate(
    publish: BatchOperation, publisher_count: int, consume: BatchOperation, seconds: float
) -> float:
    """Return messages per second, from the first publish to the last acknowledgement."""
    started_at, published_counts, consumed_counts = time.monotonic(), [0], [0]

    async def run_publisher() -> None:
        while time.monotonic() - started_at < seconds:
            published_counts.append(await publish())

    async def run_consumer() -> float:
        last_ack_at = started_at
        while not all_published.done() or sum(consumed_counts) < sum(published_counts):
            if message_count := await consume():
                consumed_counts.append(message_count)
                last_ack_at = time.monotonic()
        return last_ack_at

    all_published = asyncio.gather(*(run_publisher() for _ in range(publisher_count)))
    ended_at = max(await asyncio.gather(*(run_consumer() for _ in range(4))))
    await all_published
    return sum(consumed_counts) / (ended_at - started_at)


async def measure_redis_rate(port: int, batch_size: int, publisher_count: int, seconds: float) -> float:
    async with Redis(port=port, protocol=2) as redis:
        await redis.xgroup_create(stream := secrets.token_hex(4), "group", mkstream=True)

        async def publish_batch() -> int:
            pipeline = redis.pipeline(transaction=False)
            for _ in range(batch_size):
                pipeline.xadd(stream, {"payload": PAYLOAD})
            return len(await pipeline.execute())

        async def consume_batch() -> int:
            streams: Any = await redis.xreadgroup("group", "consumer", {stream: ">"}, BATCH_SIZE, 200)
            return (
                int(await redis.xack(stream, "group", *(entry_id for entry_id, _ in streams[0][1]))) if streams else 0
            )

        return await measure_message_rate(publish_batch, publisher_count, consume_batch, seconds)


async def compare_throughput(api: MessagingClient, redis_port: int, seconds: float) -> None:
    print("| Published, delivered and acknowledged | Messages/s | Redis Streams | Ratio |\n|---|--:|--:|--:|")
    for label, batch_size, publisher_count, ordering_key_count in (
        (f"In batches of {BATCH_SIZE}", BATCH_SIZE, 4, 0),
        ("The same, over 1,000 ordering keys", BATCH_SIZE, 4, 1000),
        ("Singly, from 32 connections", 1, 32, 0),
    ):
        name = api.create_subscription()
        relay_rate = await measure_message_rate(
            partial(api.publish_batch, name, batch_size, ordering_key_count),
            publisher_count,
            partial(api.consume_batch, name),
            seconds,
        )
        redis_rate = await measure_redis_rate(redis_port, batch_size, publisher_count, seconds / 2)
        print(f"| {label} | {relay_rate:,.0f} | {redis_rate:,.0f} | {relay_rate / redis_rate:.2f} |", flush=True)


async def time_calls_under_message_load(api: MessagingClient, upstream_port: int, seconds: float) -> None:
    target, name, latencies_ms = api.relay.create_pool("benchmark", [upstream_port]), api.create_subscription(), []

    def send_steady_calls() -> None:
        command = [sys.executable, "-c", STEADY_CALLS_SCRIPT, str(seconds)]
        environment = {"AGENT_REACH_URL": api.relay.url, "AGENT_REACH_KEY": target.api_key}
        latencies_ms.extend(json.loads(subprocess.check_output(command, env=environment)))

    message_load = measure_message_rate(
        partial(api.publish_batch, name, BATCH_SIZE), 4, partial(api.consume_batch, name), seconds + 1
    )
    message_rate, _ = await asyncio.gather(message_load, asyncio.to_thread(send_steady_calls))
    percentiles = quantiles(latencies_ms, n=100)
    print(
        f"At {message_rate:,.0f} messages/s, calls at 100/s "
        f"take {percentiles[49]:.1f} ms at p50 and {percentiles[98]:.1f} ms at p99."
    )


async def time_backlog_pulls(api: MessagingClient, max_backlog: int) -> None:
    """Print the time to pull and acknowledge 10 messages, from backlogs of 1,000 and of `max_backlog`."""

    async def measure_pull_ms(name: str) -> float:
        latencies_ms = []
        for _ in range(40):
            started_at = time.monotonic()
            assert await api.consume_batch(name, 10)
            latencies_ms.append(1000 * (time.monotonic() - started_at))
        return median(latencies_ms)

    for label, ordering_key_count in (("deliverable", 0), ("blocked by one ordering key", 1)):
        results = []
        for backlog in (1000, max_backlog):
            name = api.create_subscription()
            for _ in range(backlog // 1000 - 1):
                await api.publish_batch(name, 1000, ordering_key_count, "1")
            await api.publish_batch(name, 1000, 0, "1")
            results.append(f"{await measure_pull_ms(name):.1f} ms from {backlog:,}")
        print(f"A pull and its acknowledgement, with most messages {label}: {', '.join(results)}.", flush=True)


def measure_delivery_latency(relay: BenchmarkRelay) -> None:
    client, delivery_semaphore, latencies_ms = Client(relay.url, relay.api_key), threading.Semaphore(0), []
    with client.subscribe("latency", name="latency")(lambda _: delivery_semaphore.release()).wait_ready():
        for _ in range(300):
            time.sleep(0.01)
            started_at = time.monotonic()
            client.publish("latency", build_payload(1000))
            delivery_semaphore.acquire()
            latencies_ms.append(1000 * (time.monotonic() - started_at))
    percentiles = quantiles(latencies_ms, n=100)
    print(
        f"\nFrom `publish` to a waiting handler: {percentiles[49]:.1f} ms at p50, and {percentiles[98]:.1f} ms at p99."
    )


async def run_measurements(
    relay: BenchmarkRelay, redis_port: int, upstream_port: int, options: argparse.Namespace
) -> None:
    async with aiohttp.ClientSession() as session:
        api = MessagingClient(relay, session)
        await compare_throughput(api, redis_port, options.seconds)
        await asyncio.to_thread(measure_delivery_latency, relay)
        await time_calls_under_message_load(api, upstream_port, 2 * options.seconds)
        await time_backlog_pulls(api, options.backlog)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--backlog", type=int, default=1_000_000)
    add_stores_option(parser)
    options = parser.parse_args()
    with BenchmarkHarness() as harness:
        relay, upstream_port, redis_port = (
            harness.start_relay(build_store_environment(options.stores)),
            reserve_port(),
            reserve_port(),
        )
        harness.start_process(LOAD_CORE, sys.executable, "-m", "benchmarks.stubs.http_agent", upstream_port)
        durability_options = "--appendonly", "yes", "--appendfsync", "always", "--save", "", "--dir", harness.directory
        harness.start_process(
            PROXY_CORE, "redis-server", "--bind", "127.0.0.1", "--port", redis_port, *durability_options
        )
        wait_for_url(f"http://127.0.0.1:{upstream_port}/")
        time.sleep(2)  # for Celery to start
        os.sched_setaffinity(0, [LOAD_CORE])
        uvloop.run(run_measurements(relay, redis_port, upstream_port, options))


if __name__ == "__main__":
    main()
