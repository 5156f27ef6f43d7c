"""`python -m benchmarks.stubs.http_agent PORT`: an agent that returns 1 KB immediately, using minimal CPU."""

import asyncio
import json
import sys
from typing import cast

import httptools
import uvloop


def build_json_response(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


RESPONSE_BODY = json.dumps({"passages": [{"id": number, "text": "answer " * 11} for number in range(10)]}).encode()
RESPONSE = build_json_response(RESPONSE_BODY)


class StubHttpAgent(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._transport.write(RESPONSE)


class StubJsonServer(StubHttpAgent):
    """The base class of stubs whose response depends on the request body."""

    _body = b""

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        request_body, self._body = self._body, b""
        self._transport.write(self.build_response(request_body))

    def build_response(self, request_body: bytes) -> bytes:
        raise NotImplementedError


async def run_server(protocol: type[asyncio.Protocol], port: int) -> None:
    server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(run_server(StubHttpAgent, int(sys.argv[1])))
