"""Read and write timeouts for the connections of a handler's HTTP server.

One timer checks every connection, so a call needs no timer of its own. Time is counted in checks, so a stall of this
process, such as a handler that holds the GIL, does not time out the peer.
"""

import asyncio
from typing import Any

from aiohttp import StreamReader, web

from agent_reach.transports.connection_pool import limit_unsent_bytes

CHECK_INTERVAL_SECONDS = 1.0
HEADER_TIMEOUT_SECONDS = 10  # from accept to the headers of an authenticated call
IDLE_TIMEOUT_SECONDS = 75  # from a response to the next call's headers; above the 60 s of common proxies
STALL_TIMEOUT_SECONDS = 60  # for a request body or a response that makes no progress


class MonitoredConnection:
    __slots__ = ("_byte_counts", "_remaining_seconds", "_request_body", "transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._request_body: StreamReader | None = None  # of the call in flight
        self._byte_counts: tuple[int, int] | None = None  # received and unsent, at the last check
        self._remaining_seconds: float = HEADER_TIMEOUT_SECONDS

    def mark_call_started(self, request_body: StreamReader) -> None:
        self._request_body, self._byte_counts = request_body, None

    def mark_progress(self) -> None:
        self._byte_counts = None

    def mark_call_finished(self) -> None:
        self._request_body, self._remaining_seconds = None, IDLE_TIMEOUT_SECONDS

    def check_timeout(self) -> None:
        if (body := self._request_body) is not None:
            unsent_bytes = self.transport.get_write_buffer_size()
            byte_counts = body.total_bytes, unsent_bytes
            is_handler_running = body.is_eof() and not unsent_bytes
            if is_handler_running or byte_counts != self._byte_counts:
                self._byte_counts, self._remaining_seconds = byte_counts, STALL_TIMEOUT_SECONDS
                return
        self._remaining_seconds -= 1
        if self._remaining_seconds < 0:
            self.transport.abort()  # close() would wait for the peer to read what is buffered


class TimeoutServer(web.Server):
    """aiohttp's low-level server, extended with the body and write timeouts that it lacks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.open_connections: dict[web.RequestHandler, MonitoredConnection] = {}
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        transport.set_write_buffer_limits(0)  # so that a drained response is entirely in the kernel
        limit_unsent_bytes(transport.get_extra_info("socket"))
        self.open_connections[handler] = MonitoredConnection(transport)
        self._timer = self._timer or self._schedule_check()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        del self.open_connections[handler]

    def abort_connections(self) -> None:
        for connection in self.open_connections.values():
            connection.transport.abort()

    def _schedule_check(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(CHECK_INTERVAL_SECONDS, self._check_timeouts)

    def _check_timeouts(self) -> None:
        for connection in self.open_connections.values():
            connection.check_timeout()
        self._timer = self._schedule_check() if self.open_connections else None
