"""Tracks a handler's calls in flight, so that they can be aborted, or drained at shutdown."""

import time
from collections.abc import Callable

from agent_reach.call_context import Call
from agent_reach.concurrency.sync_bridge import wait_until

# Applies to a call with no deadline, and to a stream, whose deadline is renewed by every event.
DEFAULT_DRAIN_SECONDS = 120
# A thread cannot be cancelled, so it gets this long after its caller's timeout to complete its side effects.
GRACE_PERIOD_SECONDS = 5

ActiveCalls = dict[object, Call]  # one entry per layer that holds the call: channel, waiter and thread


class CallAbortedError(Exception):
    """A call lost its authorization while in flight. `code` is the error code for its caller."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class AbortSignal:
    """Interrupts a caller's wait from any thread. `error` is set once `abort` has been called."""

    __slots__ = ("_listener", "error")

    def __init__(self) -> None:
        self.error: CallAbortedError | None = None
        self._listener: Callable[[CallAbortedError], object] | None = None

    def set_listener(self, listener: Callable[[CallAbortedError], object]) -> None:
        self._listener = listener
        if self.error:
            listener(self.error)

    def abort(self, error: CallAbortedError) -> None:
        self.error = error
        if self._listener:
            self._listener(error)


async def wait_for_calls(
    calls: ActiveCalls, excluded_call_id: str | None = None, is_cancelled: Callable[[], bool] = lambda: False
) -> None:
    """Wait until each call now in `calls` has finished or exceeded its grace period. Later calls are ignored."""
    started_at = time.monotonic()
    call_ids = {call.id for call in calls.copy().values()} - {excluded_call_id}

    def is_awaited(call: Call) -> bool:
        return call.id in call_ids and time.monotonic() < _get_drain_deadline(call, started_at)

    await wait_until(lambda: is_cancelled() or not any(map(is_awaited, calls.copy().values())))


def _get_drain_deadline(call: Call, drain_started_at: float) -> float:
    min_wait_seconds = DEFAULT_DRAIN_SECONDS if call.is_stream or call.deadline is None else 0
    return max(call.deadline or 0, drain_started_at + min_wait_seconds) + GRACE_PERIOD_SECONDS
