"""Pushes updates to every console connected to this relay, within a fixed CPU budget.

Statistics are reloaded as often as `STATS_CPU_SHARE` allows. A journal change, such as a breaker opening, does not wait
for the next reload: it is rendered immediately with the cached statistics, on a separate budget (`CHANGES_CPU_SHARE`).
"""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Protocol

from agent_reach.concurrency.background_tasks import BackgroundTasks
from console.findings import NOTIFICATION_GROUP
from console.live.fragments import Fragments
from console.live.snapshot import Snapshot, ViewState
from console.queries.overview_stats import OverviewStats
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.notifications import BestEffortPubSub

STATS_CPU_SHARE, CHANGES_CPU_SHARE = 0.015, 0.02  # fractions of one core
MIN_REFRESH_SECONDS, MAX_REFRESH_SECONDS = 1, 30
BURST_CPU_SECONDS = 1.5  # outages and deploys cause bursts of changes; each costs 0.1 s in a large fleet
MIN_RENDER_INTERVAL_SECONDS = 0.1
SEND_CPU_SECONDS = 0.0003  # the cost of sending one update to one connection

logger = logging.getLogger(__name__)
_executor = DatabaseExecutor("console")


class ConsoleConnection(Protocol):
    view: ViewState

    def set_fragments(self, fragments: Fragments | None) -> None:
        """Accept the latest rendering of `view`. `fragments` is None if rendering failed."""


class Broadcaster:
    """Renders live pages for all subscribed connections. It is idle while there are none."""

    def __init__(self) -> None:
        self._connections: set[ConsoleConnection] = set()
        self._changed = asyncio.Event()
        self._has_connections = asyncio.Event()
        self._finding_notifications = BestEffortPubSub(NOTIFICATION_GROUP)

    def subscribe(self, connection: ConsoleConnection) -> None:
        self._connections.add(connection)
        self._has_connections.set()
        self._changed.set()

    def unsubscribe(self, connection: ConsoleConnection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._has_connections.clear()
            self._changed.set()  # ends the render loop, so that the next connection gets fresh statistics

    def notify_change(self, *_: object) -> None:
        self._changed.set()

    async def broadcast_while_connected(self) -> None:
        """Wait for a connection, then push updates until none is left. The relay's lifecycle runs this in a loop."""
        await self._has_connections.wait()
        tasks = BackgroundTasks()
        tasks.start(self._finding_notifications.receive_notifications(self.notify_change))
        try:
            await self._run_render_loop()
        finally:
            await tasks.cancel_all()

    async def _run_render_loop(self) -> None:
        stats, refresh_at = None, 0.0
        budget_refilled_at = 0.0  # when the burst budget will be full again
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(refresh_at - time.monotonic()):
                    await self._changed.wait()
                    budget_available_at = budget_refilled_at - BURST_CPU_SECONDS / CHANGES_CPU_SHARE
                    await asyncio.sleep(budget_available_at - time.monotonic())
            if not self._connections:
                return
            self._changed.clear()
            started_at = time.monotonic()
            is_refresh = started_at >= refresh_at - MIN_RENDER_INTERVAL_SECONDS
            stats, cpu_seconds = await self._render_and_publish(None if is_refresh else stats)
            if is_refresh:
                refresh_interval = min(max(cpu_seconds / STATS_CPU_SHARE, MIN_REFRESH_SECONDS), MAX_REFRESH_SECONDS)
                refresh_at = started_at + refresh_interval
            else:
                budget_refilled_at = max(budget_refilled_at, started_at) + cpu_seconds / CHANGES_CPU_SHARE
            await asyncio.sleep(MIN_RENDER_INTERVAL_SECONDS)

    async def _render_and_publish(self, stats: OverviewStats | None) -> tuple[OverviewStats | None, float]:
        """Update every connection, reloading the statistics if `stats` is None.

        Return the statistics and the CPU seconds used.
        """
        connections = list(self._connections)
        views = {connection.view for connection in connections}
        try:
            stats, fragments_by_view, cpu_seconds = await _executor.run_with_timeout(_render_views, views, stats)
        except Exception as error:
            if not isinstance(error, DatabaseUnavailable):
                logger.exception("Failed to render %d live console views", len(views))
            stats, fragments_by_view, cpu_seconds = None, {}, 0
        for connection in connections:
            connection.set_fragments(fragments_by_view.get(connection.view))
        return stats, cpu_seconds + SEND_CPU_SECONDS * len(connections)


def _render_views(
    views: set[ViewState], stats: OverviewStats | None
) -> tuple[OverviewStats, dict[ViewState, Fragments], float]:
    start_cpu_seconds = time.thread_time()
    snapshot = Snapshot(stats)
    fragments_by_view = {view: snapshot.render_fragments(view) for view in views}
    return snapshot.stats, fragments_by_view, time.thread_time() - start_cpu_seconds
