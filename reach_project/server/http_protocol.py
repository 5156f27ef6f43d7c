"""uvicorn's HTTP/1.1, with timeouts and size limits on every read and write. docs/limits.md lists them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sized

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from agent_reach.wire.types import MAX_BODY_BYTES
from reach_common.errors import Problem
from reach_common.http.asgi import ApiResponse
from reach_common.http.timeouts import CHECK_INTERVAL_SECONDS, Timeouts, WriteProgress
from reach_project.server.process import get_connection_limit

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADER_COUNT = 200
MAX_PIPELINED_REQUESTS = 16
MIN_BODY_PROGRESS_BYTES = 8 * 1024  # per read timeout
# Many clients send their whole request before they read. Closing with unread input would reset the connection, and they
# would never see the error response. So input is read and discarded first, up to this size.
MAX_DISCARDED_BYTES = 4 * MAX_BODY_BYTES
LINGER_SECONDS = 5  # for a refused client to send more input, or to close
LOG_INTERVAL_SECONDS = 60  # between warnings about the connection limit

logger = logging.getLogger(__name__)


class WriteCoalescingTransport:
    """Sends a response's head and body in one packet. uvicorn always writes the body right after the head."""

    __slots__ = ("_cycle", "_head", "_transport", "close", "is_closing")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""
        self.close, self.is_closing = cycle.transport.close, cycle.transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.writelines((self._head, data))
        else:
            self._head = data


class TransportProxy:
    """The part of a transport that a request cycle uses, with `close` replaced."""

    __slots__ = ("close", "is_closing", "write", "writelines")

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write, self.writelines, self.is_closing = transport.write, transport.writelines, transport.is_closing
        self.close = close


class PipelineFlowControl(FlowControl):
    """Keeps reading paused while a pipelined request is queued.

    uvicorn would resume at each `receive()`, and buffer the queued request's body.
    """

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class HttpProtocol(HttpToolsProtocol):
    """One HTTP connection. `self.cycle` is the last request parsed, and `_active_cycle` the one being served.

    They differ only with pipelining.
    """

    _next_warning_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = PipelineFlowControl(transport, self.pipeline)
        self._active_cycle: RequestResponseCycle | None = None
        self._is_reading_body = self._is_discarding = self._is_lingering = False
        self._has_parsed_content = False  # whether the current read had body bytes, or ended a head or a request
        self._head_bytes = 0  # read since then: a request line and headers, or chunk extensions and trailers
        self._progress_bytes = self._discarded_bytes = 0
        self._read_wait_seconds = 0.0
        self._write_progress = WriteProgress()
        if len(self.connections) > (limit := get_connection_limit()):
            self._refuse_connection(limit)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect_active_cycle()  # uvicorn notifies only `self.cycle`
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            self._record_progress(len(data))
            self._record_discarded(len(data))
            return
        if not (self._head_bytes or self._is_reading_body):
            self._read_wait_seconds = 0  # the keep-alive timeout ends, and the read timeout starts
        while data:
            data = self._parse_input(data)

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADER_COUNT or (
            self._head_bytes > MAX_HEAD_BYTES  # an upper bound, since it counts the whole of the current read
            and len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES
        ):
            raise _create_head_size_problem()
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise Problem("invalid_request", f"More than {MAX_PIPELINED_REQUESTS} requests are pipelined.")
        if self.parser.should_upgrade():
            return  # the parser stops here, and `_handle_upgrade` continues
        super().on_headers_complete()
        cycle = self.cycle
        self.headers = []  # for trailers, which must not be added to the request's headers
        self._is_reading_body = self._has_parsed_content = True
        self._read_wait_seconds = self._progress_bytes = 0
        if not self.pipeline:
            self._active_cycle = cycle
        if not cycle.keep_alive:
            cycle.transport = TransportProxy(self.transport, self._close_after_response)  # type: ignore[assignment]
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            cycle.transport = WriteCoalescingTransport(cycle)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._has_parsed_content = True
        self._record_progress(len(body))
        if self.cycle.response_complete:
            self._record_discarded(len(body))
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_reading_body:
            self._is_reading_body, self._has_parsed_content = False, True
            self._read_wait_seconds = self._discarded_bytes = 0
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def on_response_complete(self) -> None:
        """Start the next pipelined request. Unlike uvicorn's method, start no keep-alive timer per request."""
        if self._active_cycle:
            self._active_cycle.body = bytearray()  # frees the unread body of a rejected request
        self._active_cycle = None
        if self._is_lingering or self.transport.is_closing():
            return
        if self.pipeline:
            self._active_cycle, application = self.pipeline.pop()
            self._start_asgi_task(self._active_cycle, application)
        elif self._is_discarding:
            self._start_lingering_close()
        self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._write_progress.record_drain()
        super().resume_writing()

    def check_timeouts(self, timeouts: Timeouts) -> None:
        buffer_size = self.transport.get_write_buffer_size()
        stalled_seconds = self._write_progress.measure_stall(buffer_size)
        if buffer_size:
            is_stream = self._active_cycle and self._active_cycle.chunked_encoding
            if stalled_seconds > (timeouts.stream_write_seconds if is_stream else timeouts.write_seconds):
                self.transport.abort()
        elif self._is_waiting_for_input():
            self._read_wait_seconds += CHECK_INTERVAL_SECONDS
            self._check_read_timeout(timeouts)

    def interrupt_response(self, problem: Problem) -> None:
        """Close the connection, with `problem` as the response if the active request's has not started."""
        if self._active_cycle and not self._active_cycle.response_started:
            self._write_problem(problem)
        self._disconnect_active_cycle()
        self.transport.close()

    def _parse_input(self, data: bytes) -> bytes:
        """Parse `data`, and return any input that has to be parsed again."""
        self._head_bytes += len(data)
        self._has_parsed_content = False
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._handle_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__  # what a callback raised
            syntax_problem = Problem("invalid_request", "The request is not valid HTTP/1.1.")
            self._refuse_request(cause if isinstance(cause, Problem) else syntax_problem)
        else:
            if self._has_parsed_content:
                self._head_bytes = 0
            if self._head_bytes > MAX_HEAD_BYTES or (self.headers and len(self.headers) > MAX_HEADER_COUNT):
                self._refuse_request(_create_head_size_problem())
        return b""

    def _is_waiting_for_input(self) -> bool:
        """Return whether a read timeout applies.

        None does while the client waits for the relay: a call has its own deadline.
        """
        cycle = self._active_cycle
        if cycle is None:
            return True
        is_uploading = self._is_reading_body and cycle is self.cycle
        return is_uploading and not (self.flow.read_paused or cycle.waiting_for_100_continue)

    def _check_read_timeout(self, timeouts: Timeouts) -> None:
        if self._is_lingering:
            timeout_seconds, detail = min(LINGER_SECONDS, timeouts.read_seconds), None
        elif self._is_reading_body:
            timeout_seconds, detail = (
                timeouts.read_seconds,
                f"Less than {MIN_BODY_PROGRESS_BYTES // 1024} KiB of the body arrived",
            )
        elif self._head_bytes:
            timeout_seconds, detail = timeouts.read_seconds, "The request line and headers did not arrive"
        else:
            timeout_seconds, detail = timeouts.keep_alive_seconds if self.cycle else timeouts.read_seconds, None
        if self._read_wait_seconds <= timeout_seconds:
            return
        if detail:
            self._refuse_request(
                Problem("request_timeout", f"{detail} within {timeout_seconds:g} s. Send the request again.")
            )
        else:
            self.transport.close()

    def _record_progress(self, byte_count: int) -> None:
        self._progress_bytes += byte_count
        if self._progress_bytes >= MIN_BODY_PROGRESS_BYTES:
            self._read_wait_seconds = self._progress_bytes = 0

    def _record_discarded(self, byte_count: int) -> None:
        self._discarded_bytes += byte_count
        if self._discarded_bytes > MAX_DISCARDED_BYTES:
            self.transport.abort()

    def _handle_upgrade(self, remaining_data: bytes) -> bytes:
        """Upgrade to a WebSocket, or return the request without its Upgrade header, to be parsed again.

        httptools skips the body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do.
        """
        if self.parser.get_method() == b"CONNECT":
            self._refuse_request(Problem("invalid_request", "The relay is not a proxy, and does not accept CONNECT."))
        elif not self._should_upgrade():
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s:%s" % (name, value) for name, value in self.headers if name != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn configures its own
            self._head_bytes = 0
            return b"\r\n".join([*lines, b"", remaining_data])
        elif self._active_cycle:
            self._refuse_request(Problem("invalid_request", "A WebSocket handshake cannot be pipelined."))
        else:
            self.scope["method"] = self.parser.get_method().decode("ascii")
            self.handle_websocket_upgrade()
        return b""

    def _refuse_connection(self, limit: int) -> None:
        """Send a 503 and close immediately. A lingering close would hold the file descriptor."""
        detail = f"The relay is at its limit of {limit} connections."
        if (now := time.monotonic()) >= HttpProtocol._next_warning_at:
            HttpProtocol._next_warning_at = now + LOG_INTERVAL_SECONDS
            logger.warning("%s To accept more, raise its limit on open files.", detail)
        self._write_problem(Problem("unavailable", f"{detail} It is safe to try again."))
        self.transport.close()

    def _refuse_request(self, problem: Problem) -> None:
        """Refuse the request that is being read, and parse no more input.

        If it is pipelined, the earlier requests get their responses, and the connection closes without one for it.
        """
        has_response = False
        if self._is_reading_body and self.pipeline:
            self.pipeline.popleft()
        elif self._is_reading_body:
            has_response = self.cycle.response_started
            self._disconnect_active_cycle()
        self._is_discarding, self._is_reading_body = True, False
        self.parser = httptools.HttpRequestParser(self)  # frees a partial header
        self.url, self.headers, self.scope = b"", [], None  # type: ignore[assignment]
        if self._active_cycle is None and not self.transport.is_closing():
            if not has_response:
                self._write_problem(problem)
            self._start_lingering_close()

    def _write_problem(self, problem: Problem) -> None:
        response = ApiResponse.from_problem(problem, secrets.token_hex(16))
        headers = [*self.server_state.default_headers, *response.headers, (b"connection", b"close")]
        self.transport.writelines(
            [STATUS_LINE[response.status], *(b"%s: %s\r\n" % header for header in headers), b"\r\n", response.body]
        )

    def _disconnect_active_cycle(self) -> None:
        if cycle := self._active_cycle:
            self._active_cycle = None
            cycle.disconnected, cycle.waiting_for_100_continue, cycle.body = True, False, bytearray()
            cycle.message_event.set()

    def _close_after_response(self) -> None:
        if self._is_reading_body and not self.transport.is_closing():
            self._start_lingering_close()
        else:
            self.transport.close()

    def _start_lingering_close(self) -> None:
        """Close the sending side only, as RFC 9112, section 9.6 recommends."""
        self._is_discarding = self._is_lingering = True
        self._read_wait_seconds = self._progress_bytes = 0
        self.flow.resume_reading()
        self.transport.write_eof()


def _create_head_size_problem() -> Problem:
    limits = f"{MAX_HEAD_BYTES // 1024} KiB or {MAX_HEADER_COUNT} fields"
    return Problem("headers_too_large", f"The request line and headers, or the trailers, exceed {limits}.")
