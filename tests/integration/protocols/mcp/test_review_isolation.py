"""A decision on a tool request changes only the server and the tool that it names."""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from console.queries.providers import load_tool_providers
from routing.table import RoutingTable
from tests.support.environment import make_unique_name
from tests.support.protocols.mcp import StubMcpServer, list_tool_requests, register_server
from toolbox.models import Tool

# For each endpoint: the index of its API key, and its metadata.server. Only the first two are replicas.
ENDPOINTS = [(0, "orders"), (0, "orders"), (0, None), (1, "orders")]
VERSIONS = st.dictionaries(st.sampled_from(["create", "cancel"]), st.integers(1, 2), min_size=1)
LISTINGS = st.tuples(st.just("list"), st.integers(0, len(ENDPOINTS) - 1), VERSIONS)
DECISIONS = st.tuples(st.sampled_from(["approve", "reject"]), st.integers(0, 7), st.booleans())


@pytest.fixture(scope="module")
def admin(module_deployment):
    return module_deployment.start_relay()


@pytest.fixture(scope="module")
def servers():
    servers = [StubMcpServer() for _ in ENDPOINTS]
    yield servers
    for server in servers:
        server.stop()


class ToolState(NamedTuple):
    definition: dict | None = None
    pool: frozenset = frozenset()


class Scenario:
    """One example's API keys, endpoints and tool names. A tool key is (server, name on that server)."""

    def __init__(self, admin, servers):
        self.admin, self.servers, self.prefix = admin, servers, make_unique_name("example")
        self.owners, self.tool_names = [admin.create_api_key(), admin.create_api_key()], set()
        for server in servers:
            server.id = make_unique_name("replica")

    def register_tools(self, index, versions):
        server, (owner_index, server_name) = self.servers[index], ENDPOINTS[index]
        server.descriptions = {f"{self.prefix}_{name}": f"Version {version}." for name, version in versions.items()}
        metadata = {"server": server_name} if server_name else {}
        register_server(self.owners[owner_index], server, metadata=metadata).assert_ok()

    def read_tools(self):
        """Return each tool's `ToolState` by tool key. The routing table, the console and a call must agree."""
        states, console_pools = {}, load_tool_providers(agent_id__in=[f"tool:{name}" for name in self.tool_names])
        for tool in Tool.objects.filter(name__in=self.tool_names):
            pool_name, definition = f"tool:{tool.name}", tool.values
            pool = frozenset(self.admin.services.get(RoutingTable).pools[pool_name].members)
            assert {provider.agent_id for provider in console_pools[pool_name]} - {pool_name} == pool
            response = self.admin.call_tool(tool.name)
            if pool:
                assert response["agent_id"] in pool
            else:
                assert response.problem == (503, "no_endpoint")
            states[definition["endpoint"].removeprefix("server:"), definition["tool"]] = ToolState(definition, pool)
        assert len(states) == len(self.tool_names)
        return states

    def post_decision(self, decision, request, should_rename):
        path = f"/api/tools/{request['name']}/{decision}"
        if decision == "reject":
            self.admin.post(path, id=request["id"], reason="Not needed.").assert_ok()
            return
        needs_name = request["kind"] != "change" and (should_rename or request["name"] in self.tool_names)
        name_field = {"name": make_unique_name("renamed")} if needs_name else {}
        self.tool_names.add(self.admin.post(path, id=request["id"], **name_field).assert_ok()["definition"]["name"])

    def revoke_owners(self):
        for owner in self.owners:
            self.admin.delete(f"/api/keys/{owner.key_id}").assert_ok()


def get_tool_key(request):
    return request["server"], request["offered"]["tool"]


def select_other_requests(tool_requests, tool_key):
    """`kind` is omitted: a request becomes a clash when another takes its name."""
    return [request | {"kind": None} for request in tool_requests if get_tool_key(request) != tool_key]


@settings(max_examples=20)
@given(
    initial_versions=st.tuples(*[VERSIONS] * len(ENDPOINTS)),
    steps=st.lists(st.one_of(DECISIONS, DECISIONS, LISTINGS), min_size=5, max_size=10),
)
def test_decision_changes_only_the_named_server_and_tool(admin, servers, initial_versions, steps):
    scenario, tools = Scenario(admin, servers), {}
    for index, versions in enumerate(initial_versions):
        scenario.register_tools(index, versions)
    tool_requests = list_tool_requests(admin, *servers)
    for operation, index, argument in steps:
        previous_tools, previous_requests = tools, tool_requests
        if operation == "list":
            scenario.register_tools(index, argument)
            tools, tool_requests = scenario.read_tools(), list_tool_requests(admin, *servers)
        elif previous_requests:
            request = previous_requests[index % len(previous_requests)]
            scenario.post_decision(operation, request, argument)
            tools, tool_requests = scenario.read_tools(), list_tool_requests(admin, *servers)

            tool_key = get_tool_key(request)
            assert tools | {tool_key: None} == previous_tools | {tool_key: None}
            assert select_other_requests(tool_requests, tool_key) == select_other_requests(previous_requests, tool_key)
            tool, previous_tool = tools.get(tool_key, ToolState()), previous_tools.get(tool_key, ToolState())
            if operation == "approve":
                assert tool.definition["description"] == request["offered"]["description"]
                assert tool.pool == set(request["replicas"])
            else:
                assert tool.definition == previous_tool.definition
                assert tool.pool == previous_tool.pool - set(request["replicas"])
    scenario.revoke_owners()
