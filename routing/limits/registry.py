"""Acquires and releases permits. A call that finds no capacity waits in a bounded fair queue.

Capacity is tracked in this relay's memory, or across all relays while a RedisQuota is connected.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from reach_common.errors import Problem
from routing.call import Call
from routing.limits.fair_queue import PRIORITY_RANKS
from routing.limits.limiter import Limiter, LimiterId, LimitScope, Waiter
from routing.table import RoutingTable

RECHECK_SECONDS = 0.5
IDLE_LIMITER_TTL_SECONDS = 60


class LimiterRegistry:
    """This relay's limiters.

    After acquiring a permit, call either `commit_permit` and later `release_permit`, or `rollback_permit`.
    """

    def __init__(self, table: RoutingTable) -> None:
        self._table = table
        self.limiters: dict[LimiterId, Limiter] = {}
        self.is_distributed = False  # whether Redis grants the permits
        self.relay_count = 1  # divides each limit while `is_distributed` is False
        self.on_change: Callable[[Limiter], None] = lambda limiter: None

    def get_limiter(self, limiter_id: LimiterId, max_concurrency: int | None, rate_per_second: float | None) -> Limiter:
        """Return the limiter, created or updated with these limits."""
        now = time.monotonic()
        limiter = self.limiters.get(limiter_id)
        if limiter is None:
            limiter = self.limiters[limiter_id] = Limiter(limiter_id, max_concurrency, rate_per_second, now)
        elif (limiter.max_concurrency, limiter.rate_per_second) != (max_concurrency, rate_per_second):
            limiter.max_concurrency, limiter.rate_per_second = max_concurrency, rate_per_second
            self.admit_waiters(limiter)
        limiter.used_at = now
        return limiter

    def get_limiter_for_call(
        self, call: Call, scope: LimitScope, subject: str, max_concurrency: int | None, rate_per_second: float | None
    ) -> Limiter | None:
        """Return the limiter that applies to `call`, or None if neither limit is set.

        A control request has a separate limiter. Otherwise reading or cancelling a task would wait for the permit that
        the task itself holds.
        """
        if not (max_concurrency or rate_per_second):
            return None
        is_separate = bool(max_concurrency) and call.request.is_control_request and not call.request.stream
        return self.get_limiter(LimiterId(scope, subject, is_separate), max_concurrency, rate_per_second)

    def may_have_capacity(self, limiter: Limiter, now: float) -> bool:
        if self.is_distributed:
            return now >= limiter.full_until and limiter.acquired_count + len(limiter.queue) < (
                limiter.max_concurrency or float("inf")
            )
        return not limiter.queue and limiter.get_local_wait_seconds(self.relay_count, now) == 0

    async def try_acquire_permit(self, limiter: Limiter, call: Call) -> bool:
        """Acquire a permit if one is available, waiting for at most one Redis sync. Return whether it was acquired."""
        return self._try_acquire_without_queueing(limiter) or (
            self.is_distributed and bool(await self._wait_in_queues(call, [limiter], [], None))
        )

    async def acquire_permit(
        self, limiters: list[Limiter], call: Call, agent_ids: list[str], is_still_valid: Callable[[], bool]
    ) -> Limiter | None:
        """Acquire a permit from the first of `limiters` with capacity, and return that limiter.

        Return None if `is_still_valid()` becomes false during the wait. The queued call counts towards the backlog of
        each of `agent_ids`.
        """
        for limiter in limiters:
            if self._try_acquire_without_queueing(limiter):
                return limiter
        if all(limiter.rate_per_second for limiter in limiters):
            queued_ahead = min(
                limiter.queue.count_items_ahead(PRIORITY_RANKS[call.request.priority], call.caller.name)
                for limiter in limiters
            )
            wait_seconds = queued_ahead / sum(limiter.rate_per_second or 0 for limiter in limiters)
            wait_seconds += min(self._get_token_wait_seconds(limiter) for limiter in limiters)
            if time.monotonic() + wait_seconds >= call.deadline:
                detail = (
                    f"The rate limit of {limiters[0].id} would delay the call by {wait_seconds:.2f} s, which exceeds "
                    "the remaining deadline. Retry later."
                )
                raise Problem("rate_limited", detail, retry_after_seconds=wait_seconds)
        call.blocking_limit, queued_at = str(limiters[0].id), time.monotonic()
        acquired_limiter = await self._wait_in_queues(call, limiters, agent_ids, is_still_valid)
        call.blocking_limit = ""
        call.queued_seconds += time.monotonic() - queued_at
        return acquired_limiter

    def commit_permit(self, limiter: Limiter) -> None:
        """Mark an acquired permit as used, which spends its token."""
        limiter.get_token_wait_seconds(self.relay_count, time.monotonic())  # refill while the token is unspent
        limiter.uncommitted_count -= 1

    def rollback_permit(self, limiter: Limiter) -> None:
        limiter.uncommitted_count -= 1
        self.release_permit(limiter, refund=True)

    def release_permit(self, limiter: Limiter, *, refund: bool = False) -> None:
        """Release a permit. Pass `refund=True` if nothing was sent, to return its token as well."""
        limiter.acquired_count -= 1
        if refund and not self.is_distributed:
            limiter.add_local_tokens(1)
        elif refund and limiter.acquired_count < (limiter.max_concurrency or float("inf")):
            limiter.granted_permits += 1
        self.admit_waiters(limiter)
        self.on_change(limiter)

    def admit_waiters(self, limiter: Limiter) -> None:
        """Give permits to queued calls while `limiter` has capacity, and set a timer for the next token."""
        while limiter.queue and self._try_take_permit(limiter):
            waiter = limiter.queue.pop()
            waiter.leave_queues()
            waiter.future.set_result(limiter)
        if limiter.timer:
            limiter.timer.cancel()
            limiter.timer = None
        if (
            limiter.queue
            and not self.is_distributed
            and (wait_seconds := limiter.get_local_wait_seconds(self.relay_count, time.monotonic())) < float("inf")
        ):
            limiter.timer = asyncio.get_running_loop().call_later(max(wait_seconds, 0.001), self.admit_waiters, limiter)

    def count_backlog(self) -> dict[str, int]:
        """Return the number of queued calls for each `agent_id`."""
        waiters = {waiter for limiter in self.limiters.values() for waiter in limiter.queue}
        return dict(Counter(agent_id for waiter in waiters for agent_id in waiter.agent_ids))

    def evict_idle_limiters(self) -> None:
        now = time.monotonic()
        for limiter in list(self.limiters.values()):
            refill_seconds = 1 / (limiter.rate_per_second or 1)
            is_in_use = limiter.acquired_count or limiter.queue
            if not is_in_use and now - limiter.used_at > IDLE_LIMITER_TTL_SECONDS + refill_seconds:
                del self.limiters[limiter.id]

    def _get_token_wait_seconds(self, limiter: Limiter) -> float:
        now = time.monotonic()
        return (
            max(0, limiter.next_token_at - now)
            if self.is_distributed
            else limiter.get_token_wait_seconds(self.relay_count, now)
        )

    def _try_acquire_without_queueing(self, limiter: Limiter) -> bool:
        return not limiter.queue and self._try_take_permit(limiter)

    def _try_take_permit(self, limiter: Limiter) -> bool:
        if self.is_distributed:
            if not limiter.granted_permits:
                return False
            limiter.granted_permits -= 1
        else:
            if limiter.get_local_wait_seconds(self.relay_count, time.monotonic()) > 0:
                return False
            limiter.add_local_tokens(-1)
        limiter.acquired_count += 1
        limiter.uncommitted_count += 1
        return True

    async def _wait_in_queues(
        self, call: Call, limiters: list[Limiter], agent_ids: list[str], is_still_valid: Callable[[], bool] | None
    ) -> Limiter | None:
        future: asyncio.Future[Limiter | None] = asyncio.get_running_loop().create_future()
        waiter = Waiter(PRIORITY_RANKS[call.request.priority], call.caller.name, limiters, agent_ids, future)
        if is_still_valid is None:
            limiters[0].nonblocking_waiters.add(waiter)
        try:
            for limiter in limiters:
                if not future.done():
                    self._enqueue_waiter(limiter, waiter)
            while not future.done():
                await asyncio.wait([future], timeout=RECHECK_SECONDS)
                # `is_still_valid` may update a limit and thereby admit this waiter, so check `future` again.
                if not future.done() and not (is_still_valid and is_still_valid()) and not future.done():
                    return None
            return future.result()
        except asyncio.CancelledError:
            if future.done() and not future.exception() and (acquired_limiter := future.result()):
                self.rollback_permit(acquired_limiter)
            raise
        finally:
            waiter.leave_queues()

    def _enqueue_waiter(self, limiter: Limiter, waiter: Waiter) -> None:
        limiter.queue.add(waiter)
        max_queue = self._table.settings.max_queue
        if len(limiter.queue) > max_queue:
            evicted_waiter = limiter.queue.get_eviction_candidate(waiter)
            evicted_waiter.leave_queues()
            detail = f"The queue for {limiter.id} is full (max_queue={max_queue}). Send fewer concurrent calls."
            evicted_waiter.future.set_exception(Problem("overloaded", detail, retry_after_seconds=1))
        self.admit_waiters(limiter)
        self.on_change(limiter)
