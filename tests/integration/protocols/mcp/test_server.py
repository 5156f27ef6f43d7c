"""The relay's /mcp endpoint, called with plain JSON."""

import json

import pytest

from tests.support.clients.api_client import ApiClient
from tests.support.polling import run_concurrently, wait_until
from tests.support.protocols import mcp
from tests.support.stubs.stub_agent import RequestBarrier

INVALID_MESSAGES = {
    "invalid JSON": (b"{", -32700),
    "invalid UTF-8": (b"\xff", -32700),
    "too deep": (b"[" * 200 + b"]" * 200, -32700),
    "batch": (b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]', -32600),
    "null id": (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600),
    "unknown method": (b'{"jsonrpc":"2.0","id":1,"method":"prompts/list"}', -32601),
    "params array": (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":[]}', -32602),
    "arguments type": (b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":3}}', -32602),
}


@pytest.mark.parametrize("case", INVALID_MESSAGES)
def test_invalid_message_gets_its_json_rpc_error(admin, case):
    body, expected_code = INVALID_MESSAGES[case]
    assert mcp.send_rpc(admin, "", body)["error"]["code"] == expected_code


def test_request_requires_an_api_key(admin):
    assert mcp.send_rpc(admin.with_api_key(None), "ping").problem == (401, "unauthenticated")


def test_only_the_origin_of_the_relay_is_allowed(admin):
    assert mcp.send_rpc(admin, "ping", headers={"Origin": "http://elsewhere.test"}).status == 403
    assert mcp.send_rpc(admin, "ping", headers={"Origin": admin.transport.origin})["result"] == {}


def test_get_is_not_allowed(admin):
    assert admin.get("/mcp").status == 405


def test_handshake_creates_no_session(admin):
    params = {"protocolVersion": mcp.SESSION_VERSION, "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    assert "Mcp-Session-Id" not in mcp.send_rpc(admin, "initialize", params).assert_ok().headers


def test_long_numbers_are_forwarded_unrounded(admin, pool):
    name, agent = pool({})
    arguments = '{"price": 0.12345678901234567890123, "id": 123456789012345678901234567890}'
    body = f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{name}","arguments":{arguments}}}}}'
    assert mcp.send_rpc(admin, "", body.encode())["result"]["content"][0]["text"] == arguments
    assert agent.calls[0].body == arguments.encode()


def test_result_with_an_out_of_range_number_is_returned_as_text(admin, pool):
    name, _ = pool({"body": b'{"a": 1e999}'})
    assert mcp.call_tool(admin, name)["content"][0]["text"] == '{"a": 1e999}'


@pytest.mark.parametrize("version", mcp.VERSIONS)
def test_caller_disconnect_cancels_the_call(admin, pool, version):
    name, agent = pool({"barrier": RequestBarrier()})
    meta = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}
    headers = {"Accept": "application/json", "MCP-Protocol-Version": version, "Mcp-Method": "tools/call"}
    tcp_client = ApiClient(admin.url, admin.api_key)
    with mcp.open_rpc_stream(tcp_client, "tools/call", {"name": name, "_meta": meta}, headers | {"Mcp-Name": name}):
        wait_until(lambda: agent.calls)
    wait_until(lambda: agent.calls[0].cancelled, timeout=10)  # before the call's deadline would cancel it


def test_concurrent_calls_keep_their_own_api_keys_and_traces(admin, pool):
    name, agent = pool({"delay": 0.05})
    callers = [admin.create_api_key(reaches=[name]) for _ in range(8)]

    def call_tool(index):
        trace_id = f"{index + 1:032x}"
        arguments, traceparent = {"caller": callers[index].name, "trace_id": trace_id}, f"00-{trace_id}-{'cd' * 8}-01"
        params = {"name": name, "arguments": arguments, "_meta": {"traceparent": traceparent}}
        mcp.send_rpc(callers[index], "tools/call", params).assert_ok()

    run_concurrently(len(callers), call_tool)
    assert {call.headers["Reach-Caller"] for call in agent.calls} == {caller.name for caller in callers}
    for call in agent.calls:
        assert call.headers["Reach-Caller"] == json.loads(call.body)["caller"]
        assert json.loads(call.body)["trace_id"] in call.headers["traceparent"]
