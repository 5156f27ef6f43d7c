"""Follows the journal to keep a relay's in-memory caches of the registry up to date.

While the database is unavailable the caches keep their contents, and routing continues from them.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from registry import journal
from registry.models import JournalEntry

POLL_INTERVAL_SECONDS = 0.25
REQUEST_SYNC_TIMEOUT_SECONDS = 2
MAX_INCREMENTAL_ENTRIES = 10_000  # a follower that is further behind reloads everything

logger = logging.getLogger(__name__)

ChangedSubjects = defaultdict[str, set[str]]  # by journal topic


class ReplicatedCache(Protocol):
    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        """Read the rows of `changed_subjects`, or all rows if it is None. This runs in a thread.

        Return a function that applies them to the cache. The follower calls it on the event loop.
        """


class JournalFollower:
    """Polls the journal, updates each ReplicatedCache, and then calls `listeners`."""

    def __init__(self) -> None:
        self.last_applied_id: int | None = None
        self.last_synced_at = 0.0  # the monotonic time at which the last successful read started
        self.listeners: list[Callable[[], None]] = []
        self._caches: list[ReplicatedCache] = []
        self._pending_writes: deque[Callable[[], object]] = deque()
        self._executor = DatabaseExecutor("journal-follower")
        self._sync_lock = asyncio.Lock()
        self._wake_event = asyncio.Event()

    def register_cache(self, cache: ReplicatedCache) -> None:
        """Add `cache`. Caches load in the order of registration, so it may depend on the earlier ones."""
        self._caches.append(cache)

    def write_behind(self, action: Callable[[], object]) -> None:
        """Queue `action` to persist a change that is already applied in memory, so that no call waits for it."""
        self._pending_writes.append(action)
        self._wake_event.set()

    async def sync_journal(self) -> None:
        """Flush the pending writes, then apply every change that was committed before this call."""
        requested_at = time.monotonic()
        async with self._sync_lock:
            while self._pending_writes:
                try:
                    await self._executor.run_with_timeout(self._pending_writes[0])
                except DatabaseUnavailable:
                    raise
                except Exception:
                    logger.exception("A write-behind action raised an exception, and was dropped")
                self._pending_writes.popleft()
            if self.last_synced_at > requested_at:
                return
            started_at = time.monotonic()
            # No deadline: with one, a busy relay would restart the load of a large fleet indefinitely.
            latest_id, updates = await self._executor.run_with_deadline(None, self._load_updates)
            for apply_update in updates:
                apply_update()
            self.last_applied_id, self.last_synced_at = latest_id, started_at
            for listener in self.listeners if updates else ():
                listener()

    async def try_sync_journal(self) -> None:
        """Sync on behalf of a request. Return without error on an outage or after REQUEST_SYNC_TIMEOUT_SECONDS."""
        with suppress(DatabaseUnavailable, TimeoutError):
            async with asyncio.timeout(REQUEST_SYNC_TIMEOUT_SECONDS):
                await self.sync_journal()

    @asynccontextmanager
    async def read_your_writes(self, *, is_write: bool) -> AsyncIterator[None]:
        """Flush pending writes before the block, so that it reads them. If `is_write`, sync the caches after it."""
        if self._pending_writes:
            await self.try_sync_journal()
        yield
        if is_write:
            await self.try_sync_journal()

    @property
    def is_stale(self) -> bool:
        """Whether no sync has succeeded recently. If so, optional database work should be skipped."""
        return time.monotonic() - self.last_synced_at > 4 * POLL_INTERVAL_SECONDS

    async def poll_journal(self) -> None:
        """Wait for POLL_INTERVAL_SECONDS or a pending write, then sync once."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_INTERVAL_SECONDS):
                await self._wake_event.wait()
        self._wake_event.clear()
        await self.sync_journal()

    def _load_updates(self) -> tuple[int, list[Callable[[], None]]]:
        latest_id = journal.get_latest_id()
        if latest_id == self.last_applied_id:
            return latest_id, []
        changed_subjects: ChangedSubjects | None = None
        # A lower `latest_id` means that a backup was restored, which needs a full reload.
        if self.last_applied_id is not None and 0 < latest_id - self.last_applied_id <= MAX_INCREMENTAL_ENTRIES:
            changed_subjects = defaultdict(set)
            new_entries = JournalEntry.objects.filter(id__gt=self.last_applied_id)
            for topic, subject in new_entries.values_list("topic", "subject"):
                changed_subjects[topic].add(subject)
            if journal.Topic.SETTINGS in changed_subjects:
                changed_subjects = None
        return latest_id, [cache.load_changes(changed_subjects) for cache in self._caches]
