"""Which MCP endpoints share calls."""

import pytest

from tests.support.environment import make_unique_name
from tests.support.protocols.mcp import find_responders, list_tool_requests, register_server


@pytest.fixture
def servers(new_mcp_server, tool_name):
    """Two deployments of one program. Both report `tool_name` as their server name."""
    return [new_mcp_server(tool_name, reported_name=tool_name) for _ in range(2)]


def register_as(client, server, server_name=None):
    return register_server(client, server, metadata={"server": server_name} if server_name else {}).assert_ok()


@pytest.mark.parametrize(
    "name_templates", [("", ""), ("", "{}"), ("{}", ""), ("{}-production", "{}-staging")], ids=repr
)
def test_endpoints_without_a_common_explicit_name_share_no_calls(admin, tool_name, servers, name_templates):
    for server, name_template in zip(servers, name_templates, strict=True):
        register_as(admin, server, name_template.format(tool_name))
    assert find_responders(admin, tool_name, servers) == {servers[0].id}
    assert [request["kind"] for request in list_tool_requests(admin, *servers)] == ["clash"]


def test_endpoints_with_the_same_explicit_name_share_calls(admin, tool_name, servers):
    for server in servers:
        register_as(admin, server, tool_name)
    assert find_responders(admin, tool_name, servers) == {server.id for server in servers}


def test_same_explicit_name_under_another_api_key_name_shares_no_calls(admin, owner, tool_name, servers):
    for client, server in zip((admin, owner), servers, strict=True):
        register_as(client, server, tool_name)
    assert find_responders(admin, tool_name, servers) == {servers[0].id}


def test_explicit_name_cannot_address_a_standalone_server(admin, tool_name, servers):
    register_as(admin, servers[0])
    server_name = admin.get(f"/api/tools/{tool_name}")["definition"]["endpoint"].partition("/")[2]
    assert register_server(admin, servers[1], metadata={"server": server_name})["field"] == "metadata.server"
    assert admin.get(f"/api/endpoints/{servers[1].id}").status == 404


def test_second_deployment_can_be_approved_under_another_name(admin, tool_name, servers):
    for server in servers:
        register_as(admin, server)
    admin.post(f"/api/tools/{tool_name}/approve", name=f"staging_{tool_name}").assert_ok()
    assert find_responders(admin, tool_name, servers) == {servers[0].id}
    assert find_responders(admin, f"staging_{tool_name}", servers) == {servers[1].id}


def test_tool_prefix_resolves_the_name_clash_of_an_admin_server(admin, tool_name, servers):
    register_as(admin, servers[0])
    server_name = make_unique_name("staging")
    assert register_as(admin, servers[1], server_name)["pending_capabilities"] == [tool_name]
    register_server(admin, servers[1], metadata={"server": server_name, "tool_prefix": "staging_"}).assert_ok()
    assert find_responders(admin, tool_name, servers) == {servers[0].id}
    assert find_responders(admin, f"staging_{tool_name}", servers) == {servers[1].id}


def test_one_of_several_clashes_is_approved_by_id_under_a_new_name(admin, owner, new_mcp_server, tool_name):
    register_as(admin, first_server := new_mcp_server(tool_name, make_unique_name("own")))
    clashing_servers = {
        new_mcp_server(tool_name, reported_name="other"): admin,
        new_mcp_server(tool_name, make_unique_name("own")): admin,
        new_mcp_server(tool_name): owner,
    }
    for server, client in clashing_servers.items():
        assert register_as(client, server)["pending_capabilities"] == [tool_name]
    tool_requests, path = list_tool_requests(admin, *clashing_servers), f"/api/tools/{tool_name}/approve"
    assert [request["kind"] for request in tool_requests] == ["clash"] * 3

    assert admin.post(path)["field"] == "id"
    assert admin.post(path, id=tool_requests[0]["id"])["field"] == "name"
    admin.post(path, id=tool_requests[0]["id"], name=f"{tool_name}_2").assert_ok()

    servers = [first_server, *clashing_servers]
    assert find_responders(admin, tool_name, servers) == {first_server.id}
    assert find_responders(admin, f"{tool_name}_2", servers) == {servers[1].id}


def test_second_deployment_does_not_take_the_name_of_a_deleted_tool(admin, tool_name, servers):
    for server in servers:
        register_as(admin, server)
    admin.delete(f"/api/tools/{tool_name}").assert_ok()
    assert register_as(admin, servers[1])["pending_capabilities"] == [tool_name]


def test_removing_the_explicit_name_leaves_the_pool(admin, tool_name, servers):
    for server in servers:
        register_as(admin, server, tool_name)
    register_as(admin, servers[1])
    assert find_responders(admin, tool_name, servers) == {servers[0].id}


@pytest.mark.parametrize("step", [1, -1])
def test_standalone_server_keeps_its_tools_and_settings_when_named(admin, owner, tool_name, servers, step):
    register_as(owner, servers[0])
    admin.post(f"/api/tools/{tool_name}/approve", idempotent=True).assert_ok()
    for server in servers[::step]:
        register_as(owner, server, "orders")
    assert find_responders(admin, tool_name, servers) == {server.id for server in servers}
    assert admin.get(f"/api/tools/{tool_name}")["definition"]["idempotent"] is True


def test_naming_a_standalone_server_does_not_undo_the_rejection_of_a_peer(admin, owner, tool_name, servers):
    register_as(owner, servers[0])
    admin.post(f"/api/tools/{tool_name}/approve").assert_ok()
    register_as(owner, servers[1], "orders")
    admin.post(f"/api/tools/{tool_name}/reject", reason="Not this one.").assert_ok()
    register_as(owner, servers[0], "orders")
    assert find_responders(admin, tool_name, servers) == {servers[0].id}


def test_standalone_server_keeps_its_tools_when_its_reported_name_changes(admin, tool_name, servers):
    register_as(admin, servers[0])
    servers[0].reported_name = "renamed"
    register_as(admin, servers[0])
    assert admin.call_tool(tool_name).assert_ok()["agent_id"] == servers[0].id
