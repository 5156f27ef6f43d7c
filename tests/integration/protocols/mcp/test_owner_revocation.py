"""What revoking the API key of an MCP server's owner does to its tools."""

from types import SimpleNamespace

import pytest

from protocols.mcp.models import ReplicaTool
from tests.support.environment import make_unique_name
from tests.support.protocols import mcp
from tests.support.protocols.mcp import list_tool_requests, register_server
from tests.support.protocols.protocol_fixtures import run_probe


@pytest.fixture
def tools():
    return SimpleNamespace(**{status: make_unique_name(status) for status in ("approved", "pending", "rejected")})


@pytest.fixture
def server(admin, owner, new_mcp_server, tools):
    """A server of `owner` with each of `tools`."""
    register_server(owner, server := new_mcp_server(*vars(tools).values())).assert_ok()
    admin.post(f"/api/tools/{tools.approved}/approve").assert_ok()
    admin.post(f"/api/tools/{tools.rejected}/reject", reason="Not needed.").assert_ok()
    return server


def revoke_api_key(admin, client):
    admin.delete(f"/api/keys/{client.key_id}").assert_ok()


def test_revoking_the_last_api_key_removes_its_tools(admin, owner, server, tools):
    caller = admin.create_api_key(tools=[tools.approved])
    assert list(mcp.list_tool_descriptions(caller)) == [tools.approved]
    revoke_api_key(admin, owner)
    assert mcp.list_tool_descriptions(caller) == {}
    assert admin.call_tool(tools.approved).problem == (503, "no_endpoint")
    assert server.called_tools == []


def test_revoking_the_last_api_key_closes_pending_requests(admin, owner, server, tools):
    revoke_api_key(admin, owner)
    assert list_tool_requests(admin, server) == []
    assert admin.post(f"/api/tools/{tools.pending}/approve").status == 404
    new_owner = admin.create_api_key(owner.name)
    assert mcp.list_tool_request_names(admin, server) == [tools.rejected]
    assert register_server(new_owner, server)["pending_capabilities"] == [tools.pending]


def test_revocation_leaves_the_requests_of_other_names(admin, unauthorized_client, server):
    expected_requests = list_tool_requests(admin, server)
    revoke_api_key(admin, unauthorized_client)
    assert list_tool_requests(admin, server) == expected_requests


def test_probe_files_no_request_for_a_revoked_owner(admin, owner, server, tool_name):
    revoke_api_key(admin, owner)
    server.descriptions[tool_name] = "Version 1."
    initial_count = server.list_count
    run_probe(admin, server)
    assert server.list_count > initial_count
    assert not ReplicaTool.objects.filter(name=tool_name).exists()


def test_rotation_keeps_requests_and_calls(admin, owner, server, tools):
    expected_requests = list_tool_requests(admin, server)
    admin.create_api_key(owner.name)
    revoke_api_key(admin, owner)
    assert list_tool_requests(admin, server) == expected_requests
    assert admin.call_tool(tools.approved).assert_ok()["agent_id"] == server.id
