"""The local state of one concurrency and rate limit."""

import asyncio
from dataclasses import dataclass
from enum import Enum

from msgspec import Struct

from routing.limits.fair_queue import FairQueue

BURST_SECONDS = 0.1  # bursts are small, since a rate limit often represents an upstream's quota


class LimitScope(Enum):
    """What a limit applies to.

    Each value is part of a Redis key. Changing one would give two relay versions separate limits during an upgrade.
    """

    API_KEY = "the key"
    ENDPOINT = "the endpoint"
    CHANNEL = "the channel"
    CHANNEL_SHARE = "the share of the channel"

    __hash__ = object.__hash__  # Enum.__hash__ is pure Python, and this is hashed on every limited call


SCOPE_DESCRIPTIONS = {
    LimitScope.API_KEY: "API key",
    LimitScope.ENDPOINT: "endpoint",
    LimitScope.CHANNEL: "channel",
    LimitScope.CHANNEL_SHARE: "the share of channel",
}


class LimiterId(Struct, frozen=True):
    scope: LimitScope
    subject: str  # which API key, endpoint or channel
    is_for_control_requests: bool = False

    def format_redis_key(self) -> str:
        prefix = "reads and cancellations for " if self.is_for_control_requests else ""
        return f"agent_reach:limit:{prefix}{self.scope.value} {self.subject}"

    def __str__(self) -> str:
        suffix = " (task reads and cancellations)" if self.is_for_control_requests else ""
        return f"{SCOPE_DESCRIPTIONS[self.scope]} {self.subject}{suffix}"


@dataclass(slots=True, eq=False)
class Waiter:
    """A call queued at one or more limiters. It acquires a permit from the first that has capacity."""

    rank: int
    caller: str
    limiters: list["Limiter"]
    agent_ids: list[str]  # the endpoints whose backlog includes this call
    future: asyncio.Future["Limiter | None"]

    def leave_queues(self) -> None:
        for limiter in self.limiters:
            limiter.queue.discard(self)
            limiter.nonblocking_waiters.discard(self)


class Limiter:
    """A semaphore and a token bucket, with a wait queue. A permit is one concurrency slot plus one token."""

    def __init__(
        self, limiter_id: LimiterId, max_concurrency: int | None, rate_per_second: float | None, now: float
    ) -> None:
        self.id, self.redis_key = limiter_id, limiter_id.format_redis_key()
        self.max_concurrency, self.rate_per_second = max_concurrency, rate_per_second
        self.queue: FairQueue[Waiter] = FairQueue()
        self.nonblocking_waiters: set[Waiter] = set()  # dequeued if the next Redis response grants them no permit
        self.acquired_count = 0
        self.uncommitted_count = 0  # acquired by calls queued at a later limiter; their tokens count as unspent
        self.used_at = now
        self.granted_permits = 0  # granted by Redis, and not yet acquired
        self.full_until = 0.0  # Redis just denied a permit, so assume no capacity until this time
        self.next_token_at = 0.0  # according to the last Redis response
        self.timer: asyncio.TimerHandle | None = None
        self._tokens, self._refilled_at = self.get_burst_size(), now

    def get_burst_size(self, relay_count: int = 1) -> float:
        """Return the capacity of the token bucket, with the rate divided by `relay_count`."""
        return 1 + (self.rate_per_second or 0) / relay_count * BURST_SECONDS - self.uncommitted_count

    def get_local_wait_seconds(self, relay_count: int, now: float) -> float:
        """Return the seconds until this relay's share has capacity, or `inf` if a permit must be released first."""
        if self.max_concurrency and self.acquired_count >= max(1, self.max_concurrency // relay_count):
            return float("inf")
        return self.get_token_wait_seconds(relay_count, now)

    def get_token_wait_seconds(self, relay_count: int, now: float) -> float:
        """Refill the local token bucket, and return the seconds until it holds a token."""
        if not self.rate_per_second:
            return 0
        rate = self.rate_per_second / relay_count
        self._tokens = min(self.get_burst_size(relay_count), self._tokens + (now - self._refilled_at) * rate)
        self._refilled_at = now
        return max(0, (1 - self._tokens) / rate)

    def add_local_tokens(self, count: int) -> None:
        if self.rate_per_second:
            self._tokens += count
