"""The base class of API views: DRF authentication, permissions and errors around handlers typed with msgspec.

A handler's annotations drive both validation and the OpenAPI schema: `body` is the JSON body, `query` is the query
string, and a return type of None means 204. A `body` annotated as `bytes` is not decoded.

A plain `def` handler runs in a thread, and may use the database. An `async def` handler runs on the event loop, and is
cancelled if the client disconnects.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from inspect import iscoroutinefunction
from typing import Any, ClassVar, NamedTuple, get_type_hints

import msgspec
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.request import Request
from rest_framework.views import APIView

from reach_common import validation
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import Problem, convert_to_problem
from reach_common.http.asgi import ApiRequest, ApiResponse
from reach_common.services import Inject, Services
from registry.auth.key_cache import ApiKeyCache, Caller
from registry.auth.revocation import AccessEnforcer
from registry.replication.follower import JournalFollower

_executor = DatabaseExecutor("api", thread_count=4)
_negotiator = DefaultContentNegotiation()  # never used, since every response is JSON


class HandlerSpec(NamedTuple):
    """A view's method for one HTTP verb, and the types in its annotations."""

    function: Callable[..., Any]
    is_async: bool
    body_type: type | None
    query_type: type | None
    result_type: Any


class ApiView(APIView):
    http_method_names = ["get", "post", "put", "patch", "delete"]
    view_is_async = True  # otherwise Django rejects a view that mixes sync and async handlers

    api_key_cache = Inject(ApiKeyCache)
    access_enforcer = Inject(AccessEnforcer)
    journal_follower = Inject(JournalFollower)

    api_request: ApiRequest
    services: Services
    caller: Caller
    handlers: ClassVar[dict[str, HandlerSpec]]
    success_status: ClassVar[int] = 200
    may_stream: ClassVar[bool] = False  # for the OpenAPI schema: the response may be server-sent events
    request_headers: ClassVar[dict[str, str]] = {}  # for the OpenAPI schema: descriptions by header name

    def __init_subclass__(cls) -> None:
        cls.handlers = {}
        for method in cls.http_method_names:
            if function := getattr(cls, method, None):
                hints = get_type_hints(function, include_extras=True)
                declared_types = hints.get("body"), hints.get("query"), hints["return"]
                cls.handlers[method.upper()] = HandlerSpec(function, iscoroutinefunction(function), *declared_types)

    async def dispatch(self, request: ApiRequest, **arguments: Any) -> ApiResponse:  # type: ignore[override]
        self.api_request, self.services = request, request.services
        self.request = Request(request, authenticators=self.get_authenticators(), negotiator=_negotiator)
        self.request.parser_context = {}  # breaks a reference cycle, so the request is freed without the GC
        try:
            self._authorize_request()
            handler = self.handlers.get(request.method or "")
            if handler is None:
                return self._build_method_not_allowed_response()
            if handler.query_type:
                arguments["query"] = validation.convert_value(request.GET.dict(), handler.query_type, strict=False)
            body = await request.read_body()
            # The API key may have changed during the upload.
            if self.api_key_cache.get_by_id(self.caller.key_id) is not self.caller:
                self._authorize_request()
            if handler.body_type is bytes:
                arguments["body"] = body
            elif handler.body_type:
                arguments["body"] = self.decode_body(body or b"{}", handler.body_type)
            if handler.is_async:
                request.cancel_on_disconnect()
                with self.guard_access():
                    result = await handler.function(self, self.request, **arguments)
            else:
                result = await self._run_sync_handler(handler, arguments)
        except Exception as error:
            return ApiResponse.from_problem(convert_to_problem(error), request.trace_id)
        if result is None:
            return ApiResponse(204, [])
        return result if type(result) is ApiResponse else ApiResponse.from_json(result, self.success_status)

    def guard_access(self) -> AbstractContextManager[None]:
        """Return the context manager that ends an async handler, such as a long poll, if its API key is revoked."""
        return self.access_enforcer.create_guard(self.caller)

    def decode_body(self, body: bytes, body_type: type) -> Any:
        return validation.decode_json(body, body_type)

    def permission_denied(self, request: Request, message: str | None = None, code: str | None = None) -> Any:
        raise Problem("forbidden", message or "This API key lacks the permission for this request.")

    def _authorize_request(self) -> None:
        # `request.auth` would call it only after an exception.
        self.request._authenticate()  # type: ignore[attr-defined]
        self.caller = self.request.auth  # type: ignore[assignment]
        self.check_permissions(self.request)

    async def _run_sync_handler(self, handler: HandlerSpec, arguments: dict[str, Any]) -> Any:
        def call_handler() -> Any:
            for argument in arguments.values():
                validation.reject_nul_characters(msgspec.to_builtins(argument))
            return handler.function(self, self.request, **arguments)

        is_write = self.api_request.method != "GET"
        async with self.journal_follower.read_your_writes(is_write=is_write):
            return await (_executor.run_write if is_write else _executor.run_with_timeout)(call_handler)

    def _build_method_not_allowed_response(self) -> ApiResponse:
        allowed_methods = ", ".join(self.handlers)
        detail = f"Method {self.api_request.method} is not allowed on this path. Use {allowed_methods}."
        response = ApiResponse.from_problem(Problem("method_not_allowed", detail), self.api_request.trace_id)
        response.headers.append((b"allow", allowed_methods.encode()))
        return response
