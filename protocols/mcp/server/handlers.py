"""Connects the official SDK's server to the catalog and the dispatcher. Import it only as a `LazyModule`."""

import asyncio
import logging
from base64 import urlsafe_b64decode, urlsafe_b64encode
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import msgspec
from django.conf import settings
from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types import INVALID_PARAMS, CallToolRequestParams, PaginatedRequestParams, methods
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec import Raw
from sse_starlette.sse import AppStatus

from agent_reach.wire.types import MAX_BODY_BYTES, TRACEPARENT_PATTERN
from protocols.mcp import wire
from protocols.mcp.client.http_clients import progress_listener
from protocols.mcp.server import results
from protocols.mcp.server.catalog import PAYLOAD_ARGUMENT, CatalogEntry, ToolCatalog
from protocols.mcp.server.request_context import McpRequestContext
from protocols.mcp.server.session_managers import SessionManagers
from reach_common.errors import Problem, convert_to_problem, find_similar_names
from reach_common.http.asgi import ApiResponse
from registry.auth.key_cache import Caller
from registry.auth.revocation import build_revocation_error
from routing.call import Call
from routing.dispatcher import Dispatcher
from routing.idempotency.service import REPLAYED_HEADER

PAGE_SIZE = 200
CURSOR_PREFIX = b"after:"
REQUEST_CONTEXT_SCOPE_KEY = "agent_reach.request_context"

# For the one SDK callback that gets no request argument.
_current_request: ContextVar[McpRequestContext] = ContextVar("mcp_request")

logging.getLogger("mcp").setLevel(logging.WARNING)  # the SDK logs every request
# Otherwise sse_starlette closes all streams at shutdown, before their calls can finish.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


async def serve_request(session_managers: SessionManagers, request_context: McpRequestContext, body: bytes) -> None:
    """Pass the request to the SDK. Respond with SSE only if progress was requested, since JSON is faster."""
    api_request, pending_messages = request_context.view.api_request, [{"type": "http.request", "body": body}]

    async def receive_message() -> dict[str, Any]:
        """Return the body, then block. The relay's ASGI handler detects a disconnect and cancels the request."""
        return pending_messages.pop() if pending_messages else await asyncio.Future()

    manager = await session_managers.get_manager(request_context.is_progress_requested, _create_session_manager)
    _current_request.set(request_context)
    scope = api_request.scope | {REQUEST_CONTEXT_SCOPE_KEY: request_context}
    await manager.handle_request(scope, receive_message, api_request.send)


def _create_session_manager(is_streaming: bool) -> StreamableHTTPSessionManager:
    server = Server(
        wire.RELAY_INFO["name"],
        version=wire.RELAY_INFO["version"],
        on_list_tools=_list_tools,
        on_call_tool=_call_tool,
        get_tool_input_schema=_get_input_schema,
    )
    server.middleware.clear()  # the default middleware would trace each call a second time
    origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in settings.ALLOWED_HOSTS]
    security_settings = TransportSecuritySettings(
        validate_host=False, allowed_origins=[*origins, *(f"{origin}:*" for origin in origins)]
    )
    return StreamableHTTPSessionManager(
        server,
        json_response=not is_streaming,
        stateless=True,
        security_settings=security_settings,
        max_request_body_size=MAX_BODY_BYTES,
    )


def _get_input_schema(name: str) -> dict[str, Any] | None:
    """Return the tool's input schema only if it has header arguments, which the SDK checks against the request."""
    entry = _current_request.get().find_granted_entry(name)
    return entry.input_schema if entry and wire.has_header_arguments(entry.input_schema) else None


async def _list_tools(context: ServerRequestContext[Any], params: PaginatedRequestParams | None) -> Any:
    request_context, only_objects = _get_request_context(context), _requires_object_results(context)
    last_name = _decode_cursor(params.cursor if params else None)

    def build_page() -> dict[str, Any]:
        names = request_context.list_granted_names()
        remaining_names = names[bisect_right(names, last_name) :]
        page_names = remaining_names[:PAGE_SIZE]
        entries = filter(None, map(request_context.find_granted_entry, page_names))
        tools = [entry.to_mcp_tool(only_objects=only_objects) for entry in entries]
        page = {"resultType": "complete", "tools": tools, "ttlMs": 0, "cacheScope": "private"}
        if len(remaining_names) > PAGE_SIZE:
            page["nextCursor"] = urlsafe_b64encode(CURSOR_PREFIX + page_names[-1].encode()).decode()
        return page

    return await asyncio.to_thread(build_page)


def _decode_cursor(cursor: str | None) -> str:
    """Return the last tool name of the previous page. Any relay can resume from it, even after the catalog changes."""
    if not cursor:
        return ""
    with suppress(ValueError):
        if (decoded_cursor := urlsafe_b64decode(cursor)).startswith(CURSOR_PREFIX):
            return decoded_cursor.removeprefix(CURSOR_PREFIX).decode()
    raise MCPError(INVALID_PARAMS, "Invalid cursor. List the tools again without a cursor.")


async def _call_tool(context: ServerRequestContext[Any], params: CallToolRequestParams) -> Any:
    request_context = _get_request_context(context)
    view, entry = request_context.view, request_context.find_granted_entry(params.name)
    if entry is None:
        name = params.name[:100]
        suggestions = find_similar_names(name, request_context.list_granted_names())
        hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
        raise MCPError(INVALID_PARAMS, f"This API key has no tool {name}.{hint}")
    access_guard: AbstractContextManager[None] = nullcontext()
    if request_context.is_progress_requested:
        progress_listener.set(
            lambda update: context.session.report_progress(update.progress, update.total, update.message)
        )
        check_access = partial(_check_stream_access, request_context.catalog, params.name)
        access_guard = view.access_enforcer.create_guard(view.caller, check_access)
    try:
        call = _build_call(request_context, entry, context.meta or {})
        perform_call = partial(_perform_call, view.dispatcher, call, entry, context)
        with access_guard:
            if (idempotency_key := view.get_idempotency_key()) is None:
                return await perform_call()
            response = await view.idempotency_service.run_or_replay(call, idempotency_key, perform_call, "mcp")
            return _decode_stored_result(response)
    except Exception as error:
        return results.build_problem_result(convert_to_problem(error), view.api_request.trace_id)


def _check_stream_access(catalog: ToolCatalog, tool_name: str, current_caller: Caller | None) -> Problem | None:
    """Return the error that ends a progress stream whose API key or grant was revoked, or None.

    Such a stream has no `Call.event_sink`, so it needs its own check.
    """
    if current_caller is None:
        return build_revocation_error()
    if catalog.find_entry(tool_name, current_caller.grants) is None:
        return Problem("forbidden", f"This API key no longer has the tool {tool_name}.", delivered="unknown")
    return None


def _decode_stored_result(response: ApiResponse) -> dict[str, Any]:
    result: dict[str, Any] = msgspec.json.decode(response.body)
    if response.status != 200:
        extra_fields = {"upstream_body": result.get("upstream_body")}
        problem = Problem(result["code"], result["detail"], delivered=result["delivered"], **extra_fields)
        result = results.build_problem_result(problem, result["trace_id"])
    if REPLAYED_HEADER in response.headers:
        result["_meta"][results.META_KEY]["replayed"] = True
    return result


async def _perform_call(
    dispatcher: Dispatcher, call: Call, entry: CatalogEntry, context: ServerRequestContext[Any]
) -> dict[str, Any]:
    attempt, only_objects = await dispatcher.dispatch_call(call), _requires_object_results(context)
    output_schema = entry.get_advertised_output_schema(only_objects=only_objects)
    result = results.build_success_result(call, attempt, output_schema, only_objects=only_objects)
    if not result["isError"] and (blocks := results.get_upstream_content_blocks(call, attempt)):
        with suppress(ValueError):  # keep the text if the client's MCP version lacks these block types
            methods.serialize_server_result("tools/call", context.protocol_version, result | {"content": blocks})
            result["content"] = blocks
    return result


def _build_call(request_context: McpRequestContext, entry: CatalogEntry, meta: Mapping[str, Any]) -> Call:
    api_request, payload = request_context.view.api_request, request_context.arguments
    traceparent_match = TRACEPARENT_PATTERN.fullmatch(str(meta.get("traceparent")))
    if traceparent_match and not api_request.parent_span:
        api_request.trace_id, api_request.parent_span, api_request.trace_flags = traceparent_match.groups()
    if entry.is_wrapped:
        payload = msgspec.json.decode(payload, type=dict[str, Raw]).get(PAYLOAD_ARGUMENT, Raw())
        if not payload:
            raise Problem("invalid_payload", f"arguments.{PAYLOAD_ARGUMENT}: is required.")
    call = request_context.view.build_call(entry.pool.name, payload, schema_version=entry.version)
    call.started_at = request_context.received_at
    return call


def _get_request_context(context: ServerRequestContext[Any]) -> McpRequestContext:
    assert context.request
    request_context: McpRequestContext = context.request.scope[REQUEST_CONTEXT_SCOPE_KEY]
    return request_context


def _requires_object_results(context: ServerRequestContext[Any]) -> bool:
    """Return whether the client's MCP version predates 2026-07-28, so that structured content must be an object."""
    return context.protocol_version not in MODERN_PROTOCOL_VERSIONS
