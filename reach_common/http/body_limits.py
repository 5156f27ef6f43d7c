"""Body size limits for Django's pages. Django itself buffers a body of any size before it authenticates."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from django.conf import settings
from django.contrib.auth import get_user
from django.http import HttpRequest, parse_cookie

from agent_reach.wire.types import MAX_BODY_BYTES
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import Problem
from reach_common.http.asgi import ApiRequest, ApiResponse, Application, ClientDisconnected, Receive, Scope, Send

MAX_ANONYMOUS_BODY_BYTES = 64 * 1024
MULTIPART_OVERHEAD_BYTES = 64 * 1024  # the boundaries and the other fields around a file of MAX_BODY_BYTES

_executor = DatabaseExecutor("uploads")


def limit_page_bodies(application: Application) -> Application:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        request = ApiRequest(scope, receive, send)
        try:
            unread_messages = [{"type": "http.request", "body": await _read_body(request)}]
        except Problem as problem:
            return await ApiResponse.from_problem(problem, request.trace_id).send_to_client(send)
        except ClientDisconnected:
            return None

        async def replay_body() -> Mapping[str, Any]:
            return unread_messages.pop() if unread_messages else await receive()

        return await application(scope, replay_body, send)

    return handle_request


async def _read_body(request: ApiRequest) -> bytes:
    headers = request.raw_headers
    may_be_large = b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > MAX_ANONYMOUS_BODY_BYTES
    if may_be_large and await _is_signed_in(request):
        is_multipart = headers.get(b"content-type", b"").startswith(b"multipart/form-data")
        return await request.read_body(MAX_BODY_BYTES + (MULTIPART_OVERHEAD_BYTES if is_multipart else 0))
    try:
        return await request.read_body(MAX_ANONYMOUS_BODY_BYTES)
    except Problem:
        limit_kib = MAX_ANONYMOUS_BODY_BYTES // 1024
        detail = f"A request body over {limit_kib} KiB requires a signed-in user. Sign in and send it again."
        raise Problem("too_large", detail) from None


async def _is_signed_in(request: ApiRequest) -> bool:
    cookies = b"; ".join(value for name, value in request.scope["headers"] if name == b"cookie")
    session_key = parse_cookie(cookies.decode("latin-1")).get(settings.SESSION_COOKIE_NAME)
    return session_key is not None and await _executor.run_with_timeout(_has_user, session_key)


def _has_user(session_key: str) -> bool:
    request = HttpRequest()
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    return get_user(request).is_authenticated
