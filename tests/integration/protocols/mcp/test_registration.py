"""What the relay discovers when an MCP server registers."""

import pytest

from tests.support.environment import make_unique_name
from tests.support.ports import reserve_port
from tests.support.protocols.mcp import register_server
from tests.support.protocols.mcp_sdk import ADD_ARGUMENTS


def build_tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def assert_url_is_rejected(admin, url, expected_cause):
    agent_id = make_unique_name("replica")
    response = admin.post("/api/register", agent_id=agent_id, protocol="mcp", url=url)
    assert response["field"] == "url"
    assert expected_cause in response["detail"]
    assert admin.get(f"/api/endpoints/{agent_id}").status == 404


def test_unreachable_server_is_rejected(admin):
    assert_url_is_rejected(admin, f"http://127.0.0.1:{reserve_port()}/mcp", "connection refused")


def test_url_that_is_not_http_is_rejected(admin):
    assert_url_is_rejected(admin, "ftp://127.0.0.1/", "http://")


@pytest.mark.parametrize(("options", "cause"), [({"status": 401}, "401: the token"), ({"body": b"<html>"}, "not JSON")])
def test_server_that_does_not_respond_in_mcp_is_rejected(admin, new_agent, options, cause):
    assert_url_is_rejected(admin, new_agent(**options).url, cause)


def test_endless_tool_list_is_rejected(admin, new_mcp_server):
    server = new_mcp_server(list_result={"tools": [build_tool("a")], "nextCursor": "again"})
    assert_url_is_rejected(admin, server.url, "repeated a cursor")


def test_more_than_1000_tools_are_rejected(admin, new_mcp_server):
    assert_url_is_rejected(admin, new_mcp_server(*(f"t{index}" for index in range(1001))).url, "1,000 tools")


def test_invalid_tools_are_reported_and_the_others_imported(admin, new_mcp_server):
    valid, external_ref, no_schema, duplicate = (make_unique_name("tool") for _ in range(4))
    tools = [
        build_tool(f"{valid}.get/all"),
        build_tool(external_ref, inputSchema={"type": "object", "properties": {"a": {"$ref": "other.json"}}}),
        {"name": no_schema},
        build_tool(duplicate),
        build_tool(duplicate),
    ]
    status = register_server(admin, new_mcp_server(list_result={"tools": tools})).assert_ok()
    assert set(status["rejected_capabilities"]) == {external_ref, no_schema, duplicate}
    assert "self-contained" in status["rejected_capabilities"][external_ref]
    assert admin.get(f"/api/tools/{valid}_get_all")["definition"]["tool"] == f"{valid}.get/all"


def test_capability_must_name_a_tool_of_the_server(admin, new_mcp_server, tool_name):
    assert register_server(admin, new_mcp_server(tool_name), capabilities=["other"])["field"] == "capabilities[0]"


def test_tool_can_be_registered_as_a_capability(admin, capability, new_sdk_mcp_server):
    register_server(admin, server := new_sdk_mcp_server(capability), capabilities=[capability]).assert_ok()
    assert admin.reach(capability, ADD_ARGUMENTS).assert_ok()["result"] == {"total": 3, "replica": server.id}
    assert admin.reach(capability, {"a": "x"}).problem == (422, "rejected")


def test_empty_capability_list_is_valid_for_mcp_but_not_for_http(admin, new_mcp_server, tool_name):
    register_server(admin, server := new_mcp_server(tool_name), capabilities=[]).assert_ok()
    admin.call_tool(tool_name).assert_ok()
    assert admin.post("/api/register", agent_id=server.id, url=server.url, capabilities=[])["field"] == "capabilities"
