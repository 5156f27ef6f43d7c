"""The ASGI handler of every API path. It bypasses Django's middleware and signals, and detects client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, lru_cache
from io import BytesIO
from math import ceil
from random import getrandbits
from typing import Any, NamedTuple

import msgspec
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from django.urls import Resolver404, ResolverMatch, resolve

from agent_reach.wire.types import MAX_BODY_BYTES, TRACEPARENT_PATTERN
from reach_common import garbage_collection
from reach_common.errors import Problem
from reach_common.http.timer_wheel import timer_wheel
from reach_common.services import SCOPE_KEY, Services

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

_encode_json = msgspec.json.Encoder().encode


class ClientDisconnected(asyncio.CancelledError):
    """The connection closed before the request body was complete."""


class ApiResponse(NamedTuple):
    status: int
    headers: Headers
    body: bytes = b""

    @classmethod
    def from_json(cls, value: Any, status: int = 200, content_type: bytes = b"application/json") -> "ApiResponse":
        body = _encode_json(value)
        return cls(status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body))], body)

    @classmethod
    def from_problem(cls, problem: Problem, trace_id: str) -> "ApiResponse":
        response = cls.from_json(problem.to_problem_details(trace_id), problem.status, b"application/problem+json")
        if problem.retry_after_seconds is not None:
            response.headers.append((b"retry-after", b"%d" % max(1, ceil(problem.retry_after_seconds))))
        if problem.status == 401:
            response.headers.append((b"www-authenticate", b"Bearer"))
        return response

    async def send_to_client(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status, "headers": self.headers})
        await send({"type": "http.response.body", "body": self.body})


ALREADY_SENT = ApiResponse(0, [])  # returned by a view that streamed its response


class ApiRequest(HttpRequest):
    """A request that parses lazily. Its body is read on demand, so that authentication can come first."""

    resolver_match = None
    encoding = "utf-8"

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.services: Services = scope[SCOPE_KEY]
        self.method = scope["method"]
        self.path = self.path_info = scope["path"]
        self.raw_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.is_disconnected = False
        self._receive, self.send = receive, send
        self._disconnect_watcher: asyncio.Task[None] | None = None
        traceparent = self.raw_headers.get(b"traceparent")
        if traceparent and (match := TRACEPARENT_PATTERN.fullmatch(traceparent.decode("latin-1"))):
            self.trace_id, self.parent_span, self.trace_flags = match.groups()
        else:
            self.trace_id, self.parent_span, self.trace_flags = getrandbits(128).to_bytes(16).hex(), "", "01"

    @cached_property
    def _django_request(self) -> ASGIRequest:
        return ASGIRequest(self.scope, BytesIO())

    META = property(lambda self: self._django_request.META)
    GET = property(lambda self: self._django_request.GET)

    async def read_body(self, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        if int(self.raw_headers.get(b"content-length", 0)) > max_bytes:
            raise _build_too_large_error(max_bytes)
        chunks, size_bytes = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.is_disconnected = True
                raise ClientDisconnected
            chunks.append(message["body"])
            size_bytes += len(chunks[-1])
            if size_bytes > max_bytes:
                raise _build_too_large_error(max_bytes)
            if not message.get("more_body"):
                garbage_collection.record_body_size(size_bytes)
                return b"".join(chunks)

    def cancel_on_disconnect(self) -> None:
        """Cancel the current task if the client disconnects. The watcher starts only if the request runs long."""
        self._handler_task = timer_wheel.get_current_task()
        timer_wheel.schedule_callback(self, self._start_disconnect_watcher)

    def watch_disconnect_now(self) -> None:
        """Start the watcher that `cancel_on_disconnect` deferred."""
        timer_wheel.cancel_callback(self)
        self._start_disconnect_watcher()

    def stop_disconnect_watcher(self) -> None:
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()
        else:
            timer_wheel.cancel_callback(self)

    def cancel_as_disconnected(self) -> None:
        """Treat the client as disconnected, and cancel the handler's task."""
        self.is_disconnected = True
        self._handler_task.cancel()

    def _start_disconnect_watcher(self) -> None:
        async def wait_for_disconnect() -> None:
            await self._receive()  # the body has been read, so the next message is a disconnect
            self.cancel_as_disconnected()

        self._disconnect_watcher = asyncio.create_task(wait_for_disconnect())


async def handle_api_request(scope: Scope, receive: Receive, send: Send) -> None:
    request = ApiRequest(scope, receive, send)
    try:
        if match := _resolve_path(scope["path"]):
            view = match.func.view_class()  # type: ignore[attr-defined]
            response: ApiResponse = await view.dispatch(request, **match.kwargs)
        else:
            not_found_problem = Problem("not_found", "Unknown API path. GET /api/schema lists the paths.")
            response = ApiResponse.from_problem(not_found_problem, request.trace_id)
    except asyncio.CancelledError:
        if not request.is_disconnected:
            raise
        return
    finally:
        request.stop_disconnect_watcher()
    if response is not ALREADY_SENT:
        await asyncio.sleep(0)  # yield, so that responses that are ready together are written together, which is faster
        await response.send_to_client(send)


def _build_too_large_error(max_bytes: int) -> Problem:
    limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
    return Problem("too_large", f"The request body is larger than {limit}. Send a reference to the data instead.")


@lru_cache(maxsize=1024)
def _resolve_path(path: str) -> ResolverMatch | None:
    try:
        return resolve(path.removesuffix("/"))
    except Resolver404:
        return None
