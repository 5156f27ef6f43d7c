"""Enforces a call's deadline on the event loop."""

import asyncio
import time
from types import TracebackType

from reach_common.cancellation import convert_cancellation
from reach_common.http.timer_wheel import MAX_DELAY_SECONDS, timer_wheel


class DeadlineTimer:
    """Like `asyncio.timeout`, but defers creating the timer, so that a fast call never needs one."""

    __slots__ = ("_deadline", "_task", "_timer", "has_expired")

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._task = timer_wheel.get_current_task()
        self._timer: asyncio.TimerHandle | None = None
        self.has_expired = False

    def __enter__(self) -> "DeadlineTimer":
        if self._deadline - time.monotonic() > 2 * MAX_DELAY_SECONDS:
            timer_wheel.schedule_callback(self, self._start_timer)
        else:
            self._start_timer()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.cancel_timer()
        if self.has_expired:
            convert_cancellation(self._task, error_type, TimeoutError())

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        else:
            timer_wheel.cancel_callback(self)

    def _start_timer(self) -> None:
        self._timer = self._task.get_loop().call_later(self._deadline - time.monotonic(), self._handle_expiry)

    def _handle_expiry(self) -> None:
        self.has_expired = True
        self._task.cancel()
