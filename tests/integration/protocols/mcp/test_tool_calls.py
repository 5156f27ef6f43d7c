"""Calls to a stub MCP server: errors, retries, sessions and secrets."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.protocols import mcp
from tests.support.protocols.mcp import build_text_blocks, register_server, respond_with
from tests.support.stubs.stub_agent import abort_connection

SECRET = "the-token-of-the-server"
NO_SESSION_ERROR = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
ORDER_JSON = '{"total": 3, "card": "4111"}'


def respond_with_text(status, text, content_type="text/plain"):
    async def handle_request(request):
        return web.Response(status=status, text=text, content_type=content_type)

    return handle_request


def respond_with_error(status, code, message=SECRET, **members):
    return respond_with(status, error={"code": code, "message": message}, **members)


FAILURES = {  # the handler, the problem code, and the value that the response names
    "aborted connection": (abort_connection, "upstream_error", "connection closed"),
    "empty stream": (respond_with_text(200, "id: 1\ndata:\n\n", "text/event-stream"), "upstream_error", "no result"),
    "internal error": (respond_with_error(200, -32603), "upstream_error", "-32603"),
    "HTTP 500": (respond_with_error(500, 1), "upstream_error", "error 1"),
    "HTTP 404": (respond_with(404), "upstream_error", "404: url"),
    "invalid content": (respond_with(result={"content": SECRET}), "invalid_result", "content blocks"),
    "invalid params": (respond_with_error(400, -32602, "a bad session"), "rejected", "a bad session"),
    "suspect session": (respond_with_error(400, 1, "Invalid session ID", id=None), "upstream_error", "error 1"),
    "no session": (respond_with(400, id=None, error=NO_SESSION_ERROR), "upstream_error", "-32000"),
    "unsupported version": (respond_with_error(400, -32022), "upstream_error", "-32022"),
    "unsupported version in HTTP 500": (respond_with_error(500, -32022), "upstream_error", "-32022"),
    "input required": (respond_with(result={"resultType": "input_required"}), "rejected", "input_required"),
}


class ExpiringSessionServer:
    """A handler that responds to calls in its first session with `reject_call`."""

    def __init__(self, reject_call):
        self._reject_call, self.session_ids, self.call_session_ids = reject_call, [], []

    async def __call__(self, request):
        method, session_id = (await request.json())["method"], request.headers.get("Mcp-Session-Id")
        if method == "initialize":
            self.session_ids.append(make_unique_name("session"))
            response = await respond_with(result={"protocolVersion": mcp.SESSION_VERSION})(request)
            response.headers["Mcp-Session-Id"] = self.session_ids[-1]
            return response
        if method != "tools/call":
            return web.Response(status=202 if session_id else 400)
        self.call_session_ids.append(session_id)
        handler = self._reject_call if session_id == self.session_ids[0] else respond_with(result={"content": []})
        return await handler(request)


@pytest.fixture
def oauth_issuer(admin, new_agent):
    """A token endpoint that issues the-token-1, the-token-2 and so on. `credential` names its credential."""

    async def issue_token(request):
        return web.json_response({"access_token": f"the-token-{len(issuer.calls)}", "token_type": "bearer"})

    issuer = new_agent(handler=issue_token)
    issuer.credential = admin.create_credential(type="oauth2", token_url=issuer.url, client_id="relay", secret=SECRET)
    return issuer


@pytest.mark.parametrize("case", FAILURES)
def test_possibly_delivered_call_is_not_resent_despite_the_hints(admin, new_mcp_server, tool_name, case):
    handler, expected_code, expected_text = FAILURES[case]
    hints = {"idempotentHint": True, "readOnlyHint": True}
    tool = {"name": tool_name, "inputSchema": {"type": "object"}, "annotations": hints}
    replicas = [new_mcp_server(handler=handler, list_result={"tools": [tool]}) for _ in range(2)]
    for replica in replicas:
        register_server(admin, replica, metadata={"server": tool_name}).assert_ok()
    response = admin.call_tool(tool_name)
    assert response["code"] == expected_code
    assert replicas[0].called_tools + replicas[1].called_tools == [tool_name]
    assert expected_text in response.text
    assert SECRET not in response.text


def test_tool_that_an_operator_marks_idempotent_fails_over(admin, owner, new_mcp_server, tool_name):
    broken_replica = new_mcp_server(tool_name, handler=abort_connection)
    working_replica = new_mcp_server(tool_name, handler=respond_with(result={"content": build_text_blocks("fine")}))
    for replica in (broken_replica, working_replica):
        register_server(owner, replica, metadata={"server": tool_name}).assert_ok()
        admin.wait_for_endpoint(replica, health="healthy")
    admin.post(f"/api/tools/{tool_name}/approve", idempotent=True).assert_ok()

    def call_and_count_failures():
        assert admin.call_tool(tool_name).assert_ok()["result"] == "fine"
        return len(broken_replica.called_tools)

    wait_until(call_and_count_failures)


@pytest.mark.parametrize(
    "reject_call",
    [
        respond_with_text(404, "Not Found"),
        respond_with_text(400, NO_SESSION_ERROR["message"]),
        respond_with(400, id=None, error=NO_SESSION_ERROR),
    ],
    ids=["HTTP 404", "text", "JSON-RPC error"],
)
def test_call_that_the_transport_rejected_is_resent_in_a_new_session(admin, new_agent, reject_call):
    server = ExpiringSessionServer(reject_call)
    admin.call_tool(admin.create_tool(protocol="mcp", endpoint=new_agent(handler=server).url)).assert_ok()
    assert len(server.session_ids) == 2
    assert server.call_session_ids == server.session_ids


@pytest.mark.parametrize(
    "reject_call",
    [
        respond_with(400, error=NO_SESSION_ERROR),
        respond_with_text(400, "The order was paid, but its session id could not be saved"),
        respond_with_error(400, 1, "Paid, and then: session not found", id=None),
    ],
    ids=["with request id", "text", "JSON-RPC error"],
)
def test_ambiguous_session_error_replaces_the_session_without_resending(admin, new_agent, reject_call):
    server = ExpiringSessionServer(reject_call)
    tool = admin.create_tool(protocol="mcp", endpoint=new_agent(handler=server).url)
    response = admin.call_tool(tool)
    assert response.problem == (502, "upstream_error")
    assert response["delivered"] == "unknown"
    assert len(server.call_session_ids) == 1
    admin.call_tool(tool).assert_ok()
    assert len(server.session_ids) == 2
    assert server.call_session_ids == server.session_ids


def test_rejected_oauth_token_is_renewed_and_never_echoed(admin, new_mcp_server, oauth_issuer):
    async def echo_second_token(request):
        if (authorization := request.headers["Authorization"]).endswith("2"):
            return await respond_with(result={"content": build_text_blocks(authorization)})(request)
        return web.Response(status=401)

    server = new_mcp_server(handler=echo_second_token)
    tool = admin.create_tool(protocol="mcp", endpoint=server.url, auth=oauth_issuer.credential)
    assert mcp.call_tool(admin, tool)["content"][0]["text"] == "Bearer (hidden)"
    assert len(oauth_issuer.calls) == 2


def test_rejected_token_on_a_ping_response_does_not_mark_the_call_undelivered(admin, new_agent, oauth_issuer):
    ping_response_received = asyncio.Event()

    async def handle_request(request):
        method = (await request.json()).get("method")
        if method == "server/discover":
            return await respond_with(result={"supportedVersions": [mcp.STATELESS_VERSION]})(request)
        if method is None:
            ping_response_received.set()
            oauth_issuer.handler, oauth_issuer.status = None, 500
            return web.Response(status=401)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: %s\n\n" % json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}).encode())
        await ping_response_received.wait()
        return response

    server = new_agent(handler=handle_request)
    response = admin.call_tool(admin.create_tool(protocol="mcp", endpoint=server.url, auth=oauth_issuer.credential))
    assert response.problem == (502, "upstream_error")
    assert response["delivered"] == "unknown"


@pytest.mark.parametrize(
    "handler",
    [
        respond_with(result={"content": build_text_blocks(SECRET), "structuredContent": {"seen": SECRET}}),
        respond_with(result={"content": build_text_blocks(f"{SECRET} has expired"), "isError": True}),
        respond_with_error(403, 1, f"{SECRET} lacks a scope"),
    ],
    ids=["result", "error result", "JSON-RPC error"],
)
def test_token_of_the_server_is_redacted_on_every_route(admin, capability, new_mcp_server, tool_name, handler):
    server = new_mcp_server(tool_name, capability, handler=handler)
    register_server(admin, server, auth_token=SECRET, capabilities=[capability]).assert_ok()
    for response in (
        admin.call_tool(tool_name),
        mcp.send_rpc(admin, "tools/call", {"name": tool_name}),
        admin.reach(capability, {}),
    ):
        assert "(hidden)" in response.text
        assert SECRET not in response.text


@pytest.mark.parametrize(
    ("texts", "tool_fields", "expected_result"),
    [
        ([ORDER_JSON], {"output_filter": ["total"]}, {"total": 3}),
        ([ORDER_JSON] * 2, {"output_filter": ["total"]}, [{"total": 3}] * 2),
        (["card 4111"], {"output_filter": ["total"]}, None),
        (['{"total": 3}'], {"output_schema": {"total": "integer"}}, {"total": 3}),
        (['{"total": 3}'], {}, '{"total": 3}'),
    ],
)
def test_json_text_is_parsed_if_its_fields_are_needed(admin, new_mcp_server, texts, tool_fields, expected_result):
    server = new_mcp_server(handler=respond_with(result={"content": build_text_blocks(*texts)}))
    tool = admin.create_tool(protocol="mcp", endpoint=server.url, **tool_fields)
    assert admin.call_tool(tool).assert_ok()["result"] == expected_result
