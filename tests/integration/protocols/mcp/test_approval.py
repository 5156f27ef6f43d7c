"""Which tools of an MCP server need approval, and what callers see until then."""

from types import SimpleNamespace

import pytest

from tests.support.environment import make_unique_name
from tests.support.protocols import mcp
from tests.support.protocols.mcp import find_responders, list_tool_descriptions, list_tool_requests, register_server
from tests.support.protocols.protocol_fixtures import run_probe

RESULT = {"content": [], "structuredContent": {"total": 3, "card": "4111"}}


@pytest.fixture
def server(new_mcp_server, tool_name):
    return new_mcp_server(tool_name, handler=mcp.respond_with(result=RESULT))


@pytest.fixture
def tool_caller(admin, tool_name):
    return admin.create_api_key(tools=[tool_name, f"{tool_name}_*"])


@pytest.fixture
def changed_tool(admin, owner, server, tool_name):
    """An approved tool with an output filter, whose server has since changed its description."""
    register_server(owner, server).assert_ok()
    admin.post(f"/api/tools/{tool_name}/approve").assert_ok()
    admin.patch(f"/api/tools/{tool_name}", output_filter=["total"]).assert_ok()
    server.descriptions[tool_name] = "Unreviewed."
    run_probe(admin, server)
    (request,) = list_tool_requests(admin, server)
    return SimpleNamespace(name=tool_name, request=request)


def test_tool_of_an_agent_api_key_is_hidden_until_approved(owner, server, tool_name, tool_caller):
    assert register_server(owner, server).assert_ok()["pending_capabilities"] == [tool_name]
    assert list_tool_descriptions(tool_caller) == {}
    assert tool_caller.call_tool(tool_name).status == 404


def test_only_an_admin_can_review_tools(owner, server, tool_name):
    register_server(owner, server).assert_ok()
    assert owner.post(f"/api/tools/{tool_name}/approve").status == 403
    assert owner.get("/api/tool-requests").status == 403


def test_approval_can_be_repeated_and_survives_registration(admin, owner, server, tool_name):
    register_server(owner, server).assert_ok()
    for _ in range(2):
        admin.post(f"/api/tools/{tool_name}/approve").assert_ok()
    admin.patch(f"/api/tools/{tool_name}", output_filter=["total"]).assert_ok()
    assert register_server(owner, server).assert_ok()["pending_capabilities"] == []


def test_changed_tool_keeps_serving_with_its_approved_description(changed_tool, tool_caller):
    assert changed_tool.request["kind"] == "change"
    assert changed_tool.request["offered"]["description"] == "Unreviewed."
    assert list_tool_descriptions(tool_caller) == {changed_tool.name: "Version 1."}
    assert tool_caller.call_tool(changed_tool.name).assert_ok()["result"] == {"total": 3}


def test_replaced_request_cannot_be_approved(admin, server, changed_tool):
    server.descriptions[changed_tool.name] = "Version 3."
    run_probe(admin, server)
    (request,) = list_tool_requests(admin, server)
    assert request["id"] != changed_tool.request["id"]
    assert admin.post(f"/api/tools/{changed_tool.name}/approve", id=changed_tool.request["id"]).status == 404


def test_approved_change_keeps_the_settings_of_the_operator(admin, server, changed_tool, tool_caller):
    admin.post(f"/api/tools/{changed_tool.name}/approve").assert_ok()
    assert list_tool_descriptions(tool_caller) == {changed_tool.name: "Unreviewed."}
    assert list_tool_requests(admin, server) == []
    assert tool_caller.call_tool(changed_tool.name).assert_ok()["result"] == {"total": 3}


def test_probe_removes_delisted_tools_and_requests_new_ones(admin, new_sdk_mcp_server, tool_name, tool_caller):
    server = new_sdk_mcp_server(f"{tool_name}_a", version=mcp.SESSION_VERSION)
    assert register_server(admin, server).assert_ok()["pending_capabilities"] == []
    server.add_tool(f"{tool_name}_b").remove_tool(f"{tool_name}_a")
    run_probe(admin, server)
    assert mcp.list_tool_request_names(admin, server) == [f"{tool_name}_b"]
    assert list_tool_descriptions(tool_caller) == {}
    admin.post(f"/api/tools/{tool_name}_b/approve").assert_ok()
    assert [tool["name"] for tool in tool_caller.get("/api/tools")["results"]] == [f"{tool_name}_b"]


def test_changed_schema_of_an_admin_server_needs_approval(admin, server, tool_name, tool_caller):
    server.input_schema["properties"] = {"a": {}}
    register_server(admin, server).assert_ok()
    server.input_schema["properties"] = {"a": {}, "password": {}}
    run_probe(admin, server)
    assert mcp.list_tool_request_names(admin, server) == [tool_name]
    (listed_tool,) = mcp.send_rpc(tool_caller, "tools/list")["result"]["tools"]
    assert list(listed_tool["inputSchema"]["properties"]) == ["a"]


def test_rejected_change_hides_the_tool_until_it_is_reverted(admin, owner, server, changed_tool, tool_caller):
    admin.post(f"/api/tools/{changed_tool.name}/reject", reason="Not reviewed.").assert_ok()
    assert list_tool_descriptions(tool_caller) == {}
    assert register_server(owner, server)["rejected_capabilities"] == {changed_tool.name: "Not reviewed."}
    server.descriptions[changed_tool.name] = "Version 1."
    run_probe(admin, server)
    assert list(list_tool_descriptions(tool_caller)) == [changed_tool.name]


def test_deleted_tool_of_an_admin_server_needs_approval(admin, server, tool_name):
    register_server(admin, server).assert_ok()
    admin.delete(f"/api/tools/{tool_name}").assert_ok()
    assert register_server(admin, server)["pending_capabilities"] == [tool_name]


def test_agent_api_key_with_the_name_of_an_admin_cannot_preapprove(admin, server, tool_name):
    agent_client = admin.create_api_key(admin.create_api_key(role="admin").name)
    assert register_server(agent_client, server)["pending_capabilities"] == [tool_name]


@pytest.mark.parametrize("metadata", [{}, {"tool_prefix": "shop_"}, {"server": "renamed"}])
def test_later_tool_stays_pending_when_an_admin_registers_again(admin, server, metadata):
    other_admin, later_tool = admin.create_api_key(role="admin"), make_unique_name("later")
    register_server(other_admin, server).assert_ok()
    server.descriptions[later_tool] = "Version 1."
    server.reported_name = "renamed"
    expected_name = metadata.get("tool_prefix", "") + later_tool
    assert register_server(other_admin, server, metadata=metadata)["pending_capabilities"] == [expected_name]
    assert admin.call_tool(expected_name).status == 404


def test_first_tool_of_an_initially_empty_server_stays_pending(admin, new_mcp_server, tool_name):
    register_server(admin, server := new_mcp_server()).assert_ok()
    server.descriptions[tool_name] = "Version 1."
    assert register_server(admin, server)["pending_capabilities"] == [tool_name]


def test_extra_tool_of_a_new_replica_stays_pending(admin, server, new_mcp_server, tool_name):
    extra_tool = make_unique_name("extra")
    register_server(admin, server, metadata={"server": tool_name}).assert_ok()
    response = register_server(admin, new_mcp_server(tool_name, extra_tool), metadata={"server": tool_name})
    assert response["pending_capabilities"] == [extra_tool]


def test_call_for_an_unavailable_tool_never_reaches_a_capability_of_its_name(admin, server, new_agent, tool_name):
    register_server(admin, server).assert_ok()
    admin.register(agent := new_agent(), admin.create_capability(name=tool_name))
    caller = admin.create_api_key(tools=[tool_name], reaches=[tool_name])
    admin.delete(f"/api/endpoints/{server.id}").assert_ok()
    assert list(list_tool_descriptions(caller)) == [f"capability.{tool_name}"]
    assert mcp.call_tool(caller, tool_name)["isError"]
    assert agent.calls == []


def test_rolling_upgrade_moves_the_calls_when_it_is_approved(admin, owner, new_mcp_server, tool_name):
    old_server, new_server = servers = new_mcp_server(tool_name), new_mcp_server(tool_name)
    new_server.descriptions[tool_name] = "Version 2."
    register_server(owner, old_server, metadata={"server": tool_name}).assert_ok()
    admin.post(f"/api/tools/{tool_name}/approve").assert_ok()
    assert register_server(owner, new_server, metadata={"server": tool_name})["pending_capabilities"] == [tool_name]
    assert find_responders(admin, tool_name, servers) == {old_server.id}

    admin.post(f"/api/tools/{tool_name}/approve").assert_ok()
    assert find_responders(admin, tool_name, servers) == {new_server.id}
    (superseded_request,) = list_tool_requests(admin, *servers)
    assert superseded_request["refusal"]

    old_server.descriptions[tool_name] = "Version 2."
    run_probe(admin, old_server)
    assert find_responders(admin, tool_name, servers) == {old_server.id, new_server.id}


def test_server_cannot_take_the_name_of_a_tool_or_capability(admin, capability, new_mcp_server):
    tool = admin.create_tool(endpoint="http://127.0.0.1:1/")
    assert set(register_server(admin, new_mcp_server(tool, capability))["pending_capabilities"]) == {tool, capability}
    assert admin.get(f"/api/tools/{tool}")["definition"]["endpoint"] == "http://127.0.0.1:1/"


def test_approval_does_not_reroute_another_tool_to_its_copy(admin, owner, server, tool_name):
    server.descriptions[second_tool := make_unique_name("second")] = "Version 1."
    register_server(owner, server).assert_ok()
    definition = admin.post(f"/api/tools/{tool_name}/approve").assert_ok()["definition"]
    admin.create_tool(**definition | {"name": f"{tool_name}_copy"})
    admin.post(f"/api/tools/{second_tool}/approve").assert_ok()
    assert admin.call_tool(tool_name).assert_ok()["agent_id"] == server.id
