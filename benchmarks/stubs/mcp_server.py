"""`python -m benchmarks.stubs.mcp_server PORT [sdk]`: an MCP server with one tool, which returns 1 KB immediately.

The default implementation uses minimal CPU. With `sdk` it is the official low-level server, to measure that server's
cost.
"""

import json
import sys
from typing import Any

import msgspec
import uvloop

from benchmarks.stubs.http_agent import RESPONSE_BODY, StubJsonServer, build_json_response, run_server

TOOL = {
    "name": "search",
    "description": "Finds passages.",
    "inputSchema": {"type": "object", "properties": {"messages": {"type": "array"}}, "required": ["messages"]},
    "outputSchema": {"type": "object", "properties": {"passages": {"type": "array"}}, "required": ["passages"]},
}
TOOL_RESULT = {
    "content": [{"type": "text", "text": RESPONSE_BODY.decode()}],
    "structuredContent": json.loads(RESPONSE_BODY),
    "isError": False,
}
NO_CACHE_FIELDS = {"ttlMs": 0, "cacheScope": "private"}
SERVER_CAPABILITIES: dict[str, Any] = {"capabilities": {"tools": {}}}
RESULTS_BY_METHOD: dict[str, dict[str, Any]] = {
    "server/discover": {"supportedVersions": ["2026-07-28"], **SERVER_CAPABILITIES, **NO_CACHE_FIELDS},
    "initialize": {
        "protocolVersion": "2025-11-25",
        "serverInfo": {"name": "instant", "version": "1"},
        **SERVER_CAPABILITIES,
    },
    "tools/list": {"tools": [TOOL], **NO_CACHE_FIELDS},
    "tools/call": TOOL_RESULT,
    "ping": {},
}
ENCODED_RESULTS = {
    name: msgspec.Raw(msgspec.json.encode({"resultType": "complete", **result}))
    for name, result in RESULTS_BY_METHOD.items()
}


class JsonRpcRequest(msgspec.Struct):
    method: str = ""
    id: int | str | None = None


class StubMcpServer(StubJsonServer):
    def build_response(self, request_body: bytes) -> bytes:
        request = msgspec.json.decode(request_body or b"{}", type=JsonRpcRequest)
        if request.id is None:
            status = b"202 Accepted" if request.method else b"405 Method Not Allowed"
            return b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status
        result, not_found_error = (
            ENCODED_RESULTS.get(request.method),
            {"error": {"code": -32601, "message": "Method not found"}},
        )
        body = msgspec.json.encode(
            {"jsonrpc": "2.0", "id": request.id, **({"result": result} if result else not_found_error)}
        )
        return build_json_response(body)


def run_sdk_server(port: int) -> None:
    import uvicorn
    from mcp.server import Server
    from mcp_types import CallToolResult

    async def call_tool(context: Any, params: Any) -> CallToolResult:
        return CallToolResult.model_validate(TOOL_RESULT)

    server = Server("instant", on_call_tool=call_tool, get_tool_input_schema=lambda name: TOOL["inputSchema"])  # type: ignore[arg-type,return-value]
    uvicorn.run(server.streamable_http_app(json_response=True, stateless_http=True), port=port, log_level="error")


if __name__ == "__main__":
    if sys.argv[2:]:
        run_sdk_server(int(sys.argv[1]))
    else:
        uvloop.run(run_server(StubMcpServer, int(sys.argv[1])))
