"""Cancels a task at a deadline, like `asyncio.timeout`, but with one timer for all scopes on an event loop.

Scheduling and cancelling a timer took a quarter of the CPU time of an in-process call. Most calls end long before
their deadline, and a later call rarely has an earlier deadline, so the shared timer is seldom rescheduled.
"""

import asyncio
import threading
import time
from contextlib import suppress
from contextvars import Context
from math import inf

from agent_reach.concurrency.sync_bridge import DeadlineExceeded

_thread_state = threading.local()  # `timer` is the SharedTimer of the event loop that ran last on this thread


class DeadlineScope:
    """A context manager that cancels the current task at `deadline`, a `time.monotonic` value.

    The block then raises DeadlineExceeded, unless the task was also cancelled from outside.
    """

    __slots__ = ("_error", "_initial_cancel_count", "_task", "_timer", "deadline")

    def __init__(self, loop: asyncio.AbstractEventLoop, deadline: float) -> None:
        task, timer = asyncio.current_task(loop), getattr(_thread_state, "timer", None)
        assert task
        if timer is None or timer.loop is not loop:
            timer = _thread_state.timer = SharedTimer(loop)
        self.deadline, self._task, self._initial_cancel_count = deadline, task, task.cancelling()
        self._timer: SharedTimer = timer
        self._error: Exception | None = None

    def __enter__(self) -> "DeadlineScope":
        self._timer.add_scope(self)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, exception: object, traceback: object) -> None:
        self._timer.scopes.discard(self)
        if self._error is None:
            return
        is_only_cancellation = self._task.uncancel() <= self._initial_cancel_count
        if is_only_cancellation and exception_type is asyncio.CancelledError:
            raise self._error from None

    def abort_threadsafe(self, error: Exception) -> None:
        """Cancel the block now, and make it raise `error`."""
        with suppress(RuntimeError):  # the event loop is closed
            self._timer.loop.call_soon_threadsafe(self.abort, error)

    def abort(self, error: Exception) -> None:
        if self in self._timer.scopes:
            self._timer.scopes.remove(self)
            self._error = error
            self._task.cancel()


class SharedTimer:
    """Fires no later than the earliest deadline of `scopes`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.scopes: set[DeadlineScope] = set()
        self._handle: asyncio.TimerHandle | None = None
        self._fires_at = inf

    def add_scope(self, scope: DeadlineScope) -> None:
        self.scopes.add(scope)
        if scope.deadline < self._fires_at:
            self._schedule_timer(scope.deadline)

    def _schedule_timer(self, deadline: float) -> None:
        if self._handle:
            self._handle.cancel()
        self._fires_at = deadline
        self._handle = self.loop.call_later(deadline - time.monotonic(), self._abort_expired_scopes, context=Context())

    def _abort_expired_scopes(self) -> None:
        now = max(time.monotonic(), self._fires_at)  # an event loop's timer can fire slightly early
        for scope in [scope for scope in self.scopes if scope.deadline <= now]:
            scope.abort(DeadlineExceeded())
        self._handle, self._fires_at = None, inf
        if self.scopes:
            self._schedule_timer(min(scope.deadline for scope in self.scopes))
