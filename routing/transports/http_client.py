"""The HTTP client for outbound requests. It applies the SSRF check to every address that it connects to.

It uses aiohttp's connection pool, resolver, TLS and parser, but not ClientSession. A session adds cookies, redirects
and automatic retries, which a relay must not have, and doubles the cost of a call. The lower level also shows whether a
connection was established before an error, which failover depends on.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from agent_reach.wire.sse import BodyTooLargeError
from reach_common import garbage_collection
from reach_common.http import ssrf

# Below the shortest keep-alive timeout of common servers (gunicorn's 2 s). If an agent closes a connection just as it
# is reused, the call must be treated as possibly delivered.
KEEPALIVE_SECONDS = 1.5
READ_BUFFER_BYTES = 64 * 1024
MAX_HEADER_BYTES = 64 * 1024  # a Link or Content-Security-Policy header can exceed aiohttp's default of 8 KB
MAX_EXTRA_RESPONSES = 32  # interim (1xx) responses before the final one, or unsolicited ones after it
LOCAL_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ConnectError(Exception):
    """No connection was established, so nothing was sent.

    `timed_out` and `is_local` mark the cases that may not be the endpoint's fault.
    """

    def __init__(self, reason: str, *, timed_out: bool = False, is_local: bool = False) -> None:
        super().__init__(reason)
        self.timed_out, self.is_local = timed_out, is_local


class ProtocolError(Exception):
    """The request may have been delivered, but no complete response was received."""


class HttpClientResponse(NamedTuple):
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader
    unframed_protocol: ResponseHandler | None  # set if only closing the connection ends the body

    async def read_chunk(self) -> bytes:
        """Return the next bytes of the body, or empty bytes at its end."""
        try:
            chunk = await self.content.readany()
            # aiohttp ends an unframed body normally even after a connection reset, so check for one here.
            if not chunk and self.unframed_protocol is not None:
                connection_error = self.unframed_protocol.exception()
                if isinstance(connection_error, OSError):
                    raise connection_error
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise ProtocolError("connection lost while reading the response body") from error
        return chunk

    async def read(self, max_bytes: int) -> bytes:
        if int(self.headers.get("Content-Length", 0)) > max_bytes:
            raise BodyTooLargeError
        chunks, size_bytes = [], 0
        while chunk := await self.read_chunk():
            chunks.append(chunk)
            size_bytes += len(chunk)
            if size_bytes > max_bytes:
                raise BodyTooLargeError
            if self.unframed_protocol is None and self.content.at_eof():
                break
        garbage_collection.record_body_size(size_bytes)
        return b"".join(chunks)


class HttpConnection:
    """A connection for one request. It returns to the pool only if the response was read completely."""

    __slots__ = ("_connection", "_request", "_response")

    def __init__(self, connection: Connection, request: aiohttp.ClientRequest) -> None:
        self._connection = connection
        self._request = request
        self._response: HttpClientResponse | None = None

    async def send(
        self, method: str, headers: Mapping[str, str], body: bytes | memoryview = b"", target: str = ""
    ) -> HttpClientResponse:
        """Send the request, and return when the headers arrive. `target` overrides the URL's path and query."""
        request, protocol = self._request, self._connection.protocol
        assert protocol is not None
        request_headers = CIMultiDict(headers)
        request_headers["Host"] = request.headers["Host"]
        if body or method not in ("GET", "HEAD"):
            request_headers["Content-Length"] = str(len(body))
        protocol.set_response_params(
            skip_payload=method == "HEAD",
            read_until_eof=True,
            read_bufsize=READ_BUFFER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        writer = StreamWriter(protocol, request.loop)
        try:
            await writer.write_headers(f"{method} {target or request.url.raw_path_qs} HTTP/1.1", request_headers)
            # Do not wait for the body to drain: an agent may respond with 413 and stop reading.
            await writer.write(body, drain=False)
            writer.send_headers()
            message, content = await protocol.read()
            interim_count = 0
            while 100 <= message.code < 200:
                if (interim_count := interim_count + 1) > MAX_EXTRA_RESPONSES:
                    raise ProtocolError(f"more than {MAX_EXTRA_RESPONSES} interim (1xx) responses")
                message, content = await protocol.read()
        except HttpProcessingError as error:
            raise ProtocolError("the response is not valid HTTP") from error
        except (aiohttp.ClientError, aiohttp.EofStream, OSError) as error:
            raise ProtocolError("connection closed before the response headers") from error
        is_framed = message.chunked or "Content-Length" in message.headers or message.code == 204
        if request_headers.get("Connection") == "close":  # the server may close without echoing the header
            protocol.force_close()
        self._response = HttpClientResponse(message.code, message.headers, content, None if is_framed else protocol)
        return self._response

    def close(self) -> None:
        transport = self._connection.transport
        if transport and transport.get_write_buffer_size():
            transport.abort()  # a graceful close would wait for an agent that is not reading
        elif self._response and self._response.content.is_eof():
            self._connection.release()
        self._connection.close()


class _GuardedResponseHandler(ResponseHandler):
    def data_received(self, data: bytes) -> None:
        """Abort after too many unread responses. aiohttp queues them without limit, even on an idle connection."""
        super().data_received(data)
        if len(self._buffer) > MAX_EXTRA_RESPONSES + 1 and self.transport:
            self.transport.abort()

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        """Propagate a parse error to the body's reader, which aiohttp leaves waiting after a malformed chunk."""
        super().set_exception(exc, *args, **kwargs)
        if isinstance(exc, HttpProcessingError) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(exc)


class HttpClient:
    """A connection pool that refuses `denied_networks`. Use it only on the event loop that created it."""

    def __init__(self, denied_networks: Sequence[ssrf.Network]) -> None:
        self.denied_networks = denied_networks
        self._connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEPALIVE_SECONDS, socket_factory=self._create_checked_socket
        )
        protocol_class: type[ResponseHandler] = _GuardedResponseHandler
        self._connector._factory = partial(protocol_class, loop=asyncio.get_running_loop())
        self._get_cached_request = lru_cache(maxsize=20_000)(self._make_request)

    async def connect(self, url: str, timeout_seconds: float) -> HttpConnection:
        try:
            request = self._get_cached_request(url)
            timeout = _get_connect_timeout(round(timeout_seconds * 100))
            return HttpConnection(await self._connector.connect(request, [], timeout), request)
        except TimeoutError as error:
            raise ConnectError(f"connect timeout after {timeout_seconds:.2g} s", timed_out=True) from error
        except aiohttp.ClientSSLError as error:
            raise ConnectError(f"TLS handshake failed ({error.__cause__})") from error
        except aiohttp.ClientConnectorDNSError as error:
            raise ConnectError(
                f"DNS lookup of {request.host} failed", is_local=error.errno in LOCAL_RESOURCE_ERRNOS
            ) from error
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            message = os.strerror(cause.errno).lower() if cause.errno else str(cause)
            raise ConnectError(message, is_local=cause.errno in LOCAL_RESOURCE_ERRNOS) from error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ConnectError(f"connection failed ({error})") from error

    async def close(self) -> None:
        await self._connector.close()

    def _make_request(self, url: str) -> aiohttp.ClientRequest:
        """Return the ClientRequest that tells aiohttp's connector where to connect. It is never sent."""
        return aiohttp.ClientRequest("GET", URL(url), loop=asyncio.get_running_loop())

    def _create_checked_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """Create a socket if `address` passes the SSRF check. aiohttp calls this for each resolved or literal IP."""
        family, socket_type, protocol, _, (host, *_) = address
        if rejection_reason := ssrf.get_address_rejection_reason(str(host), self.denied_networks):
            raise OSError(rejection_reason)
        return socket.socket(family, socket_type, protocol)


@lru_cache(maxsize=1024)
def _get_connect_timeout(centiseconds: int) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=centiseconds / 100)
