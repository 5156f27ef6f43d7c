"""The tool list, and tools' findings, from rows written directly to the database."""

from urllib.parse import urlencode

import pytest
from django.contrib.auth.models import User

from console.findings import latency_drift
from console.models import Finding
from console.queries.recent_activity import RecentActivity
from registry.journal import FILE_ACTOR
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.clients.page_client import create_user
from tests.support.console import (
    ACTOR,
    compute_status_summary,
    count_page_queries,
    define_tools,
    detect_findings,
    log_call,
    set_drained,
    store_tool_calls,
)
from tests.support.factories import create_endpoints, store_statistics
from toolbox.actions import define_credential, update_tool
from toolbox.models import Credential, Tool
from toolbox.specs import CredentialSpec

TOOL_NAMES = [f"t{index:02}" for index in range(60)]


def list_tools(browser, query=""):
    return browser.open(f"/tools/?{query}").get_attributes("data-tool")


def test_empty_inventory_explains_how_to_add_tools(relay_browser):
    assert relay_browser.open("/tools/").get_text(".empty").startswith("No tools yet.")


def test_inventory_is_paginated_and_filtered(relay_browser):
    define_tools(*TOOL_NAMES, description="查询订单")
    assert list_tools(relay_browser) == TOOL_NAMES[:50]
    assert list_tools(relay_browser, urlencode({"q": "订单", "page": 2})) == TOOL_NAMES[50:]
    assert list_tools(relay_browser, "q=T07") == ["t07"]


def test_query_count_is_independent_of_tool_count(db):
    def count_queries(names):
        define_tools(*names)
        for name in names:
            store_tool_calls(name, 5)
        return count_page_queries(User.objects.get(username="admin"), "/tools/")

    assert count_queries(TOOL_NAMES[:2]) == count_queries(TOOL_NAMES[2:])


@pytest.fixture
def slow_tool(db):
    """Each tool takes 100 ms, which is over 80% of the deadline of `tight` only."""
    for name, deadline_ms in (("roomy", 140), ("tight", 115)):
        define_tools(name, policy={"timeout": {"deadline_ms": deadline_ms}})
        store_tool_calls(name, 20)


def test_tool_near_its_deadline_is_a_finding_until_deadline_is_raised(slow_tool):
    (finding,) = detect_findings()
    assert finding.kind == Finding.Kind.SLOW_TOOL
    assert finding.agent_id == "tool:tight"
    update_tool("tight", {"policy": None}, ACTOR)
    assert detect_findings() == []


def test_slow_tool_is_first_in_inventory_and_listed_in_routing_table(relay_browser, slow_tool):
    detect_findings()
    assert list_tools(relay_browser) == ["tight", "roomy"]
    assert relay_browser.open("/").get_attributes("data-endpoint") == ["tool:tight"]


def test_each_tool_page_shows_its_own_finding(relay_browser):
    kind_by_name = {
        "failing": Finding.Kind.FAILED_ATTEMPTS,
        "throttled": Finding.Kind.THROTTLED,
        "overloaded": Finding.Kind.FAILED_CALLS,
        "slow": Finding.Kind.SLOW_TOOL,
        "unknown": Finding.Kind.UNKNOWN_OUTCOME,
    }
    define_tools(*kind_by_name)
    store_tool_calls("failing", 9, "error", "upstream_error")
    store_tool_calls("throttled", 3, "throttled")
    store_tool_calls("slow", 9, "abandoned", "timeout")
    store_statistics("call", 9, "tool:overloaded", outcome="overloaded")
    log_call(capability="tool:unknown", in_doubt=True)
    assert len(detect_findings()) == len(kind_by_name)
    for name, kind in kind_by_name.items():
        assert relay_browser.open(f"/tools/{name}/").get_attributes("data-finding") == [kind]


def test_large_import_does_not_crowd_out_agents(relay_browser):
    create_endpoints("retrieval", "zed")
    define_tools(*(f"t{index}" for index in range(100)))
    store_tool_calls("t1", 1)
    set_drained("tool:t2")
    assert compute_status_summary().text == "Healthy: 1 endpoint is up, 99 tools are ready and 1 is drained."
    assert relay_browser.open("/").get_attributes("data-endpoint") == ["zed"]
    assert [endpoint.agent_id for endpoint in RecentActivity.load().new_providers] == ["zed"]
    assert latency_drift.select_endpoint_batch() == ["tool:t1", "zed"]


def test_staff_viewer_cannot_call_or_import_tools(deployment, relay, new_agent):
    define_tools("a", endpoint=new_agent().url)
    User.objects.filter(username=(username := create_user(deployment))).update(is_staff=True)
    browser = HtmlBrowser(relay).log_in(username)
    assert browser.open("/tools/a/").status == 200
    assert browser.post("/tools/a/try/", arguments="{}").status == 403
    assert browser.post("/admin/toolbox/tool/import/").status == 403


@pytest.mark.parametrize("model", [Tool, Credential])
def test_row_defined_in_relay_file_is_read_only_in_admin(relay_browser, model):
    define_credential("token", CredentialSpec("bearer", "a-secret-of-the-shop"), FILE_ACTOR)
    define_tools("a", actor=FILE_ACTOR, auth="token")
    path = f"/admin/toolbox/{model._meta.model_name}/{model.objects.get().pk}"
    assert "Defined in relay.yaml" in relay_browser.open(f"{path}/change/").text
    assert relay_browser.select('[name="_save"]') == []
    assert "a-secret" not in relay_browser.html
    assert relay_browser.post(f"{path}/change/").status == 403
    assert relay_browser.post(f"{path}/delete/").status == 403
