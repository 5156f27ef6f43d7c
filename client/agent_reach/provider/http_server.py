"""Serves a handler over HTTP, with a health check."""

import asyncio
import hmac
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web
from yarl import URL

from agent_reach.call_context import Call
from agent_reach.errors import InvalidRequest
from agent_reach.handlers.handler import Handler
from agent_reach.provider.http_timeouts import MonitoredConnection, TimeoutServer
from agent_reach.provider.responses import NOT_DELIVERED_HEADERS, SSE_HEADERS, serve_call
from agent_reach.wire.types import MAX_BODY_BYTES

LOOPBACK_ADDRESSES = {"127.0.0.1": "127.0.0.1", "localhost": "127.0.0.1", "::1": "::1"}
MAX_HEADER_COUNT = 100
MAX_HEADER_LINE_BYTES = 8190


class HandlerHttpServer:
    """Treats any POST as a call and any other request as a health check, so a reverse proxy may rewrite the path."""

    def __init__(self, handler: Handler, auth_token: str) -> None:
        self.last_call_at = float("-inf")
        self._handler = handler
        self._authorization = f"Bearer {auth_token}".encode()
        self._is_accepting = True
        self._server = TimeoutServer(
            self._handle_request,
            access_log=None,
            handler_cancellation=True,
            request_factory=_create_request,
            max_headers=MAX_HEADER_COUNT,
            max_line_size=MAX_HEADER_LINE_BYTES,
            max_field_size=MAX_HEADER_LINE_BYTES,
            auto_decompress=False,
        )
        self._runner = web.ServerRunner(self._server, shutdown_timeout=1)

    async def start(self, relay_urls: Sequence[str], advertise_host: str | None, port: int) -> URL:
        """Start listening, and return the origin at which the relay reaches this server."""
        host = advertise_host or await _detect_local_address(relay_urls)
        bind_host = LOOPBACK_ADDRESSES.get(host, "::" if ":" in host else "0.0.0.0") if advertise_host else host
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, bind_host, port, backlog=1024).start()
        except OSError as error:
            detail = f"Cannot listen on {bind_host} with port={port}: {error}"
            raise InvalidRequest(detail, "invalid_request") from None
        return URL.build(scheme="http", host=host, port=self._runner.addresses[0][1])

    async def stop_accepting(self) -> None:
        """Decline further calls, so that the relay sends them elsewhere. Health checks still pass."""
        self._is_accepting = False

    async def stop(self) -> None:
        """Close the port and every connection, which cancels any call that is still in flight."""
        for site in self._runner.sites:
            await site.stop()
        self._server.abort_connections()
        await self._runner.cleanup()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method != "POST":
            return _disable_keep_alive(web.json_response({"status": "ok"}))
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(authorization, self._authorization):
            return _disable_keep_alive(web.Response(status=401, headers=NOT_DELIVERED_HEADERS))
        connection = self._server.open_connections.get(request.protocol)
        if not (connection and self._is_accepting):
            return _disable_keep_alive(web.Response(status=503, headers=NOT_DELIVERED_HEADERS))
        self.last_call_at = time.monotonic()
        # So that a drain also waits for the request and response I/O.
        call = self._handler.active_calls[connection] = Call.from_headers(request.headers)
        connection.mark_call_started(request.content)
        try:
            return await self._handle_call(request, call, connection)
        except ConnectionError:
            raise asyncio.CancelledError from None
        finally:
            connection.mark_call_finished()
            del self._handler.active_calls[connection]

    async def _handle_call(
        self, request: web.BaseRequest, call: Call, connection: MonitoredConnection
    ) -> web.StreamResponse:
        response: web.StreamResponse | None = None

        async def send_events(events: bytes) -> None:
            nonlocal response
            connection.mark_progress()
            try:
                if response is None:
                    response = web.StreamResponse(headers=SSE_HEADERS)
                    await response.prepare(request)
                await response.write(events)
            except ConnectionError:  # `serve_call` would log it as a handler failure
                raise asyncio.CancelledError from None

        status, headers, body = await serve_call(self._handler, await request.read(), call, send_events)
        if response is None:
            response = web.Response(status=status, headers=headers, body=body)
            await response.prepare(request)
        else:
            await send_events(body)
        await response.write_eof()
        return response


def _disable_keep_alive(response: web.Response) -> web.Response:
    """Close the connection after `response`, so that only an authenticated peer can hold one open."""
    response.force_close()
    return response


def _create_request(*args: Any, **kwargs: Any) -> web.BaseRequest:
    kwargs.update(loop=asyncio.get_running_loop(), client_max_size=MAX_BODY_BYTES + 1)
    return web.BaseRequest(*args, **kwargs)


async def _detect_local_address(relay_urls: Sequence[str]) -> str:
    """Return the source IP address that this host uses to reach a relay."""
    for relay_url in map(URL, relay_urls):
        with suppress(OSError):
            address_infos = await asyncio.get_running_loop().getaddrinfo(
                relay_url.raw_host, relay_url.port, type=socket.SOCK_DGRAM
            )
            family, socket_type, _, _, address = min(address_infos, key=lambda info: info[0] != socket.AF_INET)
            with socket.socket(family, socket_type) as probe:
                probe.connect(address)  # for UDP this only selects a route, and sends nothing
                return str(probe.getsockname()[0])
    raise OSError(f"No network route to {', '.join(relay_urls)}.")
