"""Starts and stops a relay's background loops: journal polling, statistics flushes, heartbeats and initial probes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from django.conf import settings

from agent_reach.concurrency.background_tasks import BackgroundTasks
from reach_common.db.executor import DatabaseUnavailable
from registry.models import Endpoint
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing import health_checks
from routing.idempotency.service import IdempotencyService
from routing.limits.registry import LimiterRegistry
from routing.observability.recorder import Recorder
from routing.table import RoutingTable

FLUSH_INTERVAL_SECONDS = 1.0
SHUTDOWN_TIMEOUT_SECONDS = 10
HEARTBEAT_INTERVAL_SECONDS = 0.5
INITIAL_PROBE_INTERVAL_SECONDS = 0.1  # endpoints that register within it are probed as one batch

logger = logging.getLogger(__name__)


class RelayLifecycle:
    def __init__(
        self,
        *,
        follower: JournalFollower,
        heartbeat: RelayHeartbeat,
        table: RoutingTable,
        recorder: Recorder,
        limiters: LimiterRegistry,
        idempotency_service: IdempotencyService,
    ) -> None:
        self._follower = follower
        self._heartbeat = heartbeat
        self._table = table
        self._recorder = recorder
        self._limiters = limiters
        self._idempotency_service = idempotency_service
        self.is_ready = False
        self.background_steps: list[Callable[[], Awaitable[None]]] = []  # added by other apps; each runs in a loop
        self.shutdown_steps: list[Callable[[], Awaitable[None]]] = []  # added by other apps; `stop` runs each once
        self.shutdown_event = asyncio.Event()  # ends long polls, so that they do not delay a shutdown
        self._tasks = BackgroundTasks()
        self._new_endpoints: asyncio.Queue[Endpoint] = asyncio.Queue()

    async def start(self) -> None:
        if settings.EXPORTS_TRACES:
            from routing.observability.tracing import TraceExporter

            self._recorder.trace_exporter = TraceExporter()
        self._table.new_endpoint_listeners.append(self._new_endpoints.put_nowait)
        await self._follower.sync_journal()
        await self._heartbeat.send_heartbeat({})
        for step in (
            self._follower.poll_journal,
            self._flush_statistics,
            self._send_heartbeat,
            self._schedule_initial_probes,
            *self.background_steps,
        ):
            self._tasks.start(_run_forever(step))
        if settings.REDIS_URL:
            from routing.limits.redis_quota import RedisQuota

            redis_quota = RedisQuota(settings.REDIS_URL, self._limiters, self._heartbeat)
            self._tasks.start(_run_forever(redis_quota.sync_once))
            self.shutdown_steps.append(redis_quota.close)
        self.is_ready = True

    async def stop(self) -> None:
        """Stop the loops, flush, and run `shutdown_steps`. Call it when no call is in flight.

        The steps run concurrently, so that one unresponsive backend does not block the others.
        """
        await self._tasks.cancel_all()
        steps = [self._flush_database(), *(step() for step in self.shutdown_steps)]
        if self._recorder.trace_exporter:
            steps.append(asyncio.to_thread(self._recorder.trace_exporter.close))
        with suppress(TimeoutError):
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_SECONDS):
                await asyncio.gather(*steps)

    async def wait_for_detached_work(self) -> None:
        """Wait for the calls that outlive their requests. Call it before `stop`, once no request is in flight."""
        await self._idempotency_service.wait_for_detached_calls()

    async def _flush_database(self) -> None:
        await self._idempotency_service.close()
        await self._follower.try_sync_journal()
        with suppress(DatabaseUnavailable):
            await self._recorder.flush()
            await self._heartbeat.deregister_relay()

    async def _flush_statistics(self) -> None:
        await asyncio.sleep(FLUSH_INTERVAL_SECONDS)
        await self._recorder.flush(force=False)

    async def _send_heartbeat(self) -> None:
        await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
        self._limiters.evict_idle_limiters()
        await self._heartbeat.send_heartbeat(self._limiters.count_backlog())

    async def _schedule_initial_probes(self) -> None:
        endpoints = [await self._new_endpoints.get()]
        while not self._new_endpoints.empty():
            endpoints.append(self._new_endpoints.get_nowait())
        self._tasks.start(self._probe_endpoints(endpoints))
        await asyncio.sleep(INITIAL_PROBE_INTERVAL_SECONDS)

    async def _probe_endpoints(self, endpoints: list[Endpoint]) -> None:
        with suppress(DatabaseUnavailable):
            await health_checks.check_endpoints(endpoints, self._table.settings)
            await self._follower.sync_journal()


async def _run_forever(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except DatabaseUnavailable:
            pass  # already logged where it was raised
        except Exception:
            logger.exception("%s failed, and will be retried", step.__qualname__)
            await asyncio.sleep(1)
