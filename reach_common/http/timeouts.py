"""Timeouts of inbound connections, enforced by one periodic check so that a request needs no timer of its own."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple, Protocol

CHECK_INTERVAL_SECONDS = 0.5
STREAM_TIMEOUT_FACTOR = 5  # the consumer of a stream may do slow work between two events
SHUTDOWN_STALL_SECONDS = 10


class Timeouts(NamedTuple):
    read_seconds: float
    write_seconds: float
    stream_write_seconds: float
    keep_alive_seconds: float = 75  # longer than the idle timeout of common proxies, so that they close first

    def shorten_for_shutdown(self) -> "Timeouts":
        return Timeouts(*(min(seconds, SHUTDOWN_STALL_SECONDS) for seconds in self))


class MonitoredConnection(Protocol):
    def check_timeouts(self, timeouts: Timeouts) -> None:
        """Called once per CHECK_INTERVAL_SECONDS."""


class TimeoutMonitor:
    """Connections count checks, not clock time, so a stall of the relay itself is not attributed to its callers."""

    def __init__(self, connections: Collection[MonitoredConnection], timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self._connections = connections

    def schedule_check(self) -> None:
        asyncio.get_running_loop().call_later(CHECK_INTERVAL_SECONDS, self._check_connections)

    def _check_connections(self) -> None:
        self.schedule_check()
        for connection in list(self._connections):
            connection.check_timeouts(self.timeouts)


class WriteProgress:
    """Tracks how long a transport's write buffer has held data without draining."""

    __slots__ = ("_buffer_size", "_stalled_seconds")

    def __init__(self) -> None:
        self._buffer_size = 0
        self._stalled_seconds = 0.0

    def record_drain(self) -> None:
        """Reset the stall time. A stream refills the buffer at once, so the next check may not see it shrink."""
        self._stalled_seconds = 0

    def measure_stall(self, buffer_size: int) -> float:
        """Call once per check. Return the seconds since the buffer was last empty or last shrank."""
        is_stalled = 0 < self._buffer_size <= buffer_size
        self._stalled_seconds = self._stalled_seconds + CHECK_INTERVAL_SECONDS if is_stalled else 0
        self._buffer_size = buffer_size
        return self._stalled_seconds
