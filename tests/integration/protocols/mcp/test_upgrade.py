"""MCP pools that release 0.1.0 stored.

The dump was written by that release, with the API key name `provider` registering each server of `SERVERS`. Only
named-1 and named-2 had `metadata.server`. Like the dumps in tests/support/releases, it is never regenerated.
"""

from contextlib import closing
from pathlib import Path

import pytest

from protocols.mcp.models import Replica
from tests.support.protocols.mcp import StubMcpServer, find_responders, register_server, respond_with
from tests.support.releases.dumps import load_release

DUMP_STEM = Path(__file__).parent / "data" / "0.1.0-mcp-pools"
SERVERS = {  # by tool name: the reported name, and the agent_ids
    "add": ("sums", ["sums-1", "sums-2"]),
    "order": ("Order Service", ["orders-1", "orders-2"]),
    "count": ("anything", ["named-1", "named-2"]),
    "total": ("single", ["single"]),
}
ARGUMENTS = {"a": 1, "b": 2}
# What every server listed when the dump was written. Any difference would be a change that needs approval.
TOOL_FIELDS = {
    "description": "Adds two numbers.",
    "inputSchema": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
    "outputSchema": {
        "type": "object",
        "title": "Sum",
        "properties": {
            "total": {"type": "integer"},
            "replica": {"type": "string"},
        },
        "required": ["total", "replica"],
    },
}


def start_server(agent_id, reported_name, tool_name):
    handler = respond_with(result={"structuredContent": {"total": 3, "replica": agent_id}})
    list_result = {"tools": [{"name": tool_name, **TOOL_FIELDS}]}
    return StubMcpServer(reported_name=reported_name, handler=handler, list_result=list_result, agent_id=agent_id)


@pytest.fixture(scope="module")
def pools():
    """By tool name: the servers of the dump, and last an identical one that it does not have."""
    pools = {
        tool: [start_server(agent_id, name, tool) for agent_id in (*agent_ids, f"{tool}-new")]
        for tool, (name, agent_ids) in SERVERS.items()
    }
    yield pools
    for servers in pools.values():
        for server in servers:
            server.stop()


@pytest.fixture(scope="module")
def migrated_dump(pools, create_deployment):
    """The dump's notes, and the environment of a database that has been migrated from it."""
    addresses = {f"{server.id}.invalid": f"127.0.0.1:{server.port}" for pool in pools.values() for server in pool}
    with closing(create_deployment(empty=True)) as deployment:
        notes = load_release(deployment, DUMP_STEM, addresses)
        deployment.start_relay()
        deployment.deactivate()
        yield notes, deployment.environment


@pytest.fixture
def clients(migrated_dump, deployment_class, shared_servers, tmp_path):
    """Clients with the admin and the provider API key, at a relay on a copy of the migrated database."""
    notes, template = migrated_dump
    with closing(deployment_class(tmp_path, shared_servers, template)) as deployment:
        deployment.environment["REACH_SECRET_KEY"] = notes["secret_key"]
        relay = deployment.start_relay()
        yield relay.with_api_key(notes["keys"]["admin"]), relay.with_api_key(notes["keys"]["provider"])


def test_pools_survive_migration_and_unchanged_registrations(clients, pools):
    admin, provider = clients
    for tool, (*members, new_server) in pools.items():
        member_ids = {server.id for server in members}
        assert find_responders(admin, tool, members, ARGUMENTS) == member_ids
        metadata = {"server": "counters"} if tool == "count" else {}
        for server in members:
            register_server(provider, server, metadata=metadata).assert_ok()
            provider.delete(f"/api/endpoints/{server.id}").assert_ok()
        for server in reversed(members):
            assert register_server(provider, server, metadata=metadata)["pending_capabilities"] == []
        assert register_server(provider, new_server)["pending_capabilities"] == [tool]
        assert find_responders(admin, tool, pools[tool], ARGUMENTS) == member_ids


def test_inferred_pool_gains_a_replica_by_its_reported_name(clients, pools):
    (admin, provider), servers = clients, pools["order"]
    register_server(provider, servers[-1], metadata={"server": "Order Service"}).assert_ok()
    assert find_responders(admin, "order", servers, ARGUMENTS) == {server.id for server in servers}


@pytest.mark.parametrize("member_count", [0, 1])
def test_migrated_server_with_no_pool_gains_a_replica_by_its_reported_name(clients, pools, member_count):
    (admin, provider), (*members, new_server) = clients, pools["order"]
    for server in members[member_count:]:
        register_server(provider, server, metadata={"server": "other"}).assert_ok()
    # The dump's only single server has a name that is valid anyway. This is how the migration marks one.
    Replica.objects.filter(server="provider/Order Service").update(grouping=Replica.Grouping.STANDALONE)
    register_server(provider, new_server, metadata={"server": "Order Service"}).assert_ok()
    expected_ids = {server.id for server in (*members[:member_count], new_server)}
    assert find_responders(admin, "order", pools["order"], ARGUMENTS) == expected_ids


def test_last_member_of_an_inferred_pool_does_not_take_its_tools(clients, pools):
    (admin, provider), (production, staging, _) = clients, pools["add"]
    register_server(provider, production, metadata={"server": "production"}).assert_ok()
    register_server(provider, staging, metadata={"server": "staging"}).assert_ok()
    assert find_responders(admin, "add", [production, staging], ARGUMENTS) == set()
    register_server(provider, production, metadata={"server": "sums"}).assert_ok()
    assert find_responders(admin, "add", [production, staging], ARGUMENTS) == {production.id}


def test_migrated_standalone_server_keeps_its_tools_when_named(clients, pools):
    (admin, provider), servers = clients, pools["total"]
    for server in servers:
        register_server(provider, server, metadata={"server": "totals"}).assert_ok()
    assert find_responders(admin, "total", servers, ARGUMENTS) == {server.id for server in servers}
