"""Negotiates the MCP version and session with a server, caches them, and renegotiates when the server drops them."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from agent_reach.dispatch.outcome import Outcome
from protocols import jsonrpc
from protocols.mcp import wire
from protocols.mcp.client import rpc
from protocols.mcp.client.http_clients import CLEANUP_TIMEOUT_SECONDS, McpHttpClient
from protocols.mcp.client.rpc import RpcResponse
from protocols.mcp.client.session_cache import NegotiatedSession
from toolbox.adapters.base import UpstreamError


async def send_request(
    client: McpHttpClient, method: str, params: dict[str, Any], headers: dict[str, str] | None = None
) -> RpcResponse:
    """Send a request in the cached session, and resend it once if the server refused it for a stale session.

    `headers` are sent only to a 2026-07-28 server. Raises `UpstreamError`.
    """
    session = await get_or_negotiate_session(client)
    response = await _send_in_session(client, session, method, params, headers)
    if not response.is_session_rejected:
        return response
    new_session = await get_or_negotiate_session(client)
    if new_session.build_headers() == session.build_headers():
        return response  # the session was not the cause: a tool may have relayed another server's error
    client.mark_declined()
    return await _send_in_session(client, new_session, method, params, headers)


async def get_or_negotiate_session(client: McpHttpClient) -> NegotiatedSession:
    """Return the cached session, or negotiate one that concurrent requests share."""
    cache, session_key = client.session_cache, client.session_key
    if session := cache.get_session(session_key):
        return session
    async with cache.get_negotiation_lock(session_key):
        if (session := cache.get_session(session_key)) is None:
            session = await _negotiate_session(client)
            cache.store_session(session_key, session)
        return session


async def _negotiate_session(client: McpHttpClient) -> NegotiatedSession:
    """Use `STATELESS_VERSION` if `server/discover` lists it, and otherwise the handshake."""
    try:
        response = await rpc.send_request(client, NegotiatedSession(wire.STATELESS_VERSION), "server/discover", {})
        result = response.decode_result(wire.DiscoverResult)
    except UpstreamError as error:
        if error.outcome in (Outcome.UNREACHABLE, Outcome.ABANDONED, Outcome.THROTTLED):
            raise
        result = wire.DiscoverResult([])
    if wire.STATELESS_VERSION not in result.supported_versions:
        return await _perform_handshake(client)
    server_name = result.meta.server.name if result.meta and result.meta.server else ""
    return NegotiatedSession(wire.STATELESS_VERSION, server_name=server_name)


async def _perform_handshake(client: McpHttpClient) -> NegotiatedSession:
    params = {"protocolVersion": wire.HANDSHAKE_VERSIONS[0], "capabilities": {}, "clientInfo": wire.RELAY_INFO}
    response = await rpc.send_request(client, NegotiatedSession(""), "initialize", params)
    result = response.decode_result(wire.InitializeResult)
    if result.protocol_version not in wire.HANDSHAKE_VERSIONS:
        version_range = f"{wire.HANDSHAKE_VERSIONS[-1]} to {wire.STATELESS_VERSION}"
        raise UpstreamError(f"the server supports no MCP version from {version_range}")
    if not (response.session_id.isascii() and response.session_id.isprintable()):
        raise UpstreamError("the Mcp-Session-Id header is not printable ASCII", Outcome.INVALID_RESULT)
    server_name = result.server_info.name if result.server_info else ""
    session = NegotiatedSession(result.protocol_version, response.session_id, server_name)
    await rpc.send_one_way(client, session, jsonrpc.encode_request("notifications/initialized", {}))
    return session


async def _send_in_session(
    client: McpHttpClient,
    session: NegotiatedSession,
    method: str,
    params: dict[str, Any],
    headers: dict[str, str] | None,
) -> RpcResponse:
    request_id = rpc.allocate_request_id()
    headers = headers if session.version == wire.STATELESS_VERSION else None
    try:
        response = await rpc.send_request(client, session, method, params, headers, request_id)
    except asyncio.CancelledError:
        if session.session_id:  # in a session, closing the connection does not cancel the request
            client.start_cleanup(partial(_send_cancellation, session, request_id))
        raise
    if response.status == 404 and response.is_session_rejected:  # the specification defines this as an expired session
        client.mark_declined()
    if response.is_session_suspect:
        client.session_cache.discard_session(client.session_key, session)
    return response


async def _send_cancellation(session: NegotiatedSession, request_id: int, client: McpHttpClient) -> None:
    notification = jsonrpc.encode_request("notifications/cancelled", {"requestId": request_id})
    with suppress(TimeoutError):
        async with asyncio.timeout(CLEANUP_TIMEOUT_SECONDS):
            await rpc.send_one_way(client, session, notification)
