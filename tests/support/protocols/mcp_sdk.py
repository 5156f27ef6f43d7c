"""Servers and clients of the official MCP SDK, which is slow to import."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel, ConfigDict

from tests.support.environment import make_unique_name
from tests.support.ports import reserve_port
from tests.support.protocols.mcp import SESSION_VERSION, STATELESS_VERSION, send_rpc
from tests.support.stubs.asgi_server import AsgiServer

ADD_ARGUMENTS = {"a": 1, "b": 2}


class AddResult(BaseModel):
    model_config = ConfigDict(title="Sum")  # the tool digests in the 0.1.0 dump cover this title

    total: int
    replica: str


class ReceivedMessage(NamedTuple):
    headers: dict
    body: dict


class SdkMcpServer:
    """A SESSION_VERSION server does not support STATELESS_VERSION, and requires a session."""

    def __init__(self, *tool_names, version=STATELESS_VERSION, reported_name="calculator"):
        self.id, self.version, self.port = make_unique_name("replica"), version, reserve_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.messages = []
        self._sdk_server = MCPServer(reported_name, log_level="CRITICAL")
        for tool_name in tool_names:
            self.add_tool(tool_name)
        self.start()

    def add_tool(self, name, function=None):
        """Add a tool that calls `function`. The default returns an `AddResult` for the arguments `a` and `b`."""

        def add_numbers(a: int, b: int) -> AddResult:
            return AddResult(total=a + b, replica=self.id)

        self._sdk_server.add_tool(function or add_numbers, name=name, description="Adds two numbers.")
        return self

    def remove_tool(self, name):
        self._sdk_server.remove_tool(name)

    def list_headers(self, method):
        """Return the headers of each request for `method`."""
        return [message.headers for message in self.messages if message.body.get("method") == method]

    def start(self):
        """After a restart, the server has the same port and no sessions."""
        self._application = self._sdk_server.streamable_http_app()
        self._server = AsgiServer(self._handle_scope, self.port)

    def stop(self):
        self._server.kill()

    async def _handle_scope(self, scope, receive, send):
        body = bytearray()

        async def receive_and_record():
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                headers = {name.decode(): value.decode() for name, value in scope["headers"]}
                self.messages.append(ReceivedMessage(headers, json.loads(body or b"{}")))
            return message

        if scope["type"] == "http" and self.version == SESSION_VERSION:
            stateless_header = b"mcp-protocol-version", STATELESS_VERSION.encode()
            scope["headers"] = [header for header in scope["headers"] if header != stateless_header]
        await self._application(scope, receive_and_record, send)


@asynccontextmanager
async def connect_client(api_client, version=STATELESS_VERSION):
    send_rpc(api_client, "ping").assert_ok()  # loads the relay's SDK: the client's first request times out after 10 s
    headers = {"Authorization": f"Bearer {api_client.api_key}"}
    # verify=False skips loading the CA certificates, which plain HTTP does not use.
    async with httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http_client:
        transport = streamable_http_client(f"{api_client.url}/mcp", http_client=http_client)
        async with Client(transport, mode="auto" if version == STATELESS_VERSION else "legacy") as client:
            assert client.protocol_version == version
            yield client


def run_with_client(api_client, function, version=STATELESS_VERSION):
    """Await `function(client)` with a connected SDK client, and return its result."""

    async def connect_and_run():
        async with connect_client(api_client, version) as client:
            return await function(client)

    return asyncio.run(connect_and_run())


def call_tool(api_client, name, arguments=None, version=STATELESS_VERSION, **options):
    return run_with_client(api_client, lambda client: client.call_tool(name, arguments, **options), version)


def list_tools(api_client, version=STATELESS_VERSION):
    """Return the first page of tools, by name."""
    return {tool.name: tool for tool in run_with_client(api_client, lambda client: client.list_tools(), version).tools}
