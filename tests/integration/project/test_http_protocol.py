"""The parsing and the size limits of inbound requests."""

import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.clients.page_client import PageClient
from tests.support.clients.sockets import (
    CHUNKED_HEADERS,
    WEBSOCKET_HEADERS,
    format_head,
    format_post,
    open_socket,
    read_problem,
    read_response,
    read_until_closed,
)

MIB = 2**20
HEALTH_CHECK = format_head("GET", "/healthz")
OVERSIZED_HEADS = {
    "request line": lambda: format_head("GET", "/" + "a" * 70_000),
    "one header": lambda: format_head("GET", "/healthz", {"X-Large": "a" * 70_000}),
    "unfinished 48 MiB header": lambda: b"GET /healthz HTTP/1.1\r\nX-Large: " + b"a" * 48 * MIB,
    "header count": lambda: format_head("GET", "/healthz", {f"X-{index}": "" for index in range(201)}),
    "websocket handshake": lambda: format_head("GET", "/live", WEBSOCKET_HEADERS | {"X-Large": "a" * 70_000}),
    "chunk extension": lambda: format_head("POST", "/login/", CHUNKED_HEADERS) + b"1;" + b"a" * MIB,
    "trailer": lambda: format_head("POST", "/login/", CHUNKED_HEADERS) + b"0\r\nX-Large: " + b"a" * MIB,
}


@pytest.fixture(scope="module")
def pages(admin):
    return PageClient(admin).log_in()


@pytest.mark.parametrize("name", OVERSIZED_HEADS)
def test_oversized_head_gets_431(admin, name):
    with open_socket(admin, OVERSIZED_HEADS[name]()) as client:
        assert read_problem(client) == (431, "headers_too_large")


def test_head_within_the_limit_is_accepted_with_a_large_body(admin, pool):
    capability, _ = pool({})
    fields = {"capability": capability, "payload": "a" * MIB}
    with open_socket(admin) as client:
        for _ in range(3):
            client.sendall(format_post(admin, "/api/reach", fields, {"X-Large": "a" * 60_000}))
            assert read_response(client)[0] == 200


@pytest.mark.parametrize("data", [b"not HTTP\r\n\r\n", format_head("CONNECT", "/healthz")])
def test_invalid_request_gets_400(admin, data):
    with open_socket(admin, data) as client:
        assert read_problem(client) == (400, "invalid_request")


def test_trailers_are_not_treated_as_headers(admin, pages):
    trailer = f"0\r\nCookie: reach_session={pages.session_id}\r\n\r\n".encode()
    with open_socket(admin, format_head("GET", "/keys/", CHUNKED_HEADERS) + trailer) as client:
        assert read_response(client)[0] == 302


def test_signed_in_user_cannot_exceed_the_body_limit(admin, pages):
    headers = {"Content-Length": 16 * MIB + 1, "Cookie": f"reach_session={pages.session_id}"}
    with open_socket(admin, format_head("POST", "/admin/", headers)) as client:
        status, body = read_response(client)
    assert status == 413
    assert b"16 MiB" in body


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_early_refusal_reaches_a_client_that_sends_its_whole_body_first(admin, connection):
    head = format_head("POST", "/api/reach", {"Content-Length": 16 * MIB, "Connection": connection})
    with open_socket(admin, head + b"a" * 16 * MIB) as client:
        assert read_problem(client) == (401, "unauthenticated")


@pytest.mark.parametrize("head", [format_head("POST", "/api/reach", {"Content-Length": 2**40}), b"GET /"])
def test_input_after_a_refusal_is_not_read_without_limit(admin, head):
    with open_socket(admin, head) as client, pytest.raises(ConnectionError):
        client.sendall(b"a" * 128 * MIB)


def test_pipelining_past_the_limit_answers_the_first_requests_and_closes(admin):
    with open_socket(admin, HEALTH_CHECK * 10_000) as client:
        assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(client)) == [b"200"] * 17


def test_websocket_handshake_cannot_take_over_a_connection_with_a_response_pending(admin):
    with open_socket(admin, HEALTH_CHECK + format_head("GET", "/live", WEBSOCKET_HEADERS)) as client:
        assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(client)) == [b"200"]


def test_requests_are_answered_in_order_however_they_are_split(admin, pool):
    capability, _ = pool({})

    def format_request(index, framing):
        fields = {"capability": capability, "payload": index}
        if framing == "chunked":
            body = json.dumps(fields).encode()
            chunks = b"%x;a=b\r\n%s\r\n0\r\nA: b\r\n\r\n" % (len(body), body)
            return format_head("POST", "/api/reach", CHUNKED_HEADERS, admin.api_key) + chunks
        offer = {"Connection": "Upgrade", "Upgrade": "h2c"} if framing == "http2 offer" else {}
        return format_post(admin, "/api/reach", fields, offer)

    @settings(max_examples=30)
    @given(st.lists(st.sampled_from(["plain", "chunked", "http2 offer"]), max_size=8), st.integers(20, 2000))
    def check_order(framings, chunk_size):
        data = b"".join(format_request(index, framing) for index, framing in enumerate(framings))
        data += format_head("GET", "/healthz", {"Connection": "close"})
        with open_socket(admin) as client:
            for offset in range(0, len(data), chunk_size):
                client.sendall(data[offset : offset + chunk_size])
                time.sleep(0.001)
            results = re.findall(rb'"result":(\d+)', read_until_closed(client))
        assert list(map(int, results)) == list(range(len(framings)))

    check_order()


def test_console_websocket_that_floods_the_relay_is_closed(admin, pages):
    headers = {"Cookie": f"reach_session={pages.session_id}"}
    address = f"ws://127.0.0.1:{admin.port}/live"

    def send_messages(console):
        for _ in range(10_000):
            console.send(b"a" * 4000)

    with connect(address, origin=admin.url, additional_headers=headers, proxy=None, compression=None) as console:
        console.recv(30)
        with pytest.raises(ConnectionClosed):
            send_messages(console)
