"""TLS, timeouts and size limits of the connections to a relay, against mock servers."""

import asyncio
import http.client
import itertools
import socket
import threading
import time
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web

import agent_reach
from agent_reach import Client, relay_client
from agent_reach.concurrency.sync_bridge import run_blocking
from agent_reach.transports import connection_pool
from agent_reach.transports.connection_pool import HttpConnection, Origin
from tests.support.certificates import create_self_signed_certificate
from tests.support.stubs.handlers import reach_async

MIB = 2**20
JSON_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"

sync_and_async_calls = pytest.mark.parametrize("reach", [Client.reach, reach_async])
sync_and_async_io = pytest.mark.parametrize(("blocking", "run"), [(True, run_blocking), (False, asyncio.run)])


@pytest.fixture
def trusted_tls_context(tmp_path, monkeypatch):
    """A server's TLS context, whose certificate is in SSL_CERT_FILE."""
    tls_context, certificate_path = create_self_signed_certificate(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    connection_pool._get_ssl_context.cache_clear()
    yield tls_context
    connection_pool._get_ssl_context.cache_clear()


@pytest.fixture
def start_mock_server(thread_pool):
    """A function that returns the URL of a server. It runs `respond(connection)` once, and keeps the connection."""
    test_ended = threading.Event()

    def serve_connection(respond):
        with listener.accept()[0] as connection, suppress(OSError):
            connection.settimeout(30)
            respond(connection)
            test_ended.wait(60)

    def start_server(respond):
        thread_pool.submit(serve_connection, respond)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield start_server
        test_ended.set()


@pytest.fixture
def create_mock_client(start_mock_server):
    return lambda respond: Client(start_mock_server(respond), "key")


@pytest.fixture
def skip_four_seconds(monkeypatch):
    """A `read_prefix` for `respond_after_upload` that reads nothing, and advances the clock of the connections."""
    clock = SimpleNamespace(offset_seconds=0, monotonic=lambda: time.monotonic() + clock.offset_seconds)
    for module in connection_pool, relay_client:
        monkeypatch.setattr(module, "time", clock)

    def advance_clock(reader):
        clock.offset_seconds += 4
        return 0

    return advance_clock


async def echo_payload(request):
    return web.json_response({"result": (await request.json())["payload"]})


def send_flood(head, filler, connection):
    connection.sendall(head)
    block = filler * (MIB // len(filler))
    for _ in range(80):
        connection.sendall(block)


def read_slowly(reader):
    """Read 1 MiB in 2 s, which is too little to make a full default send buffer writable. Return the byte count."""
    for _ in range(64):
        reader.read(MIB // 64)
        time.sleep(2 / 64)
    return MIB


def respond_after_upload(read_prefix, response_body, connection):
    """Call `read_prefix(reader)`, which returns the bytes that it read, then read the rest and respond."""
    with connection.makefile("rb") as reader:
        reader.readline()
        content_length = int(http.client.parse_headers(reader)["Content-Length"])
        reader.read(content_length - read_prefix(reader))
    padded_body = response_body + b" " * MIB  # needs several reads, each of which checks the deadline
    connection.sendall(JSON_HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(padded_body), padded_body))


def test_untrusted_certificate_is_not_delivered(new_agent, tmp_path):
    tls_context, _ = create_self_signed_certificate(tmp_path)
    stub_relay = new_agent(path="/api/reach", tls=tls_context, handler=echo_payload)
    with pytest.raises(agent_reach.Unavailable, match="certificate") as raised:
        Client(stub_relay.origin, "key").reach("work", 1)
    assert raised.value.delivered == "no"


@sync_and_async_calls
def test_large_bodies_pass_over_tls(new_agent, trusted_tls_context, reach):
    stub_relay = new_agent(path="/api/reach", tls=trusted_tls_context, handler=echo_payload)
    payload = "a" * 9_000_000
    assert reach(Client(stub_relay.origin, "key"), "work", payload) == payload


@sync_and_async_calls
def test_connection_that_the_relay_closed_is_not_reused(new_agent, trusted_tls_context, reach):
    stub_relay = new_agent(path="/api/reach", tls=trusted_tls_context, handler=echo_payload)
    client = Client(stub_relay.origin, "key")
    assert reach(client, "work", "before") == "before"
    stub_relay.stop()
    stub_relay.start()
    assert reach(client, "work", "after") == "after"


@sync_and_async_io
@pytest.mark.parametrize("is_tls", [True, False])
def test_response_before_the_end_of_the_upload_is_read(is_tls, blocking, run, trusted_tls_context, thread_pool):
    def reject_upload():
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with trusted_tls_context.wrap_socket(connection, server_side=True) if is_tls else connection as stream:
            stream.recv(100)
            stream.sendall(b"HTTP/1.1 413 Content Too Large\r\nContent-Length: 0\r\n\r\n")

    async def upload_body():
        origin = Origin(*listener.getsockname(), is_tls)
        with closing(await HttpConnection.acquire(origin, 15, time.monotonic() + 15, blocking=blocking)) as connection:
            await connection.send_request(bytes(16 * MIB))
            await connection.read_headers()
            return connection.status

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(15)
        thread_pool.submit(reject_upload)
        assert run(upload_body()) == 413


@sync_and_async_io
def test_connect_timeout_covers_dns_resolution(blocking, run, monkeypatch):
    test_ended = threading.Event()

    def resolve_slowly(*_):
        test_ended.wait(15)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolve_slowly)
    with pytest.raises(TimeoutError):
        run(HttpConnection.acquire(Origin("localhost", 1, False), 0.05, time.monotonic() + 15, blocking=blocking))
    test_ended.set()


@pytest.mark.parametrize(
    ("head", "filler", "limit"),
    [
        pytest.param(JSON_HEAD + b"A: ", b"a", "64 KiB", id="long header"),
        pytest.param(JSON_HEAD, b"A: a\r\n", "64 KiB", id="many headers"),
        pytest.param(b"", b"HTTP/1.1 102 Processing\r\n\r\n", "64 KiB", id="interim responses"),
        pytest.param(JSON_HEAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: ", b"a", "64 KiB", id="trailer"),
        pytest.param(JSON_HEAD + b"\r\n", b" ", "64 MiB", id="body"),
    ],
)
def test_oversized_response_is_rejected(create_mock_client, head, filler, limit):
    with pytest.raises(agent_reach.Unavailable, match=limit):
        create_mock_client(partial(send_flood, head, filler)).reach("work", None, timeout_ms=30_000)


def test_oversized_event_is_rejected(create_mock_client):
    with pytest.raises(agent_reach.Unavailable, match="16 MiB"):
        next(create_mock_client(partial(send_flood, STREAM_HEAD + b"data: ", b"a")).stream("work", None))


def test_stream_has_no_total_size_limit(create_mock_client):
    client = create_mock_client(partial(send_flood, STREAM_HEAD, b'data: "' + b"a" * (MIB - 10) + b'"\n\n'))
    assert sum(1 for _ in itertools.islice(client.stream("work", None), 80)) == 80


@sync_and_async_calls
@pytest.mark.parametrize("payload_size", [1, 16 * MIB - 2], ids=["response", "upload"])
def test_stalled_transfer_times_out(create_mock_client, monkeypatch, payload_size, reach):
    monkeypatch.setattr(connection_pool, "STALL_TIMEOUT_SECONDS", 0.1)
    client = create_mock_client(lambda connection: connection.sendall(JSON_HEAD + b"Content-Length: 10\r\n\r\n{"))
    with pytest.raises(agent_reach.ReachTimeout):
        reach(client, "work", "a" * payload_size)


@sync_and_async_calls
def test_slow_upload_is_not_a_stalled_transfer(create_mock_client, monkeypatch, reach):
    monkeypatch.setattr(connection_pool, "STALL_TIMEOUT_SECONDS", 1.5)
    client = create_mock_client(partial(respond_after_upload, read_slowly, b'{"result": 1}'))
    assert reach(client, "work", "a" * (16 * MIB - 100)) == 1


@pytest.mark.parametrize("module", ["client", "context"])
def test_small_request_times_out_at_the_fixed_timeout(start_mock_server, skip_four_seconds, monkeypatch, module):
    monkeypatch.setattr(f"agent_reach.{module}.REQUEST_TIMEOUT_SECONDS", 0.1)
    url = start_mock_server(partial(respond_after_upload, skip_four_seconds, b"{}"))
    send_request = {
        "client": lambda: Client(url, "key").api("POST", "/api/import", "a"),
        "context": lambda: agent_reach.Context("chat", relay_url=url, key="key").lock("name", "a"),
    }[module]
    with pytest.raises(agent_reach.ReachTimeout):
        send_request()


def test_api_timeout_grows_with_the_upload(create_mock_client, skip_four_seconds, monkeypatch):
    monkeypatch.setattr("agent_reach.client.REQUEST_TIMEOUT_SECONDS", 0.1)
    client = create_mock_client(partial(respond_after_upload, skip_four_seconds, b"true"))
    assert client.api("POST", "/api/import", "a" * (16 * MIB - 2)) is True


def test_publish_timeout_grows_with_the_upload(create_mock_client, skip_four_seconds, monkeypatch):
    monkeypatch.setattr("agent_reach.messaging.publisher.ATTEMPT_TIMEOUT_SECONDS", 0.1)
    client = create_mock_client(partial(respond_after_upload, skip_four_seconds, b"{}"))
    assert client.publish("topic", "a" * (MIB - 2), id="large") == "large"


def test_context_timeout_grows_with_the_upload(start_mock_server, skip_four_seconds, monkeypatch):
    monkeypatch.setattr("agent_reach.context.REQUEST_TIMEOUT_SECONDS", 0.1)
    url = start_mock_server(partial(respond_after_upload, skip_four_seconds, b'{"first": 1, "last": 2}'))
    context = agent_reach.Context("chat", relay_url=url, key="key")
    assert context.append([{"role": "user", "content": "a" * (MIB // 2)}] * 2) == 1
