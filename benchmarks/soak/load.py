"""A seeded, open-loop mix of requests: each is sent on schedule, whether or not earlier ones have completed."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

import aiohttp

from agent_reach.concurrency.background_tasks import BackgroundTasks
from benchmarks.soak.callers import CLIENT_TIMEOUT_SECONDS, RequestSender, RequestSpec
from benchmarks.soak.event_log import EventLog
from benchmarks.soak.fixtures import DEADLINE_SECONDS

REQUESTS_PER_SECOND = {
    "plain": 4,
    "idempotent": 2,
    "once": 1,
    "limited": 2,
    "stream": 1,
    "tool": 1,
    "mcp": 1,
    "a2a": 1,
    "message": 2,
    "append": 1,
}
WRITE_KINDS = "once", "message", "append"
MEAN_LATENCY_SECONDS = {"limited": 0.5, "stream": 0.2}
FAILURE_PROBABILITY = HANG_PROBABILITY = 0.02
DRAIN_TIMEOUT_SECONDS = 60


class LoadGenerator:
    def __init__(self, urls: Mapping[str, str], api_key: str, event_log: EventLog, seed: int) -> None:
        self.injects_call_failures = False
        self._urls, self._api_key, self._event_log, self._seed = urls, api_key, event_log, seed
        self._is_stopped = False

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(asyncio.run, self._send_requests())
            try:
                yield
            finally:
                self._is_stopped = True
            future.result()

    async def _send_requests(self) -> None:
        headers = {"Authorization": f"Bearer {self._api_key}"}
        timeout = aiohttp.ClientTimeout(CLIENT_TIMEOUT_SECONDS, ceil_threshold=60)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            sender, due_at = RequestSender(self._urls, self._api_key, self._event_log, session), time.monotonic()
            pending_tasks = BackgroundTasks()
            for delay_seconds, spec in self._generate_requests():
                await asyncio.sleep((due_at := due_at + delay_seconds) - time.monotonic())
                pending_tasks.start(sender.send_request(spec))
                if self._is_stopped:
                    break
            with suppress(TimeoutError):
                await asyncio.wait_for(pending_tasks.wait_all(), DRAIN_TIMEOUT_SECONDS)

    def _generate_requests(self) -> Iterator[tuple[float, RequestSpec]]:
        """Yield (delay in seconds, request).

        Each kind cycles through each single relay, then a client with all relays.
        """
        random = Random(self._seed)
        routes = [*((relay,) for relay in self._urls), tuple(reversed(list(self._urls)))]
        route_cycles = {kind: itertools.cycle(routes) for kind in REQUESTS_PER_SECOND}
        for index in itertools.count():
            [kind] = random.choices(list(REQUESTS_PER_SECOND), list(REQUESTS_PER_SECOND.values()))
            seconds, failure_draw = MEAN_LATENCY_SECONDS.get(kind, 0.1) * random.uniform(0.2, 1.8), random.random()
            may_fail = self.injects_call_failures and kind not in ("message", "append")
            if may_fail and failure_draw > 1 - HANG_PROBABILITY:
                seconds = 3.0 * DEADLINE_SECONDS
            spec = RequestSpec(
                kind, index, next(route_cycles[kind]), seconds, may_fail and failure_draw < FAILURE_PROBABILITY
            )
            yield random.expovariate(sum(REQUESTS_PER_SECOND.values())), spec
