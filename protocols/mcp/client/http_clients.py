"""HTTP clients for upstream MCP servers. Every connection passes the relay's SSRF check."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import msgspec
from msgspec import Raw

from protocols.mcp.client.session_cache import SessionCache
from protocols.mcp.wire import ProgressParams
from reach_common.redaction import TextKind, redact_secrets
from reach_common.secret_forms import Secrets, collect_endpoint_secrets
from routing.transports.http_client import HttpClient, HttpClientResponse, HttpConnection
from toolbox.adapters.base import AuthParameter, ToolAttempt
from toolbox.adapters.http_client import HttpRequest, add_auth_parameter

CleanupRequest = Callable[["McpHttpClient"], Coroutine[Any, Any, None]]

DEFAULT_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
    "User-Agent": "Agent-Reach",
}
CONNECT_TIMEOUT_SECONDS = 5
CLEANUP_TIMEOUT_SECONDS = 2

# Set while an inbound MCP caller has requested progress notifications for its call.
progress_listener: ContextVar[Callable[[ProgressParams], Awaitable[None]] | None] = ContextVar("progress", default=None)


class McpHttpClient:
    """Sends HTTP requests to one MCP server.

    Only clients with equal `session_key` share a session, so a server's state for one API key is never visible to
    another.
    """

    session_key: Hashable

    def __init__(self, url: str, token: str | None, session_cache: SessionCache) -> None:
        self.url, self._token, self.session_cache = url, token, session_cache
        self._headers = DEFAULT_HEADERS | ({"Authorization": f"Bearer {token}"} if token else {})

    @property
    def secrets(self) -> Secrets:
        return collect_endpoint_secrets(self._token, self.url)

    async def send_post(
        self, headers: dict[str, str], body: bytes, *, is_tool_call: bool
    ) -> tuple[HttpConnection, HttpClientResponse]:
        """Send `body`, and return the connection and the response. The caller must close the connection."""
        raise NotImplementedError

    async def forward_progress(self, params: Raw) -> None:
        """Forward a progress notification to the caller, if it requested progress."""

    def mark_declined(self) -> None:
        """Record that the server refused the request without processing it."""

    def start_cleanup(self, send_request: CleanupRequest) -> None:
        """If the call may be running at the server, run `send_request` in the background with a detached client."""


class DiscoveryHttpClient(McpHttpClient):
    """The client for registration and health checks. `send_post` may raise `ConnectError`."""

    def __init__(self, url: str, token: str | None, session_cache: SessionCache, http_client: HttpClient) -> None:
        super().__init__(url, token, session_cache)
        self.session_key, self._http_client = (url, token), http_client

    async def send_post(
        self, headers: dict[str, str], body: bytes, *, is_tool_call: bool
    ) -> tuple[HttpConnection, HttpClientResponse]:
        connection = await self._http_client.connect(self.url, CONNECT_TIMEOUT_SECONDS)
        try:
            return connection, await connection.send("POST", self._headers | headers, body)
        except BaseException:
            connection.close()
            raise


class CallHttpClient(McpHttpClient):
    """The client for one attempt at a tool call. It applies the tool's credential and tracks `delivered`."""

    def __init__(self, url: str, token: str | None, tool_attempt: ToolAttempt) -> None:
        super().__init__(url, token, tool_attempt.get_dependency(SessionCache))
        credential_name = tool_attempt.credential.name if tool_attempt.credential else None
        self.session_key = url, token, credential_name, tool_attempt.call.caller.name
        self.tool_attempt = tool_attempt
        self._headers |= {"traceparent": tool_attempt.traceparent, "Reach-Hops": str(tool_attempt.call.hops + 1)}

    @classmethod
    def for_replica(cls, tool_attempt: ToolAttempt) -> "CallHttpClient":
        return cls(tool_attempt.host.endpoint.url, tool_attempt.host.token, tool_attempt)

    async def send_post(
        self, headers: dict[str, str], body: bytes, *, is_tool_call: bool
    ) -> tuple[HttpConnection, HttpClientResponse]:
        tool_attempt, headers = self.tool_attempt, self._headers | headers
        if not is_tool_call:  # use a copy, so that this request cannot change whether the call was delivered
            tool_attempt = tool_attempt.with_timeout(tool_attempt.remaining_seconds)
        connections: list[HttpConnection] = []  # two if an OAuth token is renewed

        async def send_once(auth_parameter: AuthParameter | None) -> HttpClientResponse:
            connections.append(connection := await tool_attempt.open_connection(self.url))
            tool_attempt.mark_sent()
            if auth_parameter is None:
                return await connection.send("POST", headers, body)
            request = add_auth_parameter(HttpRequest.from_url("POST", self.url, headers), auth_parameter)
            return await connection.send("POST", dict(request.headers), body, request.target)

        try:
            response = await send_once(auth_parameter := await tool_attempt.get_auth_parameter())
            if response.status == 401 and (new_token := await tool_attempt.renew_auth_parameter(auth_parameter)):
                response = await send_once(new_token)
            return connections.pop(), response
        finally:
            for connection in connections:
                connection.close()

    async def forward_progress(self, params: Raw) -> None:
        if listener := progress_listener.get():
            with suppress(ValueError, msgspec.DecodeError):
                redacted_params = redact_secrets(params, self.tool_attempt.secrets, TextKind.RESULT)
                await listener(msgspec.json.decode(redacted_params, type=ProgressParams))

    def mark_declined(self) -> None:
        self.tool_attempt.attempt.mark_declined()

    def start_cleanup(self, send_request: CleanupRequest) -> None:
        if self.tool_attempt.attempt.delivered != "no":
            client = CallHttpClient(self.url, self._token, self.tool_attempt.with_timeout(CLEANUP_TIMEOUT_SECONDS))
            self.tool_attempt.context.connector.cleanup_tasks.start(send_request(client))
