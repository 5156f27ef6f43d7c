"""The relay's outbound HTTP client, against servers that send raw bytes."""

import asyncio
import gzip
import socket
import threading
from contextlib import asynccontextmanager, closing, suppress

import pytest

from agent_reach.wire.sse import BodyTooLargeError
from reach_common.event_loop import DnsIsolatingEventLoop
from routing.transports.http_client import HttpClient, ProtocolError

TIMEOUT_SECONDS = 15


@asynccontextmanager
async def serve_connections(handle_connection):
    """Yield an async function that opens a connection to a server running `handle_connection`."""
    async with await asyncio.start_server(handle_connection, "127.0.0.1") as server, asyncio.timeout(TIMEOUT_SECONDS):
        client, url = HttpClient([]), f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        try:
            yield lambda: client.connect(url, TIMEOUT_SECONDS)
        finally:
            await client.close()


def read_body(first_part, second_part):
    """Return the body of a 200 response. `second_part` is sent only after the client has read the headers."""
    writers = []

    async def write_first_part(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + first_part)

    async def send_request():
        async with serve_connections(write_first_part) as connect:
            connection = await connect()
            try:
                response = await connection.send("GET", {})
                writers[0].write(second_part)
                return await response.read(100)
            finally:
                connection.close()
                writers[0].close()

    return asyncio.run(send_request())


@pytest.mark.parametrize(("headers", "expected_connection_count"), [({}, 1), ({"Connection": "close"}, 3)])
def test_connection_is_reused_unless_request_has_connection_close(headers, expected_connection_count):
    writers = []

    async def respond_to_each_request(reader, writer):
        writers.append(writer)
        while line := await reader.readline():
            if line == b"\r\n":
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def send_three_requests():
        async with serve_connections(respond_to_each_request) as connect:
            for _ in range(3):
                with closing(await connect()) as connection:
                    await connection.send("GET", headers)

    asyncio.run(send_three_requests())
    assert len(writers) == expected_connection_count


def test_long_response_header_is_accepted():
    assert read_body(b"Link: " + b"a" * 20_000 + b"\r\nContent-Length: 2\r\n\r\n", b"{}") == b"{}"


def test_oversized_response_header_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        read_body(b"Link: " + b"a" * 200_000, b"")


def test_malformed_chunk_is_a_protocol_error():
    with pytest.raises(ProtocolError):
        read_body(b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", b"no size\r\n")


def test_compressed_response_is_limited_by_its_decompressed_size():
    body = gzip.compress(bytes(10_000))
    with pytest.raises(BodyTooLargeError):
        read_body(b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body), body)


@pytest.mark.parametrize(("status_line", "expected"), [(b"102 Processing", "interim"), (b"204 No Content", "204")])
def test_endless_responses_to_one_request_close_the_connection(status_line, expected):
    async def send_request():
        disconnected = asyncio.Event()

        async def write_1000_responses(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            with closing(writer), suppress(ConnectionError):
                for _ in range(1000):
                    writer.write(b"HTTP/1.1 %s\r\n\r\n" % status_line)
                    await writer.drain()
                    await asyncio.sleep(0)
                return
            disconnected.set()

        async with serve_connections(write_1000_responses) as connect:
            with closing(await connect()) as connection:
                try:
                    outcome = (await connection.send("GET", {})).status
                except ProtocolError as error:
                    outcome = error
            await disconnected.wait()
            return str(outcome)

    assert expected in asyncio.run(send_request())


def test_hung_dns_lookups_delay_no_other_lookup(monkeypatch):
    release_lookups, real_getaddrinfo = threading.Event(), socket.getaddrinfo

    def fake_getaddrinfo(host, port, family, socket_type, protocol, flags):
        if host == "fast.test" and not flags & socket.AI_NUMERICHOST:
            host, flags = "127.0.0.1", 0
        if host == "127.0.0.1" or flags & socket.AI_NUMERICHOST:
            return real_getaddrinfo(host, port, family, socket_type, protocol, flags | socket.AI_NUMERICHOST)
        release_lookups.wait(60)
        raise socket.gaierror

    async def connect_during_hung_lookups(port):
        client = HttpClient([])
        hung_connects = [client.connect(f"http://{index}.test/", 60) for index in range(40)]
        errors = asyncio.gather(*hung_connects, return_exceptions=True)
        await asyncio.sleep(0.1)
        try:
            (await client.connect(f"http://fast.test:{port}/", TIMEOUT_SECONDS)).close()
        finally:
            release_lookups.set()
        messages = [str(error) for error in await errors]
        await client.close()
        return messages

    monkeypatch.setattr(socket, "getaddrinfo", fake_getaddrinfo)
    with socket.create_server(("127.0.0.1", 0)) as server, asyncio.Runner(loop_factory=DnsIsolatingEventLoop) as runner:
        messages = runner.run(connect_during_hung_lookups(server.getsockname()[1]))
    assert messages == [f"DNS lookup of {index}.test failed" for index in range(40)]
