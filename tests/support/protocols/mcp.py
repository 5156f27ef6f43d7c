"""MCP as plain JSON: a caller's requests, a stub server, and queries of a relay's imported tools."""

import re

from aiohttp import web

from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import StubAgent

STATELESS_VERSION, SESSION_VERSION = VERSIONS = "2026-07-28", "2025-11-25"
CALL_META_KEY = "agent-reach/call"
PROGRESS_META = {"progressToken": 1}
REQUEST_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
    "MCP-Protocol-Version": SESSION_VERSION,
}


def open_rpc_stream(client, method, params=None, headers=None):
    """Send a SESSION_VERSION request to /mcp without waiting. `params` of type bytes is the whole body."""
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}
    body = params if isinstance(params, bytes) else request
    return client.open_stream("POST", "/mcp", body, REQUEST_HEADERS | (headers or {}))


def send_rpc(client, method, params=None, headers=None):
    with open_rpc_stream(client, method, params, headers) as stream:
        return stream.read_response()


def call_tool(client, name, arguments=None, headers=None):
    """Return the result of `tools/call`."""
    params = {"name": name, "arguments": arguments or {}}
    return send_rpc(client, "tools/call", params, headers).assert_ok()["result"]


def wait_for_replay(client, name, arguments, headers):
    """Repeat a call that has an Idempotency-Key until its stored result is replayed, and return that result."""

    def get_replayed_result():
        result = call_tool(client, name, arguments, headers)
        return get_call_metadata(result).get("replayed") and result

    return wait_until(get_replayed_result)


def open_progress_stream(client, name, headers=None):
    return open_rpc_stream(client, "tools/call", {"name": name, "arguments": {}, "_meta": PROGRESS_META}, headers)


def get_call_metadata(result):
    return result["_meta"][CALL_META_KEY]


def list_tool_descriptions(client):
    """Return the descriptions on the first page of `tools/list`, by tool name."""
    return {tool["name"]: tool["description"] for tool in send_rpc(client, "tools/list")["result"]["tools"]}


def register_server(client, server, **fields):
    return client.post("/api/register", agent_id=server.id, protocol="mcp", url=server.url, **fields)


def respond_with(status=200, **members):
    """Return a handler whose JSON-RPC response has `members`, such as `result` or `error`."""

    async def handle_request(request):
        return web.json_response({"jsonrpc": "2.0", "id": (await request.json())["id"], **members}, status=status)

    return handle_request


def build_text_blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


class StubMcpServer:
    """A STATELESS_VERSION server. `descriptions` maps the name of each listed tool to its description.

    `handler` is an aiohttp handler for `tools/call`. `list_result` replaces the result of `tools/list`.
    """

    def __init__(self, *tool_names, reported_name="orders", handler=None, list_result=None, agent_id=None, path="/mcp"):
        self.descriptions, self.reported_name = dict.fromkeys(tool_names, "Version 1."), reported_name
        self.handler, self.list_result = handler or respond_with(result={"content": []}), list_result
        self.input_schema, self.called_tools, self.list_count = {"type": "object"}, [], 0
        self.agent = StubAgent(agent_id or make_unique_name("replica"), handler=self._handle_request, path=path).start()
        self.id, self.url, self.port, self.stop = self.agent.id, self.agent.url, self.agent.port, self.agent.stop

    async def _handle_request(self, request):
        message = await request.json()
        if message["method"] == "tools/call":
            self.called_tools.append(message["params"]["name"])
            return await self.handler(request)
        if message["method"] == "tools/list":
            self.list_count += 1
            return await respond_with(result=self.list_result or {"tools": self._list_tools()})(request)
        server_info = {"io.modelcontextprotocol/serverInfo": {"name": self.reported_name}}
        return await respond_with(result={"supportedVersions": [STATELESS_VERSION], "_meta": server_info})(request)

    def _list_tools(self):
        descriptions = dict(self.descriptions)  # the test's thread may change it
        return [
            {"name": name, "description": description, "inputSchema": self.input_schema}
            for name, description in descriptions.items()
        ]


def list_tool_requests(admin, *servers):
    """Return the tool requests of `servers`, including rejected ones."""
    agent_ids = {server.id for server in servers}
    tool_requests = admin.get("/api/tool-requests?limit=1000").assert_ok()["results"]
    return [request for request in tool_requests if agent_ids.intersection(request["replicas"])]


def list_tool_request_names(admin, *servers):
    return sorted(request["name"] for request in list_tool_requests(admin, *servers))


def read_pool_from_console(page_client, tool_name):
    """Return the agent_ids on the tool's console page, in order."""
    return re.findall('data-endpoint="(.*?)"', page_client.get(f"/tools/{tool_name}/").assert_ok().text)


def find_responders(admin, tool_name, servers, arguments=None):
    """Return the agent_ids of those `servers` that can get a call to the tool, by draining each one that responds."""
    remaining_ids, responder_ids, drained_ids = {server.id for server in servers}, set(), []
    while (response := admin.call_tool(tool_name, arguments)).status == 200:
        remaining_ids.remove(agent_id := response["agent_id"])
        responder_ids.add(agent_id)
        if not remaining_ids:
            break
        admin.patch(f"/api/endpoints/{agent_id}", drained=True).assert_ok()
        drained_ids.append(agent_id)
    else:
        assert response.problem == (503, "no_endpoint")
    for agent_id in drained_ids:
        admin.patch(f"/api/endpoints/{agent_id}", drained=False).assert_ok()
    return responder_ids
