"""Reviewing the tools of MCP servers in the console."""

import re

import msgspec
import pytest

from agent_reach.wire.types import Registration
from console.queries import impact_analysis
from protocols.mcp import replica_actions
from protocols.mcp.client import discovery
from protocols.mcp.models import ReplicaTool
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.models import Endpoint
from tests.support.clients.page_client import PageClient, create_user, read_text
from tests.support.console import open_breaker
from tests.support.factories import store_statistics
from tests.support.protocols.mcp import read_pool_from_console
from toolbox.models import Tool

MARKUP = "<img src=x onerror=alert(1)>"
REQUESTS_PATH = "/tool-requests/"


@pytest.fixture
def relay(deployment):
    relay = deployment.start_relay()
    relay.create_api_key("shop")
    return relay


@pytest.fixture
def operator(relay):
    return PageClient(relay).log_in()


@pytest.fixture
def change_and_clash(operator):
    """An approved tool `create`, a change of its description, and another server's tool of the same name."""
    register_tools("orders-1", "create", description="Creates an order.")
    operator.post(list_form_actions(operator, REQUESTS_PATH)[0], idempotent="on")
    register_tools("orders-1", "create")
    register_tools("tickets-1", "create", server="tickets")


@pytest.fixture
def two_replicas(operator):
    for agent_id in ("orders-1", "orders-2"):
        register_tools(agent_id, "create")
    operator.post(*list_form_actions(operator, "/"))
    store_statistics("call", 5, "tool:create", "orders-1")


def register_tools(agent_id, *names, description=MARKUP, server="orders", prefix=""):
    """Store a replica of the API key name `shop`, with no server behind it and no health check."""
    tools = [{"name": name, "description": description, "inputSchema": {"type": "object"}} for name in names]
    discovered_tools = discovery.parse_tools([msgspec.Raw(msgspec.json.encode(tool)) for tool in tools], prefix)
    registration = Registration(agent_id, protocol="mcp", url="http://127.0.0.1:1/mcp", metadata={"server": server})
    replica_actions.register_replica(registration, Caller("shop", "agent", Grants()), server, discovered_tools, "")


def list_form_actions(page_client, path):
    return re.findall(r'action="(/tool-requests/.*?)"', page_client.get(path).assert_ok().text)


def submit_and_read(page_client, action, **fields):
    """Post a form, and return the text of the page that it redirects to."""
    return read_text(page_client.get(page_client.post(action, **fields).headers["Location"]))


def list_tool_names():
    return sorted(Tool.objects.values_list("name", flat=True))


def list_drain_breakages(agent_id):
    routes = impact_analysis.predict_drain_impact(Endpoint.objects.get(agent_id=agent_id))
    return [route.would_break for route in routes]


def test_overview_approves_only_the_new_tools_that_it_showed(operator):
    register_tools("orders-1", "create", "cancel")
    assert "2 tools are pending approval" in read_text(operator.get("/"))
    (approve_action,) = list_form_actions(operator, "/")
    register_tools("orders-1", "create", "cancel", "refund")
    operator.post(approve_action)
    assert list_tool_names() == ["cancel", "create"]
    assert "refund is pending approval" in read_text(operator.get("/"))


def test_read_only_user_cannot_approve(deployment, relay, operator):
    register_tools("orders-1", "create")
    viewer = PageClient(relay).log_in(create_user(deployment))
    assert list_form_actions(viewer, "/") == []
    assert list_form_actions(viewer, REQUESTS_PATH) == []
    assert viewer.post(*list_form_actions(operator, "/")).status == 403
    assert list_tool_names() == []


def test_bulk_approval_refuses_a_request_that_returned_after_the_page_loaded(operator):
    register_tools("orders-1", "refund")
    Endpoint.objects.filter(agent_id="orders-1").update(registered=False)
    register_tools("orders-2", "create")
    (approve_action,) = list_form_actions(operator, "/")
    register_tools("orders-1", "refund")
    assert "Nothing was approved" in submit_and_read(operator, approve_action)
    assert list_tool_names() == []


def test_bulk_approval_imports_a_tool_once_when_replicas_differ(operator):
    for prefix in ("old_", "new_"):
        register_tools(f"{prefix}replica", "create", description=f"The {prefix} version.", prefix=prefix)
    operator.post(*list_form_actions(operator, "/"))
    assert list_tool_names() == ["old_create"]


def test_overview_offers_no_bulk_approval_of_a_change_or_clash(operator, change_and_clash):
    assert list_form_actions(operator, "/") == []
    assert "change pending approval" in read_text(operator.get("/tools/create/"))


def test_change_is_shown_as_an_escaped_diff(operator, change_and_clash):
    page = operator.get(REQUESTS_PATH).text
    assert "-description: Creates an order." in page
    assert "&lt;img" in page
    assert MARKUP not in page


def test_approved_change_keeps_the_idempotent_setting(operator, change_and_clash):
    operator.post(list_form_actions(operator, REQUESTS_PATH)[0], kind="change")
    values = Tool.objects.get().values
    assert values["description"] == MARKUP
    assert values["idempotent"] is True


def test_clash_cannot_be_approved_under_the_taken_name(operator, change_and_clash):
    *_, approve_action, _ = list_form_actions(operator, REQUESTS_PATH)
    assert "a tool named create already exists" in submit_and_read(operator, approve_action, name="create")


def test_rejected_clash_shows_its_reason_and_can_still_be_approved(operator, change_and_clash):
    *_, approve_action, reject_action = list_form_actions(operator, REQUESTS_PATH)
    operator.post(reject_action, reason="Not now")
    assert not ReplicaTool.filter_pending().filter(replica__server="shop/tickets").exists()
    assert "Not now" in operator.get(f"{REQUESTS_PATH}?q=shop/tickets").text
    operator.post(approve_action, name="create_ticket")
    assert ReplicaTool.filter_serving_endpoints("create_ticket").get().agent_id == "tickets-1"


def test_invisible_character_in_a_description_is_shown(operator):
    register_tools("orders-1", "create", description="查询\u200b订单")
    assert "查询\\u200b订单" in operator.get(REQUESTS_PATH).text.lower()


def test_tool_and_replica_pages_refer_to_each_other(operator, two_replicas):
    assert read_pool_from_console(operator, "create") == ["orders-1", "orders-2"]
    assert 'href="/tools/create/"' in operator.get("/endpoints/orders-1/").text


def test_only_draining_the_tool_or_its_last_healthy_replica_breaks_calls(two_replicas):
    assert list_drain_breakages("orders-1") == [False]
    assert list_drain_breakages("tool:create") == [True]
    open_breaker("orders-2")
    assert list_drain_breakages("orders-1") == [True]


def test_tool_list_counts_the_healthy_replicas(operator, two_replicas):
    open_breaker("orders-2")
    assert "1 of 2 up" in read_text(operator.get("/tools/"))
    Endpoint.objects.filter(owner="shop").delete()
    assert "no replica" in read_text(operator.get("/tools/"))
