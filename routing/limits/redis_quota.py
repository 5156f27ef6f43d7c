"""Enforces limits across relays through Redis.

A relay sends its absolute state (permits held and calls waiting), never increments, with one request in flight at a
time. So the next sync repairs a lost message or an emptied Redis, and a dead relay's permits expire. While Redis is
unavailable, each relay enforces its own share of each limit.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.limits.limiter import Limiter
from routing.limits.registry import LimiterRegistry

POLL_SECONDS = 0.01  # while calls wait for permits that another relay may release
RENEW_SECONDS = 0.5
LEASE_SECONDS = 5
RESERVATION_SECONDS = 0.2  # how long other relays reserve capacity for a waiting relay
REDIS_TIMEOUT_SECONDS = 0.5
RECOVERY_SECONDS = 1.5  # after an outage, lets every relay report its permits before more are granted
FIRST_SYNC_KEY = "agent_reach:born"  # holds the time of the first sync; released relays use the same name

logger = logging.getLogger(__name__)


class RedisQuota:
    """Synchronizes the limiters of a LimiterRegistry with Redis."""

    def __init__(self, url: str, limiter_registry: LimiterRegistry, heartbeat: RelayHeartbeat) -> None:
        self._heartbeat = heartbeat
        redis = Redis.from_url(url, retry=Retry(NoBackoff(), 0))  # the next sync is the retry
        self._script = redis.register_script(Path(__file__).with_suffix(".lua").read_text())
        self._connection_pool, self._registry = redis.connection_pool, limiter_registry
        self._changed_limiters: set[Limiter] = set()
        self._blocked_limiters: set[Limiter] = set()
        self._wake_event = asyncio.Event()
        self._wake_event.set()
        self._renewed_at = self._failed_at = 0.0
        limiter_registry.is_distributed, limiter_registry.on_change = True, self._schedule_sync

    async def close(self) -> None:
        await self._connection_pool.disconnect()

    async def sync_once(self) -> None:
        """Wait for a change or for the poll interval, and then synchronize the limiters that are due."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS if self._blocked_limiters else RENEW_SECONDS):
                await self._wake_event.wait()
        self._wake_event.clear()
        limiters = self._changed_limiters | self._blocked_limiters
        self._changed_limiters, self._blocked_limiters = set(), set()
        now, registry = time.monotonic(), self._registry
        if now - self._renewed_at >= RENEW_SECONDS * 0.9:
            self._renewed_at, registry.relay_count = now, self._heartbeat.live_relay_count
            # After an outage every limiter reports, since Redis may still count permits that were released.
            limiters.update(
                limiter
                for limiter in registry.limiters.values()
                if limiter.acquired_count or not registry.is_distributed
            )
        try:
            await _await_with_timeout(self._sync_limiters(list(limiters)))
        except (RedisError, OSError) as error:
            if registry.is_distributed:
                logger.warning("Redis is unavailable; this relay enforces its local share of each limit: %r", error)
            self._failed_at = time.monotonic()
            self._set_mode(is_distributed=False)
            if isinstance(error, ResponseError):  # a demoted primary keeps its connections open, but rejects writes
                await self._connection_pool.disconnect()
        else:
            if not registry.is_distributed and now - self._failed_at >= RECOVERY_SECONDS:
                logger.warning("Redis is available again; limits are enforced across relays")
                self._set_mode(is_distributed=True)

    def _schedule_sync(self, limiter: Limiter) -> None:
        if self._registry.is_distributed:
            self._changed_limiters.add(limiter)
            self._wake_event.set()

    def _set_mode(self, *, is_distributed: bool) -> None:
        self._registry.is_distributed, self._heartbeat.redis_unavailable = is_distributed, not is_distributed
        for limiter in self._registry.limiters.values():
            limiter.granted_permits = 0
            self._registry.admit_waiters(limiter)
            self._schedule_sync(limiter)

    async def _sync_limiters(self, limiters: list[Limiter]) -> None:
        arguments: list[str | float] = [self._heartbeat.id, LEASE_SECONDS, RESERVATION_SECONDS, 1.5 * RENEW_SECONDS]
        for limiter in limiters:
            waiter_count = len(limiter.queue) if self._registry.is_distributed else 0
            rank = next(iter(limiter.queue)).rank if waiter_count else 0
            arguments += (
                limiter.max_concurrency or 0,
                limiter.rate_per_second or 0,
                limiter.get_burst_size(),
                limiter.acquired_count,
                waiter_count,
                rank,
                limiter.granted_permits,
            )
            limiter.granted_permits = 0
        nonblocking_waiters = {limiter: list(limiter.nonblocking_waiters) for limiter in limiters}
        results = await self._script([FIRST_SYNC_KEY, *(limiter.redis_key for limiter in limiters)], arguments)
        now = time.monotonic()
        for limiter, (granted_count, next_token_ms) in zip(limiters, results, strict=True):
            limiter.granted_permits += granted_count
            limiter.next_token_at = now + next_token_ms / 1000
            self._registry.admit_waiters(limiter)
            for waiter in nonblocking_waiters[limiter]:
                if not waiter.future.done():
                    waiter.leave_queues()
                    waiter.future.set_result(None)
                    limiter.full_until = now + 2 * POLL_SECONDS
            if limiter.granted_permits:  # surplus permits, which the next sync returns
                self._schedule_sync(limiter)
            elif limiter.queue and self._registry.is_distributed:
                self._blocked_limiters.add(limiter)


async def _await_with_timeout(operation: Awaitable[None]) -> None:
    """Await `operation` for up to REDIS_TIMEOUT_SECONDS.

    The timeout runs in two halves, so a stall of this process consumes only one and is not attributed to Redis.
    """
    loop, half_seconds = asyncio.get_running_loop(), REDIS_TIMEOUT_SECONDS / 2
    async with asyncio.timeout(None) as timeout:
        first_half_timer = loop.call_later(half_seconds, lambda: timeout.reschedule(loop.time() + half_seconds))
        try:
            await operation
        finally:
            first_half_timer.cancel()
