"""Timeouts and size limits of a handler's HTTP server. The tests run its timeout checks in place of its timer."""

import asyncio
import http.client
import itertools
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from agent_reach.handlers.handler import Handler
from agent_reach.provider import http_timeouts
from agent_reach.provider.http_server import HandlerHttpServer
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import stub_loop

MIB = 2**20
TOKEN = "the-token"


class ServerUnderTest:
    """A server for `function`, and one client connection to it."""

    def __init__(self, function, exit_stack):
        async def start_server():
            self._server = HandlerHttpServer(Handler(function, may_use_caller_loop=False), TOKEN)
            return await self._server.start([], "127.0.0.1", 0)

        origin = stub_loop.run_coroutine(start_server())
        exit_stack.callback(lambda: stub_loop.run_coroutine(self._server.stop()))
        self.connection = exit_stack.enter_context(socket.create_connection((origin.host, origin.port), 30))

    def advance_time(self, seconds):
        async def run_checks():
            for _ in range(seconds):
                await asyncio.sleep(0)
                for connection in self._server._server.open_connections.values():
                    connection.check_timeout()

        stub_loop.run_coroutine(run_checks())

    def read_response(self):
        response = http.client.HTTPResponse(self.connection)
        response.begin()
        return response.status, response.read()

    def read_until_closed(self):
        """Raise TimeoutError if the server keeps the connection open."""
        received = bytearray()
        with suppress(ConnectionError):
            while chunk := self.connection.recv(MIB):
                received += chunk
        return bytes(received)


@pytest.fixture
def start_server(monkeypatch):
    """A function that starts a server. By default its timer never fires, and with `fast_timer` it fires every 2 ms."""

    def start_server(function=len, *, fast_timer=False):
        monkeypatch.setattr(http_timeouts, "CHECK_INTERVAL_SECONDS", 0.002 if fast_timer else 3600)
        return ServerUnderTest(function, exit_stack)

    with ExitStack() as exit_stack:
        yield start_server


def build_head(content_length, token=TOKEN, extra_headers=""):
    headers = f"Host: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {content_length}\r\n{extra_headers}"
    return f"POST / HTTP/1.1\r\n{headers}\r\n".encode()


def send_until_reset(server, data):
    """Send `data` once every simulated second, for much longer than any timeout."""
    for _ in range(5000):
        server.connection.sendall(data)
        server.advance_time(1)


@pytest.mark.parametrize(
    "request_bytes",
    [
        pytest.param(b"", id="no data"),
        pytest.param(b"POST / HTTP/1.1\r\nHost: a", id="partial headers"),
        pytest.param(build_head(MIB) + b"[", id="stalled upload"),
    ],
)
def test_incomplete_request_is_closed_without_a_response(start_server, request_bytes):
    server = start_server(fast_timer=True)
    server.connection.sendall(request_bytes)
    assert server.read_until_closed() == b""


@pytest.mark.parametrize(
    ("request_bytes", "expected_status"),
    [
        pytest.param(build_head(MIB, "wrong") + b"[", 401, id="stalled upload without the token"),
        pytest.param(build_head(2) + b"[]", 200, id="idle after a call"),
        pytest.param(build_head(2) + b"[]POST / HT", 200, id="partial headers after a call"),
        pytest.param(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", 200, id="idle after a health check"),
        pytest.param(build_head(0, extra_headers=f"A: {'a' * 9000}\r\n"), 400, id="long header"),
        pytest.param(build_head(0, extra_headers="A: a\r\n" * 101), 400, id="too many headers"),
    ],
)
def test_connection_is_closed_after_the_response(start_server, request_bytes, expected_status):
    server = start_server()
    server.connection.sendall(request_bytes)
    assert server.read_response()[0] == expected_status
    server.advance_time(80)
    assert server.read_until_closed() == b""


def test_trickled_headers_do_not_extend_the_timeout(start_server):
    server = start_server()
    server.connection.sendall(b"POST / HTTP/1.1\r\nA: ")
    with pytest.raises(ConnectionError):
        send_until_reset(server, b"a")


def test_body_over_16_mib_is_rejected(start_server):
    server = start_server()
    server.connection.sendall(build_head(17 * MIB) + bytes(17 * MIB))
    assert server.read_response()[0] == 413


def test_unread_stream_stops_its_generator(start_server):
    stopped = threading.Event()

    def generate_forever(payload):
        try:
            yield from itertools.repeat("a" * MIB)
        finally:
            stopped.set()

    server = start_server(generate_forever)
    server.connection.sendall(build_head(1, extra_headers="Accept: text/event-stream\r\n") + b"1")
    server.connection.recv(1, socket.MSG_PEEK)
    wait_until(lambda: server.advance_time(20) or stopped.is_set())


def test_unread_response_is_dropped(start_server):
    server = start_server(lambda size: "a" * size)
    server.connection.sendall(build_head(8) + b"16000000")
    server.connection.recv(1, socket.MSG_PEEK)
    with pytest.raises(ConnectionError):
        send_until_reset(server, b"\r\n")


def test_slow_upload_is_not_a_stall(start_server):
    body = b'"' + b"a" * (16 * MIB - 2) + b'"'
    server = start_server()
    server.connection.sendall(build_head(len(body)))
    for offset in range(0, len(body), MIB // 2):  # twice as long as the stall timeout
        server.connection.sendall(body[offset : offset + MIB // 2])
        server.advance_time(4)
    assert server.read_response() == (200, str(16 * MIB - 2).encode())


def test_slow_download_is_not_a_stall(start_server):
    server = start_server(lambda size: "a" * size)
    server.connection.sendall(build_head(8) + b"16000000")
    response = http.client.HTTPResponse(server.connection)
    response.begin()
    for _ in range(64):  # 1 MiB is too little to make a full default send buffer writable
        response.read(MIB // 64)
        server.advance_time(2)
    assert MIB + len(response.read()) == 16_000_002


def test_slow_handler_is_not_a_stall(start_server, blocking_handler):
    server = start_server(blocking_handler)
    server.connection.sendall(build_head(1) + b"3")
    assert blocking_handler.started.wait(30)
    server.advance_time(200)
    blocking_handler.released.set()
    assert server.read_response() == (200, b"3")
