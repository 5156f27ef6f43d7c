"""Measures a relay's memory per call while 5,000 slow calls or streams are in flight."""

import asyncio
import sys
import time

import aiohttp
import uvloop

from benchmarks.support.harness import BenchmarkHarness, BenchmarkRelay, Target, wait_for_url
from reach_project.server.process import raise_file_limit

CALL_COUNT = 5000
CALL_DURATION_SECONDS = 15
OPTIONS_BY_CALL_KIND = {"slow calls": {}, "slow idempotent calls": {"idempotent": True}, "streams": {"stream": True}}


async def measure_memory_per_call(
    relay: BenchmarkRelay, target: Target, agent_port: int, options: dict[str, bool]
) -> str:
    body = target.encode_body({"id": "", "seconds": CALL_DURATION_SECONDS, "text": "x" * 1000}, **options)

    async def send_call() -> bool:
        async with session.post(
            target.url, data=body, headers={"Authorization": f"Bearer {target.api_key}"}
        ) as response:
            return response.status == 200 and b"reach.error" not in await response.read()

    async def count_received_calls() -> int:
        async with session.get(f"http://127.0.0.1:{agent_port}/runs") as response:
            return len(await response.json())

    initial_megabytes, started_at = relay.read_total_rss_megabytes(), time.monotonic()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        tasks = []
        for index in range(CALL_COUNT):
            tasks.append(asyncio.create_task(send_call()))
            await asyncio.sleep(0.05 * (index % 100 == 0))
        while await count_received_calls() < CALL_COUNT:
            if time.monotonic() - started_at > CALL_DURATION_SECONDS - 2:
                sys.exit("No result: the calls were never all in flight at the same time.")
            await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        kilobytes = (relay.read_total_rss_megabytes() - initial_megabytes) * 1000 / CALL_COUNT
        return f"{sum(await asyncio.gather(*tasks)):,} of {CALL_COUNT:,} succeeded, at {kilobytes:.0f} KB each"


def main() -> None:
    raise_file_limit()
    for kind, options in OPTIONS_BY_CALL_KIND.items():
        with BenchmarkHarness() as harness:
            agent_port, relay = harness.start_stub("scripted_agents"), harness.start_relay()
            wait_for_url(f"http://127.0.0.1:{agent_port}/healthz")
            target = relay.create_pool("benchmark", [agent_port])
            time.sleep(3)  # excludes Celery's start-up from the measurement
            print(f"{kind}: {uvloop.run(measure_memory_per_call(relay, target, agent_port, options))}", flush=True)


if __name__ == "__main__":
    main()
