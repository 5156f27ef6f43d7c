"""Pooled HTTP/1.1 connections to the relays: plain sockets, with llhttp as the response parser.

A socket is not bound to a thread or event loop, so all callers share one pool and do their own I/O. Two libraries were
measured instead:

- urllib3 2.8 took four times the CPU time per blocking call (258 against 65 microseconds). Its exceptions do not tell
  whether a request was sent: a timeout or a reset raises the same class in the TLS handshake as after the request.
  Async callers would also need a second client.
- Handing each call to an async HTTP client on a dedicated loop took three times as long, and used twice the memory.
"""

import asyncio
import atexit
import select
import socket
import ssl
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from httptools import HttpParserError, HttpResponseParser

from agent_reach.concurrency import fork
from agent_reach.concurrency.sync_bridge import resolve_future
from agent_reach.concurrency.thread_pool import run_in_thread
from agent_reach.wire.types import MAX_BODY_BYTES

T = TypeVar("T")

MAX_IDLE_SECONDS = 30  # well below the relay's keep-alive timeout, so that it never closes a socket during reuse
CONNECT_TIMEOUT_SECONDS = 3  # for each resolved address of a host name
STALL_TIMEOUT_SECONDS = 30  # for one read or write, regardless of the deadline
MAX_HEADER_BYTES = 64 * 1024  # also limits trailers, interim responses and the size of one read
MAX_RESPONSE_BYTES = 4 * MAX_BODY_BYTES  # a result or a page of messages is wrapped in an envelope
MAX_UNSENT_BYTES = 64 * 1024
WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Origin(NamedTuple):
    host: str
    port: int
    tls: bool


_idle_sockets: defaultdict[Origin, deque[tuple[socket.socket, float]]] = defaultdict(deque)


class HttpConnection:
    """A socket checked out of the pool for one request and its response. The `on_*` methods are parser callbacks.

    I/O raises TimeoutError at `deadline` or after `STALL_TIMEOUT_SECONDS` without progress, and OSError otherwise.
    """

    def __init__(self, origin: Origin, sock: socket.socket, deadline: float, *, blocking: bool) -> None:
        self.deadline = deadline
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self._origin, self._socket, self._blocking = origin, sock, blocking
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._is_sent = self._is_complete = self._is_reusable = False
        self._remaining_header_bytes = MAX_HEADER_BYTES
        self._unread_bytes = 0

    @classmethod
    async def acquire(
        cls, origin: Origin, connect_timeout_seconds: float, deadline: float, *, blocking: bool
    ) -> "HttpConnection":
        """Reuse an idle socket to `origin`, or connect a new one. If this raises, nothing was sent."""
        if not (sock := _pop_idle_socket(origin)):
            # A socket timeout does not cover DNS resolution, and restarts for each address.
            connect = partial(_connect_socket, origin, connect_timeout_seconds)
            sock = await run_in_thread(connect, origin, time.monotonic() + connect_timeout_seconds, blocking=blocking)
        return cls(origin, sock, deadline, blocking=blocking)

    async def send_request(self, request: bytes) -> None:
        unsent_data = memoryview(request)
        with suppress(ConnectionError, ssl.SSLEOFError):  # the relay may respond before it has read the body
            while unsent_data:
                sent_bytes = await self._perform_io(self._socket.send, unsent_data)
                unsent_data = unsent_data[sent_bytes:]
        self._is_sent = not unsent_data

    async def read_headers(self) -> None:
        while not self.status:
            await self._receive_data()

    async def read_chunk(self) -> bytes:
        """Return the next bytes of the body, or `b""` at its end."""
        while not (self._chunks or self._is_complete):
            await self._receive_data()
        chunks, self._chunks, self._unread_bytes = self._chunks, [], 0
        return b"".join(chunks)

    async def read_body(self) -> bytes:
        while not self._is_complete:
            await self._receive_data()
        return b"".join(self._chunks)

    def close(self) -> None:
        """Return the socket to the pool if it is reusable, and otherwise close it."""
        self._parser = None  # break the reference cycle
        if self._is_sent and self._is_complete and self._is_reusable:
            _idle_sockets[self._origin].append((self._socket, time.monotonic()))
            return
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # disconnect even if a forked child holds a copy of the socket
        self._socket.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._is_reusable = status, self._parser.should_keep_alive()
            self._remaining_header_bytes = MAX_HEADER_BYTES

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._remaining_header_bytes = MAX_HEADER_BYTES

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)

    async def _receive_data(self) -> None:
        assert self._parser
        if not self._remaining_header_bytes:
            raise ConnectionError(f"the response headers exceed {MAX_HEADER_BYTES // 2**10} KiB")
        if self._unread_bytes > MAX_RESPONSE_BYTES:
            raise ConnectionError(f"the response exceeds {MAX_RESPONSE_BYTES // 2**20} MiB")
        if data := await self._perform_io(self._socket.recv, self._remaining_header_bytes):
            self._remaining_header_bytes -= len(data)
            self._unread_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except HttpParserError:
                raise ConnectionError("the response is not valid HTTP") from None
        elif self.status and self.headers.keys().isdisjoint((b"content-length", b"transfer-encoding")):
            self._is_complete = True
        else:
            raise ConnectionError("closed before the response was complete")

    async def _perform_io(self, operation: Callable[[Any], T], argument: Any) -> T:
        """Return `operation(argument)`, retrying when the socket becomes ready if it would block."""
        deadline = min(self.deadline, time.monotonic() + STALL_TIMEOUT_SECONDS)
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if self._blocking:
                self._socket.settimeout(remaining_seconds)
            try:
                return operation(argument)
            except WOULD_BLOCK_ERRORS as error:
                is_sending = isinstance(argument, memoryview) and not isinstance(error, ssl.SSLWantReadError)
                wait_for_write = is_sending or isinstance(error, ssl.SSLWantWriteError)
            await _wait_for_socket(self._socket, wait_for_write, remaining_seconds)
        raise TimeoutError


async def _wait_for_socket(sock: socket.socket, wait_for_write: bool, timeout_seconds: float) -> None:
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    waiter = loop.create_future()
    try:
        (loop.add_writer if wait_for_write else loop.add_reader)(fd, resolve_future, waiter)
    except NotImplementedError:  # the proactor loop, which is the default on Windows
        read_fds, write_fds = ([], [fd]) if wait_for_write else ([fd], [])
        await run_in_thread(partial(select.select, read_fds, write_fds, [], min(timeout_seconds, 1)))
        return
    timer = loop.call_later(timeout_seconds, resolve_future, waiter)
    try:
        await waiter
    finally:
        timer.cancel()
        (loop.remove_writer if wait_for_write else loop.remove_reader)(fd)


def limit_unsent_bytes(sock: socket.socket) -> None:
    """Cap the kernel's queue of unsent data at `MAX_UNSENT_BYTES`.

    By default it holds megabytes, and a stall timeout sees no progress until a third of it has been sent.
    """
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # unavailable on Windows
        with suppress(OSError):  # unsupported by some sandboxed kernels
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)


def _connect_socket(origin: Origin, connect_timeout_seconds: float) -> socket.socket:
    sock = socket.create_connection((origin.host, origin.port), min(connect_timeout_seconds, CONNECT_TIMEOUT_SECONDS))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    limit_unsent_bytes(sock)
    if origin.tls:
        sock = _get_ssl_context().wrap_socket(sock, server_hostname=origin.host)
    sock.setblocking(False)
    return sock


def _pop_idle_socket(origin: Origin) -> socket.socket | None:
    """Return the most recently used live socket to `origin`, or None. Close expired and disconnected ones."""
    idle_sockets, now = _idle_sockets[origin], time.monotonic()
    with suppress(IndexError):  # the pool is empty, possibly because another thread took the last socket
        while now - idle_sockets[0][1] > MAX_IDLE_SECONDS:
            idle_sockets.popleft()[0].close()
        while True:
            sock, _ = idle_sockets.pop()
            try:
                sock.setblocking(False)
                sock.recv(1)
            except WOULD_BLOCK_ERRORS:  # any other outcome means that the relay closed the connection
                return sock
            except OSError:
                pass
            sock.close()
    return None


@cache
def _get_ssl_context() -> ssl.SSLContext:
    return ssl.create_default_context()


@atexit.register
@fork.register_reset_hook
def _close_idle_sockets() -> None:
    for idle_sockets in list(_idle_sockets.values()):
        while idle_sockets:
            idle_sockets.pop()[0].close()
