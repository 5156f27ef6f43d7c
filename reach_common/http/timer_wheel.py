"""Defers setup that only a long-running request needs, such as a deadline timer or a disconnect watcher.

Most calls finish within milliseconds, and that setup would be a tenth of their cost. A request schedules a callback
instead, and one shared timer runs it for the few requests that are still active one or two ticks later.
"""

import asyncio
from collections.abc import Callable

TICK_SECONDS = 0.02
MAX_DELAY_SECONDS = 2 * TICK_SECONDS


class TimerWheel:
    """A timer wheel with two slots. Scheduling and cancelling are dictionary operations.

    It serves one event loop at a time.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._due_in_two_ticks: dict[object, Callable[[], None]] = {}
        self._due_next_tick: dict[object, Callable[[], None]] = {}
        self._is_ticking = False

    def get_current_task(self) -> asyncio.Task[object]:
        # The loop is cached because, before Python 3.12, `get_running_loop` makes a system call.
        task = asyncio.current_task(self._loop)
        if not (task and self._loop):
            self._attach_to_running_loop()
            task = asyncio.current_task()
            assert task
        return task

    def schedule_callback(self, owner: object, callback: Callable[[], None]) -> None:
        """Call `callback` after one or two ticks, unless `cancel_callback(owner)` is called first."""
        self._due_in_two_ticks[owner] = callback
        if not self._is_ticking:
            self._is_ticking = True
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._handle_tick)

    def cancel_callback(self, owner: object) -> None:
        if not self._due_in_two_ticks.pop(owner, None):
            self._due_next_tick.pop(owner, None)

    def _attach_to_running_loop(self) -> None:
        if self._loop:  # the pending tick ended with the previous loop
            self._due_in_two_ticks, self._due_next_tick, self._is_ticking = {}, {}, False
        self._loop = asyncio.get_running_loop()

    def _handle_tick(self) -> None:
        due_callbacks, self._due_next_tick, self._due_in_two_ticks = self._due_next_tick, self._due_in_two_ticks, {}
        self._is_ticking = bool(self._due_next_tick)
        if self._is_ticking:
            asyncio.get_running_loop().call_later(TICK_SECONDS, self._handle_tick)
        for callback in due_callbacks.values():
            callback()


timer_wheel = TimerWheel()
