"""The inbound A2A endpoint, `/a2a/<capability>`, which serves each capability as one agent."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from django.conf import settings
from msgspec import Raw
from rest_framework.request import Request

from agent_reach.dispatch.outcome import NO_RESULT
from agent_reach.dispatch.pool import Pool
from protocols import jsonrpc
from protocols.a2a import request_parser, wire
from protocols.a2a.card_cache import AgentCardCache
from protocols.a2a.request_parser import A2aRequest
from protocols.a2a.server import agent_card
from protocols.a2a.server.task_listing import TaskLister
from protocols.a2a.server.task_routing import TaskRouter
from protocols.a2a.wire import Operation
from protocols.jsonrpc import JsonRpcError
from reach_common.errors import Problem, ValidationError, convert_to_problem, prefix_error_path
from reach_common.http.asgi import ALREADY_SENT, ApiRequest, ApiResponse
from reach_common.http.sse import EventStream
from reach_common.services import Inject
from routing.api.base import CallView
from routing.observability.recorder import Recorder
from routing.table import RoutingTable

JSONRPC_CODE_BY_PROBLEM_CODE = {
    "invalid_request": jsonrpc.INVALID_PARAMS,
    "invalid_payload": jsonrpc.INVALID_PARAMS,
    "rejected": jsonrpc.INVALID_PARAMS,
    "invalid_result": wire.INVALID_AGENT_RESPONSE,
}
PRESERVED_HTTP_STATUSES = 403, 404, 429  # these concern the URL or API key; all others become 200
# 0.3 clients of these methods read errors only as SSE events.
V03_STREAMING_METHODS = {operation.get_method_name("0.3") for operation in wire.STREAMING_OPERATIONS}
_PRINTABLE_ASCII = re.compile(rb"[ -~]*")


class A2aBaseView(CallView):
    schema = None  # omitted from OpenAPI: the A2A specification describes it
    card_cache = Inject(AgentCardCache)

    def build_card(self, capability: str, pool: Pool | None, *, is_public: bool = False) -> dict[str, Any]:
        scope, host = self.api_request.scope, self.api_request.raw_headers.get(b"host", b"").decode("latin-1")
        origin = settings.PUBLIC_URL or f"{scope['scheme']}://{host}"
        url = f"{origin}/a2a/{capability}"
        return agent_card.build_agent_card(capability, url, pool, self.card_cache.cards, is_public=is_public)


class AgentCardView(A2aBaseView):
    table = Inject(RoutingTable)

    async def dispatch(self, request: ApiRequest, **url_kwargs: Any) -> ApiResponse:  # type: ignore[override]
        """Serve the public card to a request without an API key, since clients learn from it how to authenticate."""
        if request.method == "GET" and b"authorization" not in request.raw_headers:
            self.api_request, self.services = request, request.services
            capability = url_kwargs["capability"]
            public_card = self.build_card(capability, self.table.pools.get(capability), is_public=True)
            response = ApiResponse.from_json(public_card)
        else:
            response = await super().dispatch(request, **url_kwargs)
        response.headers.extend([(b"cache-control", b"private, max-age=10"), (b"vary", b"authorization")])
        return response

    async def get(self, request: Request, capability: str) -> dict[str, Any]:
        return self.build_card(capability, self.call_validator.authorize_call(self.build_call(capability, NO_RESULT)))


class AgentRpcView(A2aBaseView):
    task_router = Inject(TaskRouter)
    task_lister = Inject(TaskLister)
    recorder = Inject(Recorder)

    async def post(self, request: Request, capability: str, body: bytes) -> ApiResponse:
        request_id: jsonrpc.RequestId = None
        event_stream, expects_error_event = EventStream(self.api_request), False
        try:
            rpc_request = jsonrpc.parse_request(body)
            request_id = None if rpc_request.id is msgspec.UNSET else rpc_request.id
            expects_error_event = rpc_request.method in V03_STREAMING_METHODS
            a2a_request = self._parse_request(rpc_request)

            async def emit_result(result: Raw) -> None:
                await event_stream.send_json(jsonrpc.build_success_response(request_id, result))

            is_streaming = a2a_request.operation in wire.STREAMING_OPERATIONS
            result = await self._handle_request(capability, a2a_request, emit_result if is_streaming else None)
            if not is_streaming:
                return ApiResponse.from_json(jsonrpc.build_success_response(request_id, result))
            if result is not None:  # a non-streaming agent returned a single result
                await emit_result(result)
            await event_stream.send_events(b"", more_body=False)
        except Exception as error:
            error_response = self._build_error_response(error, request_id)
            if not (event_stream.has_started or (expects_error_event and error_response.status == 200)):
                return error_response
            await event_stream.send_json(Raw(error_response.body), more_body=False)
        finally:
            event_stream.close()
        return ALREADY_SENT

    def _parse_request(self, rpc_request: jsonrpc.Request) -> A2aRequest:
        headers = self.api_request.raw_headers
        version = headers.get(b"a2a-version", b"").decode("latin-1")
        if not version and self.api_request.scope["query_string"]:
            version = self.api_request.GET.get("A2A-Version", "")
        a2a_request = request_parser.parse_request(rpc_request, version)
        if extensions := headers.get(b"a2a-extensions") or headers.get(b"x-a2a-extensions"):
            if not _PRINTABLE_ASCII.fullmatch(extensions):
                raise ValidationError("A2A-Extensions", "must be a comma-separated list of URIs in printable ASCII.")
            a2a_request.extensions = extensions.decode()
        if b"idempotency-key" in headers:
            raise ValidationError("Idempotency-Key", "is not supported for A2A: the relay stores no A2A responses.")
        return a2a_request

    async def _handle_request(
        self, capability: str, request: A2aRequest, emit_result: Callable[[Raw], Awaitable[None]] | None
    ) -> Any:
        build_call = partial(self.build_call, capability, NO_RESULT)
        call = build_call()
        try:
            pool = self.call_validator.authorize_call(call)  # authorize before any lookup on the caller's behalf
        except Problem as problem:
            self.recorder.record_call_failure(call, problem)
            raise
        if request.operation is Operation.CARD:
            return self.build_card(capability, pool)
        if request.operation is Operation.LIST:
            with prefix_error_path("params"):
                return await self.task_lister.list_tasks(request, pool, self.caller.name, build_call)
        return await self.task_router.dispatch_request(call, pool, request, emit_result)

    def _build_error_response(self, error: Exception, request_id: jsonrpc.RequestId) -> ApiResponse:
        if isinstance(error, JsonRpcError):
            return ApiResponse.from_json(error.to_response(request_id))
        problem = convert_to_problem(error)
        metadata = {"code": problem.code, "delivered": problem.delivered, "trace_id": self.api_request.trace_id}
        if (upstream_body := problem.extensions.get("upstream_body")) is not None:
            metadata["upstream_body"] = msgspec.json.encode(upstream_body).decode()
        error_info = {
            "@type": "type.googleapis.com/google.rpc.ErrorInfo",
            "reason": problem.code.upper(),
            "domain": "agent-reach",
            "metadata": metadata,
        }
        rpc_code = JSONRPC_CODE_BY_PROBLEM_CODE.get(problem.code, jsonrpc.INTERNAL_ERROR)
        rpc_error = JsonRpcError(rpc_code, problem.detail, [error_info])
        status = problem.status if problem.status in PRESERVED_HTTP_STATUSES else 200
        response = ApiResponse.from_json(rpc_error.to_response(request_id), status)
        problem_headers = ApiResponse.from_problem(problem, "").headers
        response.headers.extend((name, value) for name, value in problem_headers if name == b"retry-after")
        return response
