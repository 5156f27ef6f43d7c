"""The call log, traces, the call graph and test calls."""

from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from agent_reach import current_call, reach
from console.visualization.trace_waterfall import MAX_CALLS, build_waterfall
from registry.models import Settings
from routing.models import CallLogEntry
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.console import TRACE_ID, log_call
from tests.support.polling import wait_until
from tests.support.stubs.handlers import create_client, register_handler


def test_invalid_json_payload_is_a_field_error(browser, pool):
    capability, agent = pool({})
    browser.open(f"/try/?capability={capability}").fill(payload="{oops").click_button("Send")
    assert "JSON" in browser.get_text(".payload .error")
    assert agent.calls == []


def test_trace_of_test_call_nests_calls_and_attempts(browser, admin, capability, pool):
    inner, failing_agent, healthy_agent = pool({"status": 500}, {}, idempotent=True)
    provider = admin.create_api_key(provides=["*"], reaches=["*"])
    options = {"relay_url": admin.url, "key": provider.api_key}
    with register_handler(provider, capability, lambda payload: reach(inner, payload, **options)) as handle:
        browser.open(f"/try/?capability={capability}").fill(payload='{"text": "hello"}').click_button("Send")
    assert '"text": "hello"' in browser.get_text("#response pre")

    rows = browser.click_link("View trace").get_texts(".span .text")
    expected_prefixes = [
        f"(console) → {capability} ok",
        f"{handle.endpoint.agent_id} ok Routed here because it is the pool's only endpoint.",
        f"{provider.name} → {inner} ok",
        f"{failing_agent.id} error Routed here because the adaptive balancer selected it from 2 candidates.",
        f"{healthy_agent.id} ok Routed here because it was the only remaining candidate.",
    ]
    assert [row[: len(prefix)] for row, prefix in zip(rows, expected_prefixes, strict=True)] == expected_prefixes
    assert "500" in rows[3].removeprefix(expected_prefixes[3])
    assert len(browser.select(".span.depth-3")) == 2


def test_trace_explains_an_in_process_attempt(browser, admin, capability):
    provider = admin.create_api_key(provides=["*"], reaches=["*"])
    with register_handler(provider, capability, lambda _: current_call().trace_id, ["in_process"]):
        trace_id = create_client(provider).reach(capability, {})
    rows = wait_until(lambda: browser.open(f"/traces/{trace_id}/").get_texts(".span .text"))
    assert "Routed here because it is in the caller's own process." in rows[1]


def test_call_graph_links_caller_capability_and_provider(browser, admin, caller, pool):
    capability, *_ = pool({}, {})
    caller.reach(capability).assert_ok()
    admin.flush_recorder()
    browser.open(f"/map/?q={caller.name}")
    assert browser.get_texts(".node") == [f"{caller.name} API key", f"{capability} 2 of 2 up", "admin API key"]


@pytest.fixture
def last_response(admin, caller, pool):
    """The last of 55 successful calls by `caller`, which also made one failed call."""
    capability, _ = pool({})
    responses = [caller.reach(capability).assert_ok() for _ in range(55)]
    caller.reach("absent")
    admin.flush_recorder()
    return responses[-1]


def test_call_log_is_filtered_by_outcome_and_paginated(browser, caller, last_response):
    browser.open(f"/calls/?caller={caller.name}&outcome=failed")
    assert browser.get_text("table.log .status") == "unknown_capability"
    assert len(browser.fill(outcome="ok").click_button("Search").select("table.log tbody tr")) == 50
    assert len(browser.click_link("Older").select("table.log tbody tr")) == 5


def test_search_by_trace_id_opens_trace(browser, admin, caller, pool):
    capability, _ = pool({})
    trace_id = caller.reach(capability).assert_ok()["trace_id"]
    admin.flush_recorder()
    browser.open("/calls/").fill(trace=trace_id).click_button("Search")
    assert browser.get_text(".span.call b") == f"{caller.name} → {capability}"


def test_full_logging_overrides_sample_rate_until_it_expires(deployment, new_agent):
    relay = deployment.start_relay(config="log_sample_rate: 0")
    relay.register(new_agent(), capability := relay.create_capability())
    browser = HtmlBrowser(relay).log_in().open("/calls/").click_button("Log every call for")
    assert "Logging every call until" in browser.text
    deployment.wait_for_call_log_entry(relay.reach(capability).assert_ok())

    expires_at = timezone.now() + timedelta(seconds=0.5)
    Settings.objects.update(log_all_until=expires_at)
    relay.restart()
    wait_until(lambda: timezone.now() > expires_at)
    relay.reach(capability).assert_ok()
    deployment.wait_for_call_log_entry(relay.reach("absent"))
    assert CallLogEntry.objects.filter(outcome="ok").count() == 1
    assert "and 0% of other traces" in browser.open("/calls/").text


def test_truncated_trace_keeps_its_root(db):
    with transaction.atomic():
        for hop_count in [1] * MAX_CALLS + [0]:
            log_call(hops=hop_count)
    waterfall = build_waterfall(TRACE_ID)
    assert waterfall.is_truncated
    assert min(span.call.hops for span in waterfall.spans) == 0
