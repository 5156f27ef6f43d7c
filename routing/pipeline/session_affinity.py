"""Session affinity. It is stored in the database, so it holds across relays and restarts."""

import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache
from django.db import transaction
from django.utils import timezone

from agent_reach.dispatch.interfaces import RefusalError
from agent_reach.dispatch.pool import Pool
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.errors import Problem
from registry.auth.key_cache import Caller
from registry.quotas import check_quota
from registry.replication.follower import JournalFollower
from routing.call import Call
from routing.models import SessionAffinity, UsageCounter
from routing.table import RoutingTable
from routing.usage import add_usage, get_daily_usage, get_hour_bucket

CACHE_TTL_SECONDS = 1.0  # bounds the delay in seeing another relay's reassignment
REFRESH_TIMEOUT_SECONDS = 0.25
MAX_CACHED_SESSIONS = 100_000
TOUCH_INTERVAL = timedelta(hours=1)
NEW_SESSIONS = UsageCounter.Resource.NEW_SESSIONS

_executor = DatabaseExecutor("sessions", thread_count=2)


class CachedAffinity(NamedTuple):
    agent_id: str
    read_at: float


class DatabaseAffinityStore:
    """The relay's `AffinityStore`. An expired cache entry is still used while the database is unavailable."""

    def __init__(self, table: RoutingTable, journal_follower: JournalFollower) -> None:
        self._table, self._journal_follower = table, journal_follower
        self._cache: LRUCache[str, CachedAffinity] = LRUCache(MAX_CACHED_SESSIONS)  # by session digest

    async def get_agent_id(self, call: Call, pool: Pool) -> str | None:
        try:
            agent_id = await self._load_agent_id(_compute_session_digest(call, pool), call)
        except Problem as problem:
            raise RefusalError(problem) from None
        if agent_id and agent_id not in self._table.hosts and not self._journal_follower.is_stale:
            await self._journal_follower.try_sync_journal()  # the endpoint may have just registered with another relay
        return agent_id

    async def assign_agent_id(self, call: Call, pool: Pool, expected_agent_id: str | None, agent_id: str) -> str | None:
        digest = _compute_session_digest(call, pool)
        assign_session = partial(self._assign_session, call.caller, digest, expected_agent_id, agent_id)
        try:
            return self._cache_agent_id(
                digest, await _executor.run_with_deadline(call.database_deadline, assign_session)
            )
        except Problem as problem:
            raise RefusalError(problem) from None

    async def _load_agent_id(self, digest: str, call: Call) -> str | None:
        cached_affinity = self._cache.get(digest)
        if cached_affinity is None:
            return await self._refresh_agent_id(digest, call.database_deadline)
        now = time.monotonic()
        if now - cached_affinity.read_at > CACHE_TTL_SECONDS and not self._journal_follower.is_stale:
            self._cache_agent_id(digest, cached_affinity.agent_id)  # so that concurrent calls do not also refresh it
            with suppress(DatabaseUnavailable):
                return await self._refresh_agent_id(
                    digest, min(now + REFRESH_TIMEOUT_SECONDS, (now + call.deadline) / 2)
                )
        return cached_affinity.agent_id

    async def _refresh_agent_id(self, digest: str, deadline: float) -> str | None:
        return self._cache_agent_id(
            digest, await _executor.run_with_deadline(deadline, partial(_read_affinity, digest))
        )

    def _cache_agent_id(self, digest: str, agent_id: str | None) -> str | None:
        if agent_id:
            self._cache[digest] = CachedAffinity(agent_id, time.monotonic())
        else:
            self._cache.pop(digest, None)
        return agent_id

    def _assign_session(self, caller: Caller, digest: str, expected_agent_id: str | None, agent_id: str) -> str | None:
        now = timezone.now()
        if expected_agent_id is None:
            session_count = get_daily_usage(caller.name, NEW_SESSIONS) + 1
            check_quota(caller, self._table.settings.quotas, "new_sessions_per_day", session_count, "Reuse sessions")
            affinity = SessionAffinity(digest=digest, agent_id=agent_id, used_at=now)
            with transaction.atomic():
                SessionAffinity.objects.bulk_create([affinity], ignore_conflicts=True)
                add_usage(caller.name, NEW_SESSIONS, get_hour_bucket(now), 1)
        else:
            unchanged_rows = SessionAffinity.objects.filter(digest=digest, agent_id=expected_agent_id)
            unchanged_rows.update(agent_id=agent_id, used_at=now)
        return _read_affinity(digest)


def _compute_session_digest(call: Call, pool: Pool) -> str:
    return sha256(f"{call.caller.name}\n{pool.name}\n{call.request.session or ''}".encode()).hexdigest()


def _read_affinity(digest: str) -> str | None:
    affinity = SessionAffinity.objects.filter(digest=digest).first()
    if affinity and timezone.now() - affinity.used_at > TOUCH_INTERVAL:
        SessionAffinity.objects.filter(pk=affinity.pk).update(used_at=timezone.now())
    return affinity.agent_id if affinity else None
