"""Every page renders, with data and without. The autouse fixture fails a test on any variable that does not resolve."""

import re
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest
from django.db import OperationalError
from django.template.loader import render_to_string
from django.urls import resolve
from django.utils import timezone

from console import middleware, tasks
from console.live import snapshot
from console.models import Finding
from console.queries import routing_table, time_series
from console.urls import urlpatterns
from console.views import calls, contexts, dead_letters, listing
from console.visualization import call_graph
from context.models import Context
from messaging.models import PendingRequest
from protocols.mcp.models import Replica, ReplicaTool
from registry.actions.capabilities import retire_version
from registry.actions.endpoints import remove_endpoint
from registry.models import Settings
from routing.models import SessionAffinity
from tests.support import console as factories
from tests.support.clients.contexts import ContextClient, build_message, generate_turns
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.clients.page_client import create_user
from tests.support.factories import create_endpoints
from tests.support.protocols.mcp import register_server
from tests.support.protocols.protocol_fixtures import run_probe
from tests.support.template_variables import collect_unresolved_variables

LIST_PATHS = [
    "/",
    "/findings/",
    "/incidents/",
    "/capabilities/",
    "/tools/",
    "/tool-requests/",
    "/messages/",
    "/messages/dead-letters/",
    "/messages/dead-letters/matching/",
    "/messages/timeouts/",
    "/contexts/",
    "/calls/",
    "/map/",
    "/try/",
    "/keys/",
    "/keys/new/",
    "/servers/new/",
    "/login/",
]


def seed_routing(relay, new_agent):
    """Create the capability `orders`, whose endpoints are healthy, failing, drained and removed."""
    relay.create_capability(name="orders", description="Orders", aliases=["sales"], idempotent=True)
    relay.post("/api/capabilities/orders/schemas", version="1", input_schema=True).assert_ok()
    agents = [new_agent(status=500), new_agent()]
    for agent in agents:
        fields = {"schema_versions": ["1", "2", "3"], "metadata": {agent.id: 1}, "max_concurrency": 9}
        relay.register(agent, "orders", "tag_a", "tag_b", "tag_c", health_check=True, **fields)
    caller = relay.create_api_key("shop", reaches=["*"], max_concurrency=9, rate_per_second=500)
    for client in (caller, relay) * 3:
        client.reach("orders", schema_version="1", headers={"traceparent": f"00-{factories.TRACE_ID}-{'b' * 16}-01"})
    create_endpoints("orders", "drained", "removed", "recovered", "down")
    retire_version("orders", "3", factories.ACTOR)
    for agent_id in ("drained", "recovered", "down"):
        factories.open_breaker(agent_id)
    factories.close_breaker("recovered")
    factories.set_drained("drained")
    remove_endpoint("removed", factories.ACTOR)
    attempt = {"span": "c" * 16, "agent_id": "down", "outcome": "abandoned", "chosen": "it was next", "reason": ""}
    attempt |= {"start_ms": 0, "latency_ms": 9, "timeout_ms": 5, "slow": True}
    factories.log_call(attempts=[attempt])
    factories.log_call(in_doubt=True, hops=1, detail="A detail", passed_over={"down": "its breaker is open"})
    SessionAffinity.objects.create(digest="a", agent_id=agents[1].id, used_at=timezone.now())
    Settings.objects.update(log_all_until=timezone.now() + timedelta(hours=1))
    for tag in ("tag_d", "tag_e"):
        relay.create_api_key().register(new_agent(), tag)
    return [agent.id for agent in agents], caller.key_id


def seed_tools(relay, new_mcp_server):
    """Create the slow HTTP tool `lookup`, and the MCP tool `search`, whose server has a change pending."""
    factories.define_tools("spare")
    schemas = {
        "input_schema": {"type": "object", "properties": {"id": {"type": "integer", "description": "An ID"}}},
        "output_schema": {"total": {"type": "float", "description": "A total"}, "note": "string"},
    }
    options = {"fallback": "spare", "method": "GET", "max_concurrency": 4, "rate_per_second": 5}
    credential = relay.create_credential(type="bearer", secret="a-secret-of-the-shop")
    factories.define_tools("lookup", auth=credential, **schemas, **options)
    factories.store_tool_calls("lookup", 9, "abandoned", "timeout")
    server = new_mcp_server("search")
    register_server(relay, server).assert_ok()
    server.descriptions["search"] = "Version 2."
    run_probe(relay, server)
    Replica.objects.update(quota_error="Over quota.")
    for _ in range(2):
        other_server = new_mcp_server("import", "search", *(f"tool_{index}" for index in range(4)))
        register_server(relay.create_api_key(), other_server).assert_ok()
    ReplicaTool.objects.update(hints="read-only")
    factories.open_breaker("tool:spare", "tool")
    return server.id


def seed_messaging(relay):
    relay.create_api_key("billing", subscribes=["*"], produces=["order.created", "order.paid"])
    subscription = factories.create_subscription("billing", "order.created", backlog=900_000, oldest_age_seconds=900)
    factories.create_dead_letter("order.lost")
    dead_letter = factories.create_dead_letter(subscription=subscription, key="order-7", sequence=1)
    for reply in (None, factories.create_message(reply_to="1")):
        PendingRequest.objects.create(message=factories.create_message(), deadline=1, reply=reply, is_late=bool(reply))
    return subscription.pk, dead_letter.pk


def seed_context(relay):
    context = ContextClient(relay, "chat")
    context.append_messages(build_message("user", "Terms", tags=["legal"]), *generate_turns(60)).assert_ok()
    context.put("rules", keep=[{"tag": "legal"}], drop_first=[{"tag": "chatter"}]).assert_ok()
    context.put("state/plan", value="gold").assert_ok()
    ContextClient(relay, "summarized").append_messages(*generate_turns(2)).assert_ok()
    Context.objects.filter(name="summarized").update(summarized_position=0, summarized_tokens=20)
    Context.objects.filter(name="chat").update(shared_with=["shop"], summary_error="The summarizer timed out.")


def seed_findings():
    """Create an open and a cleared finding of each kind."""
    tasks.update_findings()
    fields = {"capability": "orders", "subject": "billing/inbox", "title": "A title", "evidence": "Some evidence."}
    fields |= {"p99_history": [0.1, None, 0.3], "history_bucket_minutes": 1}
    raised_at, version_numbers = timezone.now() - timedelta(hours=1), count()
    Finding.objects.bulk_create(
        Finding(kind=kind, version=next(version_numbers), raised_at=raised_at, cleared_at=cleared_at, **fields)
        for kind in Finding.Kind
        for cleared_at in (None, timezone.now())
    )


@pytest.fixture
def seeded(deployment, new_agent, new_mcp_server):
    relay = deployment.start_relay(config="log_sample_rate: 1\ncontext: {summarizer: condense}")
    agent_ids, key_id = seed_routing(relay, new_agent)
    server_id = seed_tools(relay, new_mcp_server)
    subscription_id, dead_letter_id = seed_messaging(relay)
    seed_context(relay)
    relay.flush_recorder()
    seed_findings()
    detail_paths = [
        *(f"/endpoints/{agent_id}/" for agent_id in (*agent_ids, server_id, "drained", "removed")),
        *(f"/endpoints/{agent_ids[1]}/{action}/" for action in ("drain", "remove")),
        *("/capabilities/orders/", "/capabilities/orders/1/retire/", "/capabilities/orders/2/retire/"),
        *("/tools/lookup/", "/tools/spare/", "/tools/search/", "/tools/lookup/try/"),
        f"/messages/subscriptions/{subscription_id}/delete/",
        f"/messages/dead-letters/{dead_letter_id}/",
        "/messages/dead-letters/matching/?topic=order.lost",
        f"/traces/{factories.TRACE_ID}/",
        *(f"/keys/{key_id}/", f"/keys/{key_id}/revoke/"),
        "/contexts/chat/?max_tokens=300&page=2",
    ]
    return SimpleNamespace(relay=relay, paths=LIST_PATHS + detail_paths)


def get_statuses(browser, paths):
    return {path: browser.open(path).status for path in paths}


def test_every_page_renders_with_data(seeded):
    browser = HtmlBrowser(seeded.relay).log_in()
    assert get_statuses(browser, seeded.paths) == dict.fromkeys(seeded.paths, 200)

    rendered_routes = {resolve(path.partition("?")[0]).route for path in seeded.paths}
    other_routes = {str(pattern.pattern) for pattern in urlpatterns} - rendered_routes - {"metrics"}
    post_only_paths = ["/" + re.sub("<.*?>", "1", route) for route in other_routes]
    assert get_statuses(browser, post_only_paths) == dict.fromkeys(post_only_paths, 405)


def test_every_page_renders_with_truncated_lists(seeded, monkeypatch):
    for module in (calls, dead_letters, routing_table):
        monkeypatch.setattr(module, "PAGE_SIZE", 1)
    monkeypatch.setattr(listing.get_page, "__defaults__", (1,))
    monkeypatch.setattr(snapshot, "MAX_SHOWN_ITEMS", 1)
    monkeypatch.setattr(time_series, "MAX_SHOWN_CALLERS", 1)
    monkeypatch.setattr(call_graph, "MAX_ROUTES", 1)
    monkeypatch.setattr(contexts, "MAX_WINDOW_MESSAGES", 2)
    paths = [*seeded.paths, "/?q=e&page=2"]
    assert get_statuses(HtmlBrowser(seeded.relay).log_in(), paths) == dict.fromkeys(paths, 200)


def test_every_page_renders_for_viewer(seeded, deployment):
    browser = HtmlBrowser(seeded.relay).log_in(create_user(deployment))
    expected = {path: 403 if path.startswith("/contexts/") else 200 for path in seeded.paths}
    assert get_statuses(browser, seeded.paths) == expected


@pytest.mark.parametrize("query", ["", "?q=absent&caller=absent&topic=absent"])
def test_every_list_renders_without_data(relay_browser, query):
    paths = [path + query for path in LIST_PATHS]
    assert get_statuses(relay_browser, paths) == dict.fromkeys(paths, 200)


def test_database_outage_renders_503_page(relay_browser, monkeypatch):
    def raise_outage():
        raise OperationalError

    monkeypatch.setattr(middleware, "Settings", SimpleNamespace(load_current=raise_outage))
    assert relay_browser.open("/admin/").status == 503
    assert relay_browser.get_text("h1") == "Database unavailable"


def test_unresolved_variable_is_reported_with_its_template():
    with collect_unresolved_variables() as unresolved_variables:
        render_to_string("console/partials/live_table.html", {"fragments": {"table": ""}, "view": object()})
    assert unresolved_variables == {"console/partials/live_table.html: view.get_websocket_url"}
