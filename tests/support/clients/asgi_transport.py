"""Calls an ASGI application in memory, as an HTTP server would."""

import asyncio
import queue
from collections import deque
from urllib.parse import unquote, urlsplit

from urllib3 import HTTPHeaderDict
from urllib3.util import parse_url

from tests.support.clients.http_transport import ResponseStream


def build_scope(origin, method, path, body, headers):
    """Return the scope that uvicorn would build for the request that urllib3 would send."""
    server = urlsplit(origin)
    raw_path, _, query = parse_url(origin + path).request_uri.partition("?")
    all_headers = {"host": server.netloc}
    if isinstance(body, bytes):
        all_headers["content-length"] = len(body)
    elif body is not None:
        all_headers["transfer-encoding"] = "chunked"
    all_headers |= {name.lower(): value for name, value in headers.items()}
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "root_path": "",
        "path": unquote(raw_path),
        "raw_path": raw_path.encode(),
        "query_string": query.encode(),
        "headers": [(name.encode(), _encode_header_value(value)) for name, value in all_headers.items()],
        "server": (server.hostname, server.port),
        "client": ("127.0.0.1", 50_000),
    }


def _encode_header_value(value):
    return value if isinstance(value, bytes) else str(value).encode("latin-1")


class AsgiExchange(ResponseStream):
    """One request. `run_application` runs on `loop`, and the test's thread reads the response.

    The response is buffered without limit, so a test of backpressure needs TCP.
    """

    def __init__(self, loop, scope, body, timeout):
        self._loop, self._scope, self._timeout = loop, scope, timeout
        self._request_chunks = deque([body or b""] if isinstance(body, bytes | None) else [*body, b""])
        self._response_messages = queue.SimpleQueue()
        self._closed_event = asyncio.Event()  # set by a disconnect or by the end of the response
        self._is_body_consumed = False

    async def run_application(self, application):
        try:
            await application(self._scope, self._receive, self._send)
        finally:
            self._response_messages.put(None)

    async def _receive(self):
        if self._request_chunks and not self._closed_event.is_set():
            chunk = self._request_chunks.popleft()
            return {"type": "http.request", "body": chunk, "more_body": bool(self._request_chunks)}
        await self._closed_event.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if self._closed_event.is_set():
            return
        self._response_messages.put(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._closed_event.set()

    def _get_message(self):
        try:
            message = self._response_messages.get(timeout=self._timeout)
        except queue.Empty:
            raise TimeoutError(f"{self._scope['path']} sent nothing within timeout={self._timeout} s.") from None
        if message is None:
            raise ConnectionResetError(f"The handler of {self._scope['path']} ended without a complete response.")
        return message

    def _read_head(self):
        message = self._get_message()
        headers = [(name.decode(), value.decode("latin-1").strip()) for name, value in message.get("headers", ())]
        return message["status"], HTTPHeaderDict(headers)

    def read_chunk(self):
        assert self.status  # the head precedes the body
        while not self._is_body_consumed:
            message = self._get_message()
            self._is_body_consumed = not message.get("more_body")
            if message.get("body") and self._scope["method"] != "HEAD":
                return bytes(message["body"])
        return b""

    def close(self):
        if not self._is_body_consumed:
            self._loop.call_soon_threadsafe(self._closed_event.set)
