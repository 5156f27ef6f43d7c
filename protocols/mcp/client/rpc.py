"""Sends one JSON-RPC message to an MCP server, and reads its JSON or SSE response."""

import asyncio
import re
from contextlib import aclosing, suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from agent_reach.dispatch.outcome import GATEWAY_ERROR_STATUSES, Outcome, classify_http_status
from agent_reach.wire.sse import BodyTooLargeError
from protocols import jsonrpc
from protocols.mcp import wire
from protocols.mcp.client.http_clients import McpHttpClient
from protocols.mcp.client.session_cache import NegotiatedSession
from protocols.transport_errors import TRANSPORT_ERRORS, classify_transport_error
from routing.transports import agent_protocol
from routing.transports.agent_protocol import MAX_ERROR_BYTES, get_retry_after_seconds
from routing.transports.http_client import HttpClientResponse, ProtocolError
from toolbox.adapters.base import UpstreamError

T = TypeVar("T")

SERVER_ERROR_CODES = (jsonrpc.INTERNAL_ERROR, 0)  # the official Python server uses 0 for a handler's exception
STREAM_DRAIN_TIMEOUT_SECONDS = 0.02  # if the stream ends this soon after the result, its connection is reusable
MISCONFIGURATION_REASONS = agent_protocol.MISCONFIGURATION_REASONS | {401: "the token is invalid or missing"}
# Many servers return 400 for an unknown session, although the specification requires 404. These messages come from the
# official SDKs' transports, which send them before looking up any tool.
TRANSPORT_REJECTION_PATTERN = re.compile(
    "Bad Request: (No valid session ID|Missing session ID|Mcp-Session-Id header is required|Server not initialized"
    "|Unsupported protocol version)"
)
# A message that matches only this broader pattern may come from a tool that has run.
SESSION_ERROR_PATTERN = re.compile("session|not initialized|protocol.?version", re.I)

_request_ids = count(1)  # unique in the process, and so in every session


class RpcResponse(NamedTuple):
    """A server's response to one request. `status` is the HTTP status."""

    status: int
    result: Raw = jsonrpc.ABSENT
    error: jsonrpc.ErrorObject | None = None
    session_id: str = ""
    is_session_suspect: bool = False  # the request's session may no longer be valid
    is_session_rejected: bool = False  # the server refused the session without processing the request
    retry_after_seconds: float | None = None

    def decode_result(self, result_type: type[T]) -> T:
        """Decode the result, or raise `UpstreamError`, which is logged and so omits the server's text."""
        if not self.result:
            outcome, reason = self.classify_failure()
            # The relay built this request, so a rejection is not the caller's fault.
            raise UpstreamError(reason, Outcome.ERROR if outcome is Outcome.REJECTED else outcome)
        try:
            return msgspec.json.decode(self.result, type=result_type)
        except msgspec.ValidationError:
            raise UpstreamError("the result does not match the MCP schema", Outcome.INVALID_RESULT) from None

    def classify_failure(self) -> tuple[Outcome, str]:
        """Return the outcome and reason of a response that has no result. REJECTED means that the request was bad."""
        outcome, reason = classify_http_status(self.status, MISCONFIGURATION_REASONS)
        if outcome in (Outcome.THROTTLED, Outcome.MISADDRESSED):
            return outcome, reason
        if self.error:
            reason = f"returned JSON-RPC error {self.error.code}"
        has_server_error_code = self.error is not None and self.error.code in SERVER_ERROR_CODES
        is_server_fault = outcome is Outcome.ERROR or has_server_error_code or self.is_session_suspect
        return Outcome.ERROR if is_server_fault else Outcome.REJECTED, reason

    @property
    def is_from_origin_server(self) -> bool:
        """Whether the response came from the MCP server itself, not from a gateway in front of it."""
        return self.status not in GATEWAY_ERROR_STATUSES


def allocate_request_id() -> int:
    return next(_request_ids)


async def send_request(
    client: McpHttpClient,
    session: NegotiatedSession,
    method: str,
    params: dict[str, Any],
    headers: dict[str, str] | None = None,
    request_id: int = 0,
) -> RpcResponse:
    """Send one request in `session`, and return its response. Raises `UpstreamError`."""
    request_id, headers = request_id or allocate_request_id(), session.build_headers() | (headers or {})
    if session.version == wire.STATELESS_VERSION:
        protocol_meta = {
            wire.PROTOCOL_VERSION_META_KEY: wire.STATELESS_VERSION,
            wire.CLIENT_CAPABILITIES_META_KEY: {},
            wire.CLIENT_INFO_META_KEY: wire.RELAY_INFO,
        }
        params = params | {"_meta": params.get("_meta", {}) | protocol_meta}
        headers["Mcp-Method"] = method
    body = jsonrpc.encode_request(method, params, request_id)
    try:
        connection, response = await client.send_post(headers, body, is_tool_call=method == "tools/call")
        try:
            if 200 <= response.status < 300:
                return await _read_response(client, session, response, request_id)
            return await _read_error_response(session, response, request_id)
        finally:
            connection.close()
    except TRANSPORT_ERRORS as error:
        outcome, reason = classify_transport_error(error)
        raise UpstreamError(reason, outcome) from None


async def send_one_way(client: McpHttpClient, session: NegotiatedSession, message: bytes) -> None:
    """Send a notification or response, ignoring errors: any request that depends on it fails with its own reason."""
    with suppress(ProtocolError, UpstreamError):
        connection, _ = await client.send_post(session.build_headers(), message, is_tool_call=False)
        connection.close()


async def _read_response(
    client: McpHttpClient, session: NegotiatedSession, response: HttpClientResponse, request_id: int
) -> RpcResponse:
    async with aclosing(jsonrpc.iter_messages(response)) as messages:
        async for message in messages:
            if message.method is None and (message.id == request_id or (message.error and message.id is None)):
                break
            if message.method and message.id is not None:
                await send_one_way(client, session, _encode_response_to_server(message))
            elif message.method == "notifications/progress":
                await client.forward_progress(message.params)
        else:
            raise ProtocolError("the response ended with no result")
    if not response.content.is_eof():
        with suppress(TimeoutError, ProtocolError, BodyTooLargeError):
            async with asyncio.timeout(STREAM_DRAIN_TIMEOUT_SECONDS):
                await response.read(MAX_ERROR_BYTES)
    return RpcResponse(response.status, message.result, message.error, response.headers.get("Mcp-Session-Id", ""))


def _encode_response_to_server(message: jsonrpc.ServerMessage) -> bytes:
    """Answer a server's `ping`, and reject its other requests, so that it does not wait until the deadline."""
    if message.method == "ping":
        return msgspec.json.encode(jsonrpc.build_success_response(message.id, {}))
    error = jsonrpc.JsonRpcError(jsonrpc.METHOD_NOT_FOUND, "The relay does not forward server requests to callers.")
    return msgspec.json.encode(error.to_response(message.id))


async def _read_error_response(
    session: NegotiatedSession, response: HttpClientResponse, request_id: int
) -> RpcResponse:
    status, body, message = response.status, b"", None
    with suppress(*TRANSPORT_ERRORS):
        message = jsonrpc.parse_message(body := await response.read(MAX_ERROR_BYTES))
    error = message.error if message else None
    # A tool's errors echo the request id. A transport's rarely do.
    has_request_id = message is not None and message.id == request_id
    error_text = (error.message if error else body.decode(errors="replace")) if status == 400 else ""
    is_session_rejected = (
        (status == 404 and bool(session.session_id))
        or (status == 400 and error is not None and error.code == wire.UNSUPPORTED_VERSION)
        or (not has_request_id and bool(TRANSPORT_REJECTION_PATTERN.match(error_text)))
    )
    is_session_suspect = is_session_rejected or bool(
        (session.session_id or not has_request_id) and SESSION_ERROR_PATTERN.search(error_text)
    )
    retry_after_seconds = get_retry_after_seconds(status, response.headers)
    return RpcResponse(
        status,
        error=error,
        is_session_suspect=is_session_suspect,
        is_session_rejected=is_session_rejected,
        retry_after_seconds=retry_after_seconds,
    )
