import re

import pytest

from context.models import Context
from routing.models import CallLogEntry
from tests.support.clients.contexts import (
    ContextClient,
    build_message,
    build_tool_call,
    build_tool_result,
    generate_text,
    generate_turns,
)
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.console import MARKUP, TRACE_ID
from tests.support.polling import wait_until


@pytest.fixture
def context(owner):
    """A context whose last window had a budget of 250 tokens."""
    context = ContextClient(owner)
    context.append_messages(
        build_message("system", f"{MARKUP}\0"),
        build_message("user", "Gold", pinned=True),
        build_message("user", "Terms", tags=["legal"]),
        build_tool_call("a"),
        build_tool_result("a", generate_text(300)),
        build_message("assistant", generate_text(300), kind="reasoning"),
        *generate_turns(3),
    ).assert_ok()
    context.put("rules", keep=[{"tag": "legal"}]).assert_ok()
    context.get_window(250).assert_ok()
    return context


def test_context_is_found_by_owner(browser, context, owner):
    browser.open("/keys/").click_link("Contexts")
    browser.open(f"{browser.path}?q={owner.name}").click_link(context.name)
    assert "Keeps tag legal." in browser.get_text(".heading")


def test_history_shows_disposition_of_each_message(browser, context):
    assert browser.open(f"/contexts/{context.name}/").get_texts("#history .disposition") == [
        "kept instruction",
        "kept pinned",
        "kept keep tag legal",
        "kept tool exchange, fits",
        "truncated tool exchange, fits when truncated",
        "trimmed reasoning, does not fit",
        *["kept dialogue, fits"] * 2,
        "kept newest user message",
    ]
    assert browser.get_text('[data-position="4"] .number') == "305 tokens"


def test_message_is_shown_as_text(browser, context):
    assert MARKUP in browser.open(f"/contexts/{context.name}/").get_text('[data-position="0"]')


def test_page_shows_same_window_as_api(browser, context):
    messages = browser.open(f"/contexts/{context.name}/").select("#window .context-message")
    assert len(messages) == len(context.get_window(250)["messages"])


def test_too_small_budget_shows_error(browser, context):
    browser.open(f"/contexts/{context.name}/").fill(max_tokens="10").click_button("Show")
    assert re.search(r"max_tokens( is |=)10\b", browser.get_text(".notice.critical"))


def test_no_query_fails_or_changes_context(browser, context):
    rows = Context.objects.filter(name=context.name).values()
    values_before = rows.get()
    for query in ("", "max_tokens=10", "max_tokens=x", "max_tokens=" + "9" * 40, "page=99", "page=%00"):
        assert browser.open(f"/contexts/{context.name}/?{query}").status == 200
    assert rows.get() == values_before


def test_viewer_cannot_see_contexts(viewer_browser, context):
    assert "Contexts" not in viewer_browser.get_texts("nav a")
    assert viewer_browser.open("/contexts/").status == 403
    assert viewer_browser.open(f"/contexts/{context.name}/").status == 403


@pytest.fixture
def summarized_context(deployment, new_agent):
    relay = deployment.start_relay(config="context: {summarizer: condense}\ncapabilities: [{name: condense}]")
    relay.register(new_agent(body=b'"They agreed."'), "condense")
    context = ContextClient(relay)
    context.append_messages(*generate_turns(120)).assert_ok()
    context.get_window(600, {"traceparent": f"00-{TRACE_ID}-{'cd' * 8}-01"}, wait_ms=30_000).assert_ok()
    return context


def test_summary_is_shown_in_window_and_history(summarized_context):
    browser = HtmlBrowser(summarized_context.api).log_in().open(f"/contexts/{summarized_context.name}/")
    assert "They agreed." in browser.get_texts("#window .context-message")[0]
    assert browser.click_link("Older").get_text('[data-position="20"] .disposition') == "summarized older dialogue"


def test_trace_nests_summarizer_call_under_window(summarized_context):
    relay = summarized_context.api
    wait_until(lambda: relay.flush_recorder() or CallLogEntry.objects.filter(capability="context:window").exists())
    browser = HtmlBrowser(relay).log_in().open(f"/traces/{TRACE_ID}/")
    assert "context:window" in browser.get_text(".call.depth-0")
    assert "condense" in browser.get_texts(".call.depth-1")[0]
