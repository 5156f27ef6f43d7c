"""The overview page: its status summary, findings, recent activity and routing table."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Group, User
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils import timezone

from console import actions, formatting
from console.middleware import PageMiddleware
from console.models import LastViewed
from registry.actions.settings import replace_settings
from registry.models import CapabilityRequest, Endpoint
from routing.observability import stats_store
from routing.observability.stats_queries import HOUR
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.clients.page_client import create_user
from tests.support.console import (
    ACTOR,
    BREAKER_REASON,
    close_breaker,
    count_page_queries,
    detect_findings,
    dismiss_finding,
    log_call,
    open_breaker,
)
from tests.support.factories import create_endpoints, store_statistics
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier

PATHS = [
    *("/", "/findings/", "/incidents/", "/capabilities/", "/map/", "/calls/", "/keys/"),
    *("/capabilities/large/", "/capabilities/large/?span=30d", "/capabilities/large/1/retire/"),
    *("/endpoints/large-1/", "/endpoints/large-1/drain/"),
]


def reload_overview(deployment, browser):
    deployment.run_task("console.tasks.review")
    return browser.open("/")


def test_query_count_is_independent_of_fleet_size(db, clock):
    """The clock is stopped, because a visit more than a second after the last one costs a write."""
    user = User.objects.get(username="admin")

    def count_queries(indexes):
        for index in indexes:
            for capability in ("large", f"small_{index}"):
                create_endpoints(capability, agent_id := f"{capability}-{index}")
                for kind in ("attempt", "call"):
                    store_statistics(kind, 10, capability, agent_id, f"caller-{index}", age=index * HOUR)
            open_breaker(agent_id)
        stats_store.roll_up_statistics()
        detect_findings()
        return {path: count_page_queries(user, path) for path in PATHS}

    actions.record_visit(user)
    assert count_queries(range(1, 3)) == count_queries(range(3, 15))


def test_empty_relay_reports_no_agents(relay_browser):
    assert relay_browser.get_text(".status-summary") == "No agents are registered."


def test_table_is_sorted_by_severity(relay_browser):
    create_endpoints("retrieval", "a-healthy", "b-one-error", "c-failing", "d-down")
    store_statistics("attempt", 1, "retrieval", "b-one-error", outcome="error")
    store_statistics("attempt", 9, "retrieval", "c-failing", outcome="error")
    open_breaker("d-down")
    detect_findings()
    agent_ids = relay_browser.open("/").get_attributes("data-endpoint")
    assert agent_ids == ["d-down", "c-failing", "b-one-error", "a-healthy"]


def test_open_secondary_breaker_sorts_endpoint_first_until_it_closes(relay_browser):
    create_endpoints("retrieval", "a", "b", supported_channels=["http", "mq"])
    open_breaker("b", "mq")
    assert relay_browser.open("/").get_attributes("data-endpoint") == ["b", "a"]
    close_breaker("b", "mq")
    assert relay_browser.open("/").get_attributes("data-endpoint") == ["a", "b"]


def test_table_shows_statistics_and_breaker_of_real_calls(relay, relay_browser, new_agent):
    capability = relay.create_capability(policy={"circuit_breaker": {"open_state_seconds": 600}})
    relay.register(agent := new_agent(delay=0.05), capability, health_check=True)
    assert relay_browser.open("/").get_text("td.health") == "healthy"
    assert relay_browser.get_text("td.breaker") == "closed"
    for _ in range(5):
        relay.reach(capability).assert_ok()
    agent.status, agent.delay = 500, 0
    for _ in range(5):
        relay.reach(capability)
    relay.wait_for_endpoint(agent, breaker="open")
    relay.flush_recorder()

    assert relay_browser.open("/").get_text("td.breaker .status") == "open"
    breaker_pattern = r"since (\w+ \d+, )?[\d:]{8}: 5 consecutive failures; next probe at"
    assert re.match(breaker_pattern, relay_browser.get_text("td.breaker small"))
    assert re.fullmatch(r"[\d.]+/s", relay_browser.get_text("td.rate"))
    assert relay_browser.get_text("td.errors") == "50%"
    statistics = relay.get("/api/statistics?kind=attempt")[agent.id]
    for percentile in ("p50", "p95", "p99"):
        milliseconds = statistics[f"{percentile}_ms"]
        assert milliseconds > 45
        assert relay_browser.get_text(f"td.{percentile}") == formatting.format_latency(milliseconds / 1000)


def test_table_shows_why_endpoint_is_unreachable(deployment, relay, relay_browser, new_agent):
    relay.register(agent := new_agent(), relay.create_capability(), health_check=True)
    agent.stop()
    for _ in range(3):
        deployment.run_health_checks(agent)
    assert relay_browser.open("/").get_text("td.health .status.critical") == "unreachable"
    assert re.match(r"since .*: 3 .*failed", relay_browser.get_text("td.health small"))


def test_table_shows_calls_queued_behind_limit_as_backlog(relay, relay_browser, new_agent, thread_pool):
    agent, capability = new_agent(barrier=RequestBarrier()), relay.create_capability()
    relay.register(agent, capability, max_concurrency=1)
    for _ in range(4):
        thread_pool.submit(relay.reach, capability)
    wait_until(lambda: relay_browser.open("/").get_text("td.backlog") == "3")
    agent.barrier.release()
    wait_until(lambda: relay_browser.open("/").get_text("td.backlog") == "0")


def test_overdue_health_check_is_stale_until_it_runs(deployment, relay, relay_browser, new_agent):
    relay.register(agent := new_agent(), relay.create_capability(), health_check=True)
    Endpoint.objects.update(checked_at=timezone.now() - timedelta(seconds=31))  # three missed checks
    assert relay_browser.open("/").get_text("td.health .status.warning") == "stale"
    assert "Celery worker" in relay_browser.get_text(".banner.warning")
    assert relay_browser.get_text(".status-summary.warning") == "Health data is stale."
    deployment.run_health_checks(agent)
    assert reload_overview(deployment, relay_browser).get_text("td.health") == "healthy"
    assert relay_browser.select(".banner.warning") == []


def test_recovered_outage_is_listed_with_its_impact_until_marked_as_seen(deployment, relay, relay_browser, new_agent):
    relay.register(agent := new_agent(status=500), capability := relay.create_capability())
    for _ in range(5):
        relay.reach(capability)
    relay.wait_for_endpoint(agent, breaker="open")
    close_breaker(agent.id)
    reload_overview(deployment, relay_browser)
    incident_text = relay_browser.get_text(f'.resolved[data-incident="{agent.id}"]')
    assert re.search(
        r"was down .*: 5 consecutive failures. Down for \d+ s. Impact: 5 failed attempts, 5 ", incident_text
    )
    assert relay_browser.get_text(".failover-stats .failed dd") == "5"
    relay_browser.click_button("Mark as seen")
    assert relay_browser.get_text("#recent-activity .items") == "No incidents or new providers."


def test_open_incident_is_listed_with_its_cause(relay_browser):
    create_endpoints("retrieval", "a")
    open_breaker("a")
    assert relay_browser.open("/").get_text(".critical[data-incident] b") == "a is down"
    assert BREAKER_REASON in relay_browser.get_text("[data-incident] p")


def test_only_providers_since_last_visit_are_new(relay, relay_browser, new_agent):
    capability = relay.create_capability()
    relay.register(new_agent(), capability)
    relay_browser.click_button("Mark as seen")
    relay.register(agent := new_agent(), capability)
    assert relay_browser.open("/").get_text("[data-new-providers] .text") == f"1 new provider {agent.id}"


@pytest.fixture
def timed_out_call(deployment, relay, relay_browser, new_agent):
    """Open an overview with three findings and one pending tag. Return the call that had an unknown outcome."""
    relay.register(agent := new_agent(barrier=RequestBarrier()), relay.create_capability(name="orders"))
    billing = relay.create_api_key("billing", reaches=["*"])
    # On a loaded machine the deadline can expire before the call is sent.
    response = wait_until(lambda: (call := billing.reach("orders", timeout_ms=200))["delivered"] != "no" and call)
    agent.barrier.release()
    billing.reach("orders", schema_version="0")
    billing.reach("translate")
    relay.create_api_key("lab").register(new_agent(), "word_count")
    reload_overview(deployment, relay_browser)
    return response


def test_summary_leads_with_most_severe_finding(relay_browser, timed_out_call):
    assert relay_browser.get_text("title") == (
        "1 call to orders had an unknown outcome, 2 more findings are open and 1 tag is pending approval. · Agent-Reach"
    )
    assert "version 0 of orders requested by billing" in relay_browser.get_text('[data-finding="old_version"]')
    assert "translate is being called" in relay_browser.get_text('[data-finding="unprovided"]')


def test_unknown_outcome_finding_links_to_trace_of_its_call(relay_browser, timed_out_call):
    (link,) = relay_browser.click_link("Review calls").select("table.log tbody a")
    assert timed_out_call["trace_id"] in relay_browser.open(link.get("href")).get_text("h1")


def test_summary_is_healthy_after_dismissals_and_approval(relay_browser, timed_out_call):
    for remaining_count in (2, 1, 0):
        assert len(relay_browser.click_button("Dismiss").select("[data-finding]")) == remaining_count
    assert relay_browser.click_button("Approve").get_text(".status-summary.ok") == "Healthy: 2 endpoints are up."


def test_approve_button_routes_calls_to_requesting_agent(deployment, relay, relay_browser, new_agent):
    relay.create_api_key("lab").register(agent := new_agent(), "word_count")
    relay_browser.open("/").click_button("Approve")
    assert relay_browser.get_text(".notice").startswith("Approved word_count for lab.")
    assert relay.reach("word_count").assert_ok()["agent_id"] == agent.id
    assert deployment.list_journal_entries("word_count")[-1]["actor"] == "user admin"


def test_unknown_outcome_link_lists_only_unacknowledged_calls(relay_browser):
    log_call(in_doubt=True, caller="acknowledged")
    dismiss_finding(*detect_findings())
    log_call(in_doubt=True, caller="unacknowledged")
    detect_findings()
    relay_browser.open("/").click_link("Review calls")
    assert "unacknowledged" in relay_browser.get_text("table.log tbody tr")


def test_new_since_advances_only_after_idle_timeout(db):
    user = User.objects.create_user("operator")
    new_since = actions.record_visit(user)
    assert actions.record_visit(user) == new_since
    LastViewed.objects.update(viewed_at=(yesterday := timezone.now() - 14 * HOUR))
    assert actions.record_visit(user) == yesterday
    assert actions.record_visit(user) == yesterday


def test_filtering_long_open_page_keeps_new_since(relay_browser):
    (new_since,) = re.findall(r'"X-New-Since": "(.*?)"', relay_browser.html)
    LastViewed.objects.update(viewed_at=timezone.now() - HOUR)
    relay_browser.open("/?q=a", {"HX-Request": "true", "X-New-Since": new_since})
    (websocket_url,) = relay_browser.get_attributes("ws-connect")
    assert websocket_url.endswith(f"&since={new_since}")


def test_invalid_new_since_header_is_ignored(relay_browser):
    assert relay_browser.open("/", {"X-New-Since": "inf"}).status == 200


@pytest.mark.parametrize(("is_staff", "admin_link_count"), [(False, 0), (True, 7)])
def test_only_staff_get_links_to_admin(deployment, relay, is_staff, admin_link_count):
    CapabilityRequest.objects.bulk_create(CapabilityRequest(tag=f"tag_{index}", owner="lab") for index in range(7))
    user = User.objects.get(username=create_user(deployment))
    user.groups.add(Group.objects.get(name="Operators"))
    User.objects.filter(pk=user.pk).update(is_staff=is_staff)
    browser = HtmlBrowser(relay).log_in(user.username)
    assert browser.get_texts("main button").count("Approve") == 6
    assert browser.html.count('href="/admin/registry/') == admin_link_count


@pytest.fixture
def kolkata_browser(relay_browser):
    """A browser for a relay whose time zone is UTC+05:30."""
    replace_settings({"time_zone": "Asia/Kolkata"}, ACTOR)
    return relay_browser


def test_overview_uses_configured_time_zone(kolkata_browser):
    assert kolkata_browser.open("/").get_text(".component-health time").endswith(" IST")


def test_hourly_statistics_use_configured_time_zone(kolkata_browser):
    create_endpoints("retrieval", "a")
    store_statistics("call", 1, "retrieval", "a")
    stats_store.roll_up_statistics()
    assert re.search(r"in the hour from \w+ \d+, \d\d:30 ", kolkata_browser.open("/endpoints/a/drain/").text)


def test_date_that_overflows_in_utc_is_a_form_error(kolkata_browser):
    assert "out of range" in kolkata_browser.open("/calls/?before=0001-01-01T00:00").get_text(".before .error")


def test_admin_uses_configured_time_zone(kolkata_browser):
    CapabilityRequest.objects.create(tag="search", owner="lab", asked_at=datetime(2020, 6, 3, 4, 7, tzinfo=UTC))
    assert "9:37" in kolkata_browser.open("/admin/registry/capabilityrequest/").text


def test_admin_time_zone_ends_with_its_request(db):
    replace_settings({"time_zone": "Asia/Kolkata"}, ACTOR)
    middleware = PageMiddleware(lambda request: HttpResponse(timezone.get_current_timezone_name()))
    assert middleware(RequestFactory().get("/admin/")).text == "Asia/Kolkata"
    assert timezone.get_current_timezone_name() == "UTC"
