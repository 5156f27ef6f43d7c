"""The inbound MCP endpoint, `/mcp`. It is stateless, so any relay can serve any request."""

import asyncio
import time

import msgspec
from msgspec import Raw, Struct, field
from rest_framework.request import Request

from agent_reach.dispatch.outcome import NO_RESULT
from protocols import jsonrpc
from protocols.lazy_import import LazyModule
from protocols.mcp.server import results
from protocols.mcp.server.catalog import ToolCatalog
from protocols.mcp.server.request_context import McpRequestContext
from protocols.mcp.server.session_managers import SessionManagers
from reach_common.http.asgi import ALREADY_SENT, ApiResponse
from reach_common.services import Inject
from routing.api.base import CallView
from routing.call import Call
from routing.pipeline import errors

_handlers = LazyModule("protocols.mcp.server.handlers")


class RequestMeta(Struct, rename="camel"):
    progress_token: int | str | None = None


class CallToolParams(Struct):
    name: object = None  # validated by the SDK
    arguments: Raw = NO_RESULT
    meta: RequestMeta | None = field(default=None, name="_meta")


class McpView(CallView):
    schema = None  # omitted from OpenAPI: MCP has its own discovery
    catalog = Inject(ToolCatalog)
    session_managers = Inject(SessionManagers)

    async def post(self, request: Request, body: bytes) -> ApiResponse:
        request_id = None
        try:
            rpc_request = jsonrpc.parse_request(body)
            request_id = None if rpc_request.id is msgspec.UNSET else rpc_request.id
            request_context = self._build_request_context(rpc_request)
        except jsonrpc.JsonRpcError as error:
            return ApiResponse.from_json(error.to_response(request_id), 400)
        if not _handlers.is_loaded and (call := await self._load_sdk_within_deadline(request_context)):
            result = results.build_problem_result(errors.build_timeout_problem(call), call.trace_id)
            return ApiResponse.from_json(jsonrpc.build_success_response(request_id, result))
        handlers = await _handlers.load()
        await handlers.serve_request(self.session_managers, request_context, body)
        return ALREADY_SENT

    def _build_request_context(self, request: jsonrpc.Request) -> McpRequestContext:
        if request.id is None:
            raise jsonrpc.JsonRpcError(jsonrpc.INVALID_REQUEST, "The id must be a string or an integer, or be omitted.")
        if request.method != "tools/call":
            return McpRequestContext(self, self.catalog, time.monotonic())
        try:
            params = msgspec.json.decode(request.params, type=CallToolParams)
        except msgspec.DecodeError as error:
            raise jsonrpc.JsonRpcError(jsonrpc.INVALID_PARAMS, f"Invalid params ({str(error)[:200]}).") from None
        arguments = jsonrpc.EMPTY_PARAMS if params.arguments == NO_RESULT else params.arguments
        can_stream = b"text/event-stream" in self.api_request.raw_headers.get(b"accept", b"")
        is_progress_requested = can_stream and params.meta is not None and params.meta.progress_token is not None
        tool_name = params.name if isinstance(params.name, str) else ""
        return McpRequestContext(self, self.catalog, time.monotonic(), arguments, is_progress_requested, tool_name)

    async def _load_sdk_within_deadline(self, request_context: McpRequestContext) -> Call | None:
        """Wait for the SDK import, which can be slow under load. Return the call if its deadline expires first."""
        if entry := request_context.find_granted_entry(request_context.tool_name):
            self.call_validator.resolve_pool(call := self.build_call(entry.pool.name, request_context.arguments))
            try:
                await asyncio.wait_for(_handlers.load(), call.deadline - time.monotonic())
            except TimeoutError:
                return call
        return None
