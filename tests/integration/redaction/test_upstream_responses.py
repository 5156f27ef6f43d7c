"""Each kind of upstream echoes its secrets by each kind of response, to each kind of caller."""

import json
from base64 import b64encode
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp import web

from tests.support.environment import make_unique_name
from tests.support.protocols import a2a, mcp

TOKEN, QUERY_SECRET = "t0kenvalue/with+odd=characters", "queryvalue/9+x"
QUERY = f"?format=json&code={quote(QUERY_SECRET, safe='')}"
HIDDEN = b"(hidden)"


def assert_redacted(data):
    assert HIDDEN in data
    assert b"t0kenvalue" not in data
    assert b"queryvalue" not in data


def echo_request(request):
    """Return the token and the query value, as they were sent and re-encoded."""
    authorization = request.headers["Authorization"]
    return f"{authorization} {quote(authorization, safe='')} {request.raw_path} {request.query['code']}"


def encode_response(value, status=200):
    body = json.dumps(value).replace("/", "\\/").replace("+", "\\u002B")
    return web.Response(text=body, status=status, content_type="application/json")


def encode_rpc(rpc, **members):
    return encode_response({"jsonrpc": "2.0", "id": rpc["id"], **members})


def build_task(state, text):
    message = {"role": "ROLE_AGENT", "parts": [{"text": text}]}
    return {"task": a2a.build_task() | {"status": {"state": state, "message": message}}}


HTTP_RESPONSES = {
    "result": lambda text: encode_response({"seen": text, text: [json.dumps(text)]}),
    "json_error": lambda text: encode_response({"error": text}, 400),
    "text_error": lambda text: web.Response(text=text, status=400),
    "truncated_error": lambda text: web.Response(text=f"{text[:18]}...", status=400),
}
A2A_RESPONSES = {
    "result": lambda rpc, text: encode_rpc(rpc, result=build_task("TASK_STATE_COMPLETED", text)),
    "rejected_task": lambda rpc, text: encode_rpc(rpc, result=build_task("TASK_STATE_REJECTED", text)),
    "error": lambda rpc, text: encode_rpc(rpc, error={"code": -32602, "message": text, "data": [text]}),
}
MCP_RESPONSES = {
    "result": lambda rpc, text: encode_rpc(rpc, result={"content": [{"type": "text", "text": text}]}),
    "structured": lambda rpc, text: encode_rpc(rpc, result={"content": [], "structuredContent": {"seen": text}}),
    "tool_error": lambda rpc, text: encode_rpc(
        rpc, result={"content": [{"type": "text", "text": text}], "isError": True}
    ),
    "error": lambda rpc, text: encode_rpc(rpc, error={"code": -32602, "message": text}),
}
CALLERS = {
    "reach": lambda caller, name: caller.reach(name, {}),
    "stream": lambda caller, name: caller.reach(name, {}, stream=True),
    "mcp": lambda caller, name: mcp.send_rpc(caller, "tools/call", {"name": name}),
    "a2a": lambda caller, name: a2a.send_message(caller, name),
    "a2a_stream": lambda caller, name: a2a.send_rpc(caller, name, "SendStreamingMessage", a2a.build_message_params()),
}
parametrize_callers = pytest.mark.parametrize("send_call", CALLERS.values(), ids=CALLERS)


@pytest.fixture
def register_agent(admin, new_agent, capability):
    """Register an agent of `capability` whose response is `respond(request)`."""

    def register_upstream(respond, query=QUERY, auth_token=TOKEN, **fields):
        async def handle_request(request):
            response = respond(request)
            return response if isinstance(response, web.Response) else await response

        agent = new_agent(handler=handle_request)
        address = SimpleNamespace(id=agent.id, url=agent.url + query)
        admin.register(address, capability, auth_token=auth_token, **fields)
        return agent

    return register_upstream


@pytest.fixture
def register_mcp_server(register_agent, capability):
    def register_upstream(respond):
        async def handle_request(request):
            rpc, text = await request.json(), echo_request(request)
            if rpc["method"] == "tools/call":
                return respond(rpc, text)
            tools = [{"name": capability, "description": text, "inputSchema": {"type": "object"}}]
            server_info = {"io.modelcontextprotocol/serverInfo": {"name": text}}
            discovery = {"supportedVersions": [mcp.STATELESS_VERSION], "_meta": server_info}
            return encode_rpc(rpc, result={"tools": tools} if rpc["method"] == "tools/list" else discovery)

        return register_agent(handle_request, protocol="mcp")

    return register_upstream


@parametrize_callers
@pytest.mark.parametrize("respond", HTTP_RESPONSES.values(), ids=HTTP_RESPONSES)
def test_http_agent_response_is_redacted(caller, capability, register_agent, respond, send_call):
    register_agent(lambda request: respond(echo_request(request)))
    assert_redacted(send_call(caller, capability).data)


@parametrize_callers
@pytest.mark.parametrize("respond", A2A_RESPONSES.values(), ids=A2A_RESPONSES)
def test_a2a_agent_response_is_redacted(admin, caller, capability, new_a2a_agent, respond, send_call):
    async def handle_request(request):
        return respond(await request.json(), echo_request(request))

    agent = new_a2a_agent(None, handle_request)
    agent.card["supportedInterfaces"][0]["url"] += QUERY
    admin.register(agent, capability, protocol="a2a", auth_token=TOKEN)
    assert_redacted(send_call(caller, capability).data)


@parametrize_callers
@pytest.mark.parametrize("respond", MCP_RESPONSES.values(), ids=MCP_RESPONSES)
def test_mcp_server_response_is_redacted(caller, capability, register_mcp_server, respond, send_call):
    register_mcp_server(respond)
    assert_redacted(send_call(caller, capability).data)


@pytest.mark.parametrize("respond", HTTP_RESPONSES.values(), ids=HTTP_RESPONSES)
def test_tool_response_is_redacted(admin, new_agent, respond):
    async def handle_request(request):
        return respond(echo_request(request))

    credential = admin.create_credential(type="bearer", secret=TOKEN)
    tool = admin.create_tool(endpoint=new_agent(handler=handle_request).url + QUERY, auth=credential)
    assert_redacted(admin.call_tool(tool).data)


def test_oauth_token_and_client_credentials_are_redacted(admin, new_agent):
    issuer = new_agent(body=json.dumps({"access_token": TOKEN}).encode())
    client_credentials = b64encode(b"client:the-client-secret")
    service = new_agent(status=400, body=b" ".join([TOKEN.encode(), client_credentials, QUERY_SECRET.encode()]))
    credential = admin.create_credential(
        type="oauth2", token_url=issuer.url + QUERY, client_id="client", secret="the-client-secret"
    )
    response = admin.call_tool(admin.create_tool(endpoint=service.url, auth=credential))
    assert response["upstream_body"] == "(hidden) (hidden) (hidden)"


def test_streamed_events_are_redacted_and_otherwise_unchanged(caller, capability, register_agent):
    template = 'data: {0}\n\n: {0}\n\nid: 7\ndata: {{"seen":  "{0}", "n": 1.50}}\n\nevent: error\ndata: bad {1}\n\n'
    events = template.format(TOKEN, TOKEN[:14])
    register_agent(lambda _: web.Response(text=events, content_type="text/event-stream"))
    expected = template.format("(hidden)", "(hidden)").encode()
    assert caller.reach(capability, {}, stream=True).data.startswith(expected)


def test_mcp_progress_is_redacted(admin, new_agent):
    async def handle_request(request):
        rpc = await request.json()
        if rpc["method"] != "tools/call":
            return encode_rpc(rpc, result={"supportedVersions": [mcp.STATELESS_VERSION]})
        progress = {"progressToken": 1, "progress": 1, "message": echo_request(request)}
        messages = {"method": "notifications/progress", "params": progress}, {"id": rpc["id"], "result": {}}
        events = "".join(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n" for message in messages)
        return web.Response(text=events, content_type="text/event-stream")

    credential = admin.create_credential(type="bearer", secret=TOKEN)
    tool = admin.create_tool(protocol="mcp", endpoint=new_agent(handler=handle_request).url + QUERY, auth=credential)
    assert_redacted(mcp.send_rpc(admin, "tools/call", {"name": tool, "_meta": {"progressToken": 1}}).data)


def test_mcp_listing_is_stored_redacted(shared_deployment, register_mcp_server):
    server = register_mcp_server(MCP_RESPONSES["result"])
    rows = shared_deployment.execute_sql(
        "SELECT * FROM mcp_replicatool o JOIN mcp_replica r ON r.id = o.replica_id"
        " WHERE r.endpoint_id = (SELECT id FROM registry_endpoint WHERE agent_id = ?)",
        server.id,
    )
    assert_redacted(repr(rows).encode())


def test_a2a_card_text_is_redacted(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": capability, "description": f"Send {TOKEN}", "examples": [QUERY_SECRET]}])
    agent.card["supportedInterfaces"][0]["url"] += QUERY
    admin.register(agent, capability, protocol="a2a", auth_token=TOKEN)
    assert_redacted(caller.get(f"/a2a/{capability}{a2a.CARD_PATH}").assert_ok().data)


def test_a2a_discovery_error_is_redacted(owner, new_a2a_agent):
    agent = new_a2a_agent()
    response = owner.post("/api/register", agent_id=agent.id, protocol="a2a", url=f"{agent.url}/missing.json{QUERY}")
    assert_redacted(response.data)


def test_stored_idempotent_result_is_redacted(caller, capability, register_agent):
    agent = register_agent(lambda request: encode_response(echo_request(request)))
    headers = {"Idempotency-Key": make_unique_name("once")}
    caller.reach(capability, {}, headers).assert_ok()
    assert_redacted(caller.reach(capability, {}, headers).assert_ok().data)
    assert len(agent.calls) == 1


def test_failure_reason_is_redacted_in_problem_and_call_log(admin, shared_deployment, new_agent):
    location = f"http://user:t0kenvalue@other.invalid/types.xsd{QUERY}".replace("&", "&amp;")
    wsdl = f'<definitions xmlns="http://schemas.xmlsoap.org/wsdl/"><import namespace="a" location="{location}"/>'
    service = new_agent(body=f"{wsdl}</definitions>".encode())
    response = admin.call_tool(tool := admin.create_tool(protocol="soap", endpoint=service.url, operation="Get"))
    assert_redacted(response.data)
    assert_redacted(repr(shared_deployment.wait_for_call_log_entry(response)).encode())
    admin.flush_recorder()
    failed_attempts = shared_deployment.execute_sql(
        "SELECT * FROM routing_failedattempt WHERE agent_id = ?", f"tool:{tool}"
    )
    assert_redacted(repr(failed_attempts).encode())


def test_result_without_secret_keeps_its_exact_bytes(caller, capability, register_agent):
    result = (
        b'{"format": "json", "model": "gpt-4o-mini", "next": "https:\\/\\/a.example/?format=json&sort_key=created_at",'
        b' "download": "https://user:pw@b.example/f?sig=0123456789abcdef", "n": 1.50e400, "t0kenvalue": "\\u0041"}'
    )
    register_agent(lambda _: web.Response(body=result), f"{QUERY}&model=gpt-4o-mini&sort_key=created_at")
    assert result in caller.reach(capability, {}).assert_ok().data


def test_error_body_keeps_ordinary_words_and_links(caller, capability, register_agent):
    body = "Invalid json. See https://docs.example/errors?id=42&lang=en."
    register_agent(lambda _: web.Response(text=body, status=400))
    assert caller.reach(capability, {})["upstream_body"] == body


def test_short_token_is_redacted_only_after_the_bearer_prefix(caller, capability, register_agent):
    register_agent(lambda _: encode_response(["a test", "Bearer test"]), auth_token="test")
    assert caller.reach(capability, {}).assert_ok()["result"] == ["a test", "Bearer (hidden)"]
