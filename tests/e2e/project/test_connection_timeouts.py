"""The timeouts, the memory use and the number of inbound connections."""

import asyncio
import json
import re
import resource
import select
import time
from contextlib import ExitStack

import pytest
import urllib3
from aiohttp import web

from tests.support.clients.page_client import PageClient
from tests.support.clients.sockets import (
    CHUNKED_HEADERS,
    WEBSOCKET_HEADERS,
    format_head,
    format_post,
    is_open_in_relay,
    open_socket,
    read_problem,
    read_response,
    read_until_closed,
)
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import StubAgent

MIB = 2**20
READ_TIMEOUT, WRITE_TIMEOUT = 2, 1
STATIC_FILE = "/static/admin/js/vendor/jquery/jquery.js"
HEALTH_CHECK = format_head("GET", "/healthz")


@pytest.fixture(scope="module")
def relay(module_deployment):
    module_deployment.environment["REACH_READ_TIMEOUT_SECONDS"] = str(READ_TIMEOUT)
    module_deployment.environment["REACH_WRITE_TIMEOUT_SECONDS"] = str(WRITE_TIMEOUT)
    return module_deployment.start_relay()


@pytest.fixture(scope="module")
def pages(relay):
    return PageClient(relay).log_in()


@pytest.fixture(scope="module")
def start_provider(relay):
    """A function that starts an agent for a new capability, and returns both."""
    with ExitStack() as cleanup:

        def start_agent(**options):
            capability, agent = relay.create_capability(), StubAgent(make_unique_name("agent"), **options).start()
            cleanup.callback(agent.stop)
            relay.register(agent, capability)
            return capability, agent

        yield start_agent


def format_call(relay, capability, headers=None, **options):
    return format_post(relay, "/api/reach", {"capability": capability, "payload": 1, **options}, headers)


def trickle_until_response(client):
    for _ in range(150):
        if select.select([client], [], [], 0.2)[0]:
            return
        client.sendall(b"a")
    pytest.fail("The relay accepted one byte at a time for 30 s.")


def send_slowly(client, data):
    """Send `data` in chunks, over a longer time than READ_TIMEOUT."""
    chunk_size = len(data) // 32 + 1
    for offset in range(0, len(data), chunk_size):
        client.sendall(data[offset : offset + chunk_size])
        time.sleep(1.5 * READ_TIMEOUT / 32)


async def stream_endlessly(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while True:
        await response.write(b"data: " + b"1" * 50_000 + b"\n\n")


@pytest.fixture(scope="module")
def stalled(relay, pages, start_provider):
    """Connections that stop sending or reading. They are opened together, so their timeouts run concurrently."""
    large, _ = start_provider(body=json.dumps("a" * 4 * MIB).encode())
    endless, streaming_agent = start_provider(handler=stream_endlessly)
    upload, cookie = {"Content-Length": 50_000}, {"Cookie": f"reach_session={pages.session_id}"}
    http2_offer = {"Connection": "Upgrade", "Upgrade": "h2c"}
    mcp_call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": large, "arguments": {}}}
    mcp_headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    requests = {
        "nothing": b"",
        "blank lines": b"\r\n\r\n",
        "request line": b"GET /hea",
        "headers": HEALTH_CHECK[:-2],
        "api body": format_head("POST", "/api/reach", upload, relay.api_key) + b"{",
        "chunked body": format_head("POST", "/api/reach", CHUNKED_HEADERS, relay.api_key) + b"1\r\n{\r\n",
        "trailers": format_head("POST", "/api/reach", CHUNKED_HEADERS, relay.api_key) + b"2\r\n{}\r\n0\r\nA: b\r\n",
        "body after http2 offer": format_head("POST", "/api/reach", upload | http2_offer, relay.api_key) + b"{",
        "anonymous page body": format_head("POST", "/login/", upload) + b"a",
        "signed-in page body": format_head("POST", "/admin/", {"Content-Length": MIB} | cookie) + b"a",
        "refused body": format_head("POST", "/api/reach", upload) + b"{",
        "unread result": format_call(relay, large),
        "unread last result": format_call(relay, large, {"Connection": "close"}),
        "unread mcp result": format_post(relay, "/mcp", mcp_call, mcp_headers),
        "unread static files": format_head("GET", STATIC_FILE) * 8,
        "unread stream": format_call(relay, endless, stream=True) + HEALTH_CHECK,
    }
    with ExitStack() as cleanup:
        clients = {name: cleanup.enter_context(open_socket(relay, data)) for name, data in requests.items()}
        yield clients | {"streaming agent": streaming_agent}


def test_connection_that_sends_nothing_is_closed(stalled):
    assert read_until_closed(stalled["nothing"]) == b""


@pytest.mark.parametrize(
    "name",
    [
        "blank lines",
        "request line",
        "headers",
        "api body",
        "chunked body",
        "trailers",
        "body after http2 offer",
        "anonymous page body",
        "signed-in page body",
    ],
)
def test_stalled_request_gets_408_and_is_closed(stalled, name):
    assert read_problem(stalled[name]) == (408, "request_timeout")
    assert read_until_closed(stalled[name]) == b""


def test_stalled_body_of_a_refused_request_is_closed_without_a_second_response(stalled):
    assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(stalled["refused body"])) == [b"401"]


@pytest.mark.parametrize("name", ["unread result", "unread last result", "unread mcp result", "unread static files"])
def test_caller_that_never_reads_is_disconnected(relay, stalled, name):
    wait_until(lambda: not is_open_in_relay(relay, stalled[name]))
    received = read_until_closed(stalled[name])
    assert received.startswith(b"HTTP/1.1 200")
    assert len(received) < MIB


def test_unread_stream_cancels_its_call(relay, stalled):
    agent = stalled["streaming agent"]
    wait_until(lambda: agent.calls and not agent.in_flight_count)
    assert not is_open_in_relay(relay, stalled["unread stream"])


def test_trickled_headers_get_408_on_a_reused_connection(relay):
    with open_socket(relay, HEALTH_CHECK) as client:
        assert read_response(client)[0] == 200
        client.sendall(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
        trickle_until_response(client)
        assert read_problem(client) == (408, "request_timeout")


def test_trickled_body_gets_408(relay):
    with open_socket(relay, format_head("POST", "/login/", {"Content-Length": 50_000})) as client:
        trickle_until_response(client)
        assert read_problem(client) == (408, "request_timeout")


def test_slow_upload_of_16_mib_reaches_the_agent(relay, start_provider):
    capability, agent = start_provider(body=b"1")
    body = (b'{"capability": "%s", "payload": "' % capability.encode()).ljust(16 * MIB - 2, b"a") + b'"}'
    with open_socket(relay, format_head("POST", "/api/reach", {"Content-Length": len(body)}, relay.api_key)) as client:
        send_slowly(client, body)
        assert read_response(client)[0] == 200
    assert body.endswith(agent.calls[0].body + b"}")


def test_slow_upload_of_a_16_mib_file_passes_the_import_form(relay, pages):
    path = "/admin/toolbox/tool/import/"
    hidden_fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', pages.get(path).assert_ok().data.decode())
    document = {
        "openapi": "3.0.0",
        "info": {"title": "Shop", "version": "1"},
        "servers": [{"url": "http://127.0.0.1:1"}],
        "paths": {"/orders": {"get": {"operationId": "list_uploaded_orders", "responses": {}}}},
    }
    upload = ("file", ("shop.json", json.dumps(document).ljust(16 * MIB)))
    body, content_type = urllib3.encode_multipart_formdata([*hidden_fields, upload])
    cookies = "; ".join(f"{name}={cookie.value}" for name, cookie in pages.cookies.items())
    headers = {"Content-Length": len(body), "Content-Type": content_type, "Cookie": cookies}
    with open_socket(relay, format_head("POST", path, headers)) as client:
        send_slowly(client, body)
        status, page = read_response(client)
    assert status in (200, 302)
    assert b"list_uploaded_orders" in page + relay.get("/api/tools").data


def test_slow_download_completes(relay, start_provider):
    capability, _ = start_provider(body=json.dumps("a" * 2 * MIB).encode())
    received = bytearray()
    with open_socket(relay, format_call(relay, capability, {"Connection": "close"})) as client:
        while chunk := client.recv(32 * 1024):
            received += chunk
            time.sleep(3 * WRITE_TIMEOUT / 64)
    assert json.loads(received.partition(b"\r\n\r\n")[2])["result"] == "a" * 2 * MIB


def test_silent_call_silent_stream_and_idle_connection_outlast_the_timeouts(relay, start_provider):
    async def stream_with_a_pause(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(2 * READ_TIMEOUT)
        return response

    slow, _ = start_provider(delay=2 * READ_TIMEOUT)
    pausing, _ = start_provider(handler=stream_with_a_pause)
    with (
        open_socket(relay, HEALTH_CHECK) as idle,
        open_socket(relay, format_call(relay, slow) + b"GET /hea") as call,
        open_socket(relay, format_call(relay, pausing, stream=True)) as stream,
    ):
        assert read_response(idle)[0] == 200
        assert read_response(call)[0] == 200
        assert b"event: reach.done" in read_response(stream)[1]
        idle.sendall(HEALTH_CHECK)
        assert read_response(idle)[0] == 200


@pytest.mark.parametrize("cookie", ["", "reach_session=unknownsessionkey"])
def test_anonymous_uploads_are_refused_and_hold_no_memory(relay, cookie):
    upload = format_head("POST", "/login/", {"Content-Length": 16_000_000, "Cookie": cookie}) + b"a" * 15_000_000
    megabytes_before = relay.get_rss_megabytes()
    with ExitStack() as cleanup:
        clients = [cleanup.enter_context(open_socket(relay, upload)) for _ in range(20)]
        assert relay.get_rss_megabytes() - megabytes_before < 20
        assert {read_problem(client) for client in clients} == {(413, "too_large")}


def test_pipelined_upload_waits_for_the_call_before_it_and_then_passes(relay, start_provider):
    slow, _ = start_provider(delay=1.5 * READ_TIMEOUT)
    fast, _ = start_provider(body=b"2")
    upload = format_post(relay, "/api/reach", {"capability": fast, "payload": "a" * 8 * MIB}, {"Connection": "close"})
    with open_socket(relay, format_call(relay, slow) + upload) as client:
        assert re.findall(rb'"result":(\d+)', read_until_closed(client)) == [b"1", b"2"]


def test_console_websocket_that_never_reads_is_disconnected(relay, pages):
    headers = WEBSOCKET_HEADERS | {"Cookie": f"reach_session={pages.session_id}", "Origin": "http://127.0.0.1"}
    ping = b"\x89\xfd" + bytes(4) + b"a" * 125  # masked with zeros; its pong is as large
    with open_socket(relay, format_head("GET", "/live", headers)) as client:
        assert client.recv(12) == b"HTTP/1.1 101"
        client.sendall(ping * 5000)
        assert wait_until(lambda: not is_open_in_relay(relay, client))


def test_connections_past_the_limit_are_refused_while_calls_succeed(deployment, new_agent):
    relay = deployment.start_relay()
    capability = relay.create_capability()
    relay.register(new_agent(), capability)
    resource.prlimit(relay.process.pid, resource.RLIMIT_NOFILE, (400, 400))
    with ExitStack() as cleanup:
        first, *_, last = (cleanup.enter_context(open_socket(relay)) for _ in range(450))
        status, body = read_response(last)
        assert status == 503
        assert json.loads(body)["code"] == "unavailable"
        assert json.loads(body)["delivered"] == "no"
        first.sendall(format_call(relay, capability))
        assert read_response(first)[0] == 200
    assert relay.output.count("limit of 300 connections") == 1
    assert relay.reach(capability).status == 200
