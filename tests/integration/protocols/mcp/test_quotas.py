"""Bounds on what MCP servers can add to the database and the journal."""

import pytest

from tests.support.clients.page_client import PageClient
from tests.support.environment import make_unique_name
from tests.support.protocols.mcp import list_tool_request_names, list_tool_requests, register_server
from tests.support.protocols.protocol_fixtures import run_probe

CONFIG = "quotas: {pending_requests: 3, pending_tools_mib: 1}"
QUOTA_EXCEEDED = (429, "quota_exceeded")


@pytest.fixture(scope="module")
def admin(module_deployment):
    return module_deployment.start_relay(config=CONFIG)


def make_tool_names(count):
    return [make_unique_name("tool") for _ in range(count)]


def test_registration_over_the_request_quota_is_refused_and_stores_nothing(admin, owner, new_mcp_server):
    register_server(owner, new_mcp_server(*make_tool_names(2))).assert_ok()
    response = register_server(owner, server := new_mcp_server(*make_tool_names(2)))
    assert response.problem == QUOTA_EXCEEDED
    assert "quotas.pending_requests=3" in response["detail"]
    assert admin.get(f"/api/endpoints/{server.id}").status == 404


def test_quota_is_per_api_key_name(owner, unauthorized_client, new_mcp_server):
    for api_key in (owner, unauthorized_client):
        register_server(api_key, new_mcp_server(*make_tool_names(3))).assert_ok()


def test_admin_api_key_is_exempt(admin, new_mcp_server):
    register_server(admin, server := new_mcp_server()).assert_ok()
    server.descriptions = dict.fromkeys(make_tool_names(5), "Version 1.")
    run_probe(admin, server)
    assert len(list_tool_requests(admin, server)) == 5


def test_replicas_of_one_definition_count_once(owner, new_mcp_server):
    names = make_tool_names(3)
    for _ in range(2):
        register_server(owner, new_mcp_server(*names), metadata={"server": "orders"}).assert_ok()


def test_invalid_definitions_count(owner, new_mcp_server):
    server = new_mcp_server()
    server.descriptions = dict.fromkeys(make_tool_names(4), 404)
    assert register_server(owner, server).problem == QUOTA_EXCEEDED


def test_size_of_pending_definitions_is_limited(owner, new_mcp_server):
    server = new_mcp_server(*make_tool_names(3))
    server.input_schema["description"] = "x" * 400_000
    assert "quotas.pending_tools_mib=1" in register_server(owner, server)["detail"]


@pytest.mark.parametrize(("decision", "body"), [("approve", {}), ("reject", {"reason": "Not needed."})])
def test_decision_frees_the_quota(admin, owner, new_mcp_server, decision, body):
    register_server(owner, new_mcp_server(*(names := make_tool_names(3)))).assert_ok()
    admin.post(f"/api/tools/{names[0]}/{decision}", **body).assert_ok()
    register_server(owner, new_mcp_server(*make_tool_names(1))).assert_ok()


def test_deregistered_servers_do_not_accumulate_requests(module_deployment, owner, new_mcp_server):
    for _ in range(3):
        register_server(owner, server := new_mcp_server(*make_tool_names(3))).assert_ok()
        owner.delete(f"/api/endpoints/{server.id}").assert_ok()
    query = "SELECT o.id FROM mcp_replicatool o JOIN mcp_replica r ON r.id = o.replica_id WHERE r.server LIKE ?"
    assert len(module_deployment.execute_sql(query, f"{owner.name}/%")) == 3


def test_health_check_stores_a_list_only_once_it_fits(admin, owner, new_mcp_server):
    register_server(owner, other_server := new_mcp_server(*make_tool_names(3))).assert_ok()
    register_server(owner, server := new_mcp_server()).assert_ok()
    server.descriptions[later_tool := make_unique_name("later")] = "Version 1."
    page_client = PageClient(admin).log_in()
    run_probe(admin, server)
    assert b"quotas.pending_requests=3" in page_client.get("/tool-requests/").data
    assert list_tool_requests(admin, server) == []
    admin.post(f"/api/tools/{min(other_server.descriptions)}/approve").assert_ok()
    run_probe(admin, server)
    assert list_tool_request_names(admin, server) == [later_tool]
    assert b"quotas.pending_requests=3" not in page_client.get("/tool-requests/").data


def test_delisted_tool_gets_no_calls_while_the_list_exceeds_the_quota(admin, owner, new_mcp_server):
    register_server(owner, server := new_mcp_server(tool := make_unique_name("create"))).assert_ok()
    admin.post(f"/api/tools/{tool}/approve").assert_ok()
    server.descriptions = dict.fromkeys(make_tool_names(4), "Version 1.")
    run_probe(admin, server)
    assert admin.call_tool(tool).problem == (503, "no_endpoint")
    assert list_tool_requests(admin, server) == []


def test_changing_list_keeps_a_bounded_journal_and_correct_routing(admin, module_deployment, new_mcp_server):
    register_server(admin, server := new_mcp_server(tool := make_unique_name("create"))).assert_ok()
    for is_listed in [False, True] * 13:
        server.descriptions = {tool: "Version 1."} if is_listed else {}
        register_server(admin, server).assert_ok()
    events = [row["event"] for row in module_deployment.list_journal_entries(server.id)]
    assert events.count("tools_listed") == 21
    assert len(events) < 26
    run_probe(admin, server)
    admin.call_tool(tool).assert_ok()


def test_unchanged_registration_adds_no_journal_row(admin, module_deployment, owner, new_mcp_server):
    tool = make_unique_name("create")
    first, second = new_mcp_server(tool), new_mcp_server(tool)
    register_server(owner, first, metadata={"server": "orders"}).assert_ok()
    admin.post(f"/api/tools/{tool}/approve", name=f"{tool}_renamed").assert_ok()
    second.descriptions[tool] = "Version 2."
    register_server(owner, second, metadata={"server": "orders"}).assert_ok()
    admin.wait_for_endpoint(second, health="healthy")
    expected_rows = module_deployment.list_journal_entries(second.id)
    register_server(owner, second, metadata={"server": "orders"}).assert_ok()
    assert module_deployment.list_journal_entries(second.id) == expected_rows
