"""What only a browser can test: scripts, double clicks and layout."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.clients.chromium import click_button, wait_until_ready
from tests.support.environment import ADMIN_PASSWORD, make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier


@pytest.fixture
def agent(relay, new_agent):
    """The only endpoint of the capability `orders`."""
    relay.create_capability(name="orders", policy={"circuit_breaker": {"open_state_seconds": 600}})
    relay.register(agent := new_agent(), "orders")
    return agent


def locate_cell(page, agent, css_class):
    return page.locator(f'tr[data-endpoint="{agent.id}"] td.{css_class}')


def trip_breaker(relay, agent, capability="orders"):
    agent.status = 500
    for _ in range(5):
        relay.reach(capability)
    relay.wait_for_endpoint(agent, breaker="open")


def count_api_keys(deployment, name):
    return len(deployment.execute_sql("SELECT id FROM registry_apikey WHERE name = ?", name))


def test_overview_and_title_update_without_reload(page, relay, new_agent):
    page.context.clear_cookies()
    page.goto("/")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(ADMIN_PASSWORD)
    click_button(page, "Log in")
    expect(page).to_have_title("No agents are registered. · Agent-Reach")
    relay.register(agent := new_agent(), relay.create_capability(name="orders"), health_check=True)
    expect(locate_cell(page, agent, "health")).to_have_text("healthy")
    expect(page).to_have_title("Healthy: 1 endpoint is up. · Agent-Reach")
    trip_breaker(relay, agent)
    expect(page.locator(f'[data-incident="{agent.id}"]')).to_contain_text("is down")
    expect(page).to_have_title(f"{agent.id} is down. · Agent-Reach")

    relay.create_api_key("lab").register(new_agent(), "word_count")
    click_button(page, "Approve")  # a pushed button submits the page's form, which has the CSRF token
    expect(page.get_by_text("Approved word_count for lab.")).to_be_visible()


def test_filtered_table_stays_live_and_update_keeps_focus(page, relay, agent, new_agent):
    relay.register(new_agent(), relay.create_capability())
    page.goto("/")
    with page.expect_request("**/?q=orders") as filter_request:
        page.get_by_label("Filter endpoints").fill("orders")
    assert float(filter_request.value.headers["x-new-since"]) < time.time()
    expect(page.locator("tr[data-endpoint]")).to_have_count(1)
    relay.reach("orders").assert_ok()
    relay.flush_recorder()
    expect(locate_cell(page, agent, "errors")).to_have_text("0%")

    link = page.locator("table.routing").get_by_role("link", name=agent.id)
    link.focus()
    agent.status = 500
    relay.reach("orders")
    relay.flush_recorder()
    expect(locate_cell(page, agent, "errors")).to_have_text("50%")
    expect(link).to_be_focused()


def test_page_is_marked_offline_until_relay_returns(page, relay, in_process_deployment, new_agent):
    page.goto("/")
    wait_until_ready(page)
    port = relay.port
    relay.stop()
    expect(page.locator("#offline-banner")).to_be_visible()
    restarted_relay = in_process_deployment.start_relay(port=port)
    assert restarted_relay.port == port  # reading the port starts the listener
    restarted_relay.register(agent := new_agent(), restarted_relay.create_capability(), health_check=True)
    expect(locate_cell(page, agent, "health")).to_have_text("healthy")
    expect(page.locator("#offline-banner")).to_be_hidden()


def test_chart_shows_tooltips_for_events_and_buckets(page, relay, agent):
    relay.reach("orders").assert_ok()
    trip_breaker(relay, agent)
    relay.flush_recorder()
    page.goto("/capabilities/orders/?span=30d")
    page.locator(".event-marker.critical circle").hover()
    expect(page.locator("#tooltip")).to_contain_text("breaker open: 5 consecutive failures")

    plot = page.locator(".chart.large .hover-area")
    tooltips, width = plot.get_attribute("data-tooltips").split("|"), plot.bounding_box()["width"]
    column_index = next(index for index, tooltip in enumerate(tooltips) if "p99" in tooltip)
    # Events are drawn over the plot, and their markers have their own tooltips.
    page.locator(".event-marker").evaluate_all("markers => markers.forEach(marker => marker.remove())")
    plot.hover(position={"x": width * (column_index + 0.5) / len(tooltips), "y": 100}, force=True)
    expect(page.locator("#tooltip")).to_have_text(re.compile(r"p99 ([\d.]+ m?s)\s+p95 \1\s+p50 \1"))


def test_second_click_and_reload_make_one_call_and_show_its_result(page, agent):
    agent.barrier, posts = RequestBarrier(), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.goto("/try/?capability=orders")
    box = page.get_by_role("button", name="Send").bounding_box()  # a page cannot be inspected while it navigates
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    wait_until(lambda: agent.calls)
    with page.expect_request(lambda request: request.method == "POST" and len(posts) == 2):
        page.mouse.click(box["x"] + 5, box["y"] + 5)
    agent.barrier.release()
    expect(page.locator("#response")).to_contain_text(f"Response from {agent.id}")
    page.reload()
    expect(page.locator("#response")).to_contain_text(f"Response from {agent.id}")
    assert len(posts) == 3
    assert len(agent.calls) == 1
    click_button(page, "Send")
    assert len(agent.calls) == 2


def test_second_click_of_double_click_does_not_submit_next_page(page, agent):
    page.goto("/try/?capability=orders")
    click_button(page, "Send")
    expect(page.locator("#response")).to_contain_text(f"Response from {agent.id}")
    page.get_by_role("button", name="Send").hover()
    page.evaluate("submitCount = 0; addEventListener('submit', (event) => { submitCount++; event.preventDefault(); })")
    for click_count, expected_submit_count in ((2, 0), (1, 1)):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        assert page.evaluate("submitCount") == expected_submit_count


def test_double_click_and_reload_on_rotate_create_one_api_key(page, relay, in_process_deployment):
    relay.create_api_key("billing")
    page.goto("/keys/")
    page.locator('[data-api-key="billing"]').get_by_text("Rotate").dblclick(delay=20)
    secret = page.locator(".secret").inner_text()
    page.reload()
    expect(page.locator(".secret")).to_have_text(secret)
    assert count_api_keys(in_process_deployment, "billing") == 2
    relay.with_api_key(secret).get("/api/capabilities").assert_ok()


def test_double_click_and_reload_in_admin_create_one_api_key(page, relay, in_process_deployment):
    page.goto("/admin/registry/apikey/add/")
    page.get_by_label("Name").fill("billing")
    page.get_by_role("button", name="Save", exact=True).dblclick(delay=20)
    secret = page.locator("#new-key").input_value()
    page.reload()
    expect(page.locator("#new-key")).to_have_value(secret)
    assert count_api_keys(in_process_deployment, "billing") == 1
    relay.with_api_key(secret).get("/api/capabilities").assert_ok()


def test_decision_preview_follows_selected_api_keys_and_target(page, relay, in_process_deployment, new_agent):
    def expect_preview(decision, text):
        expect(page.locator(f"[data-preview={decision}] li")).to_have_text([text])

    relay.create_capability(name="orders")
    relay.create_api_key("lab").register(lab_agent := new_agent(), "sales")
    relay.create_api_key("shop", provides=["*"]).register(shop_agent := new_agent(), "sales")
    journal_entries = in_process_deployment.list_journal_entries("sales")
    (row,) = in_process_deployment.execute_sql("SELECT id FROM registry_capabilityrequest WHERE owner = 'lab'")
    page.goto(f"/admin/registry/capabilityrequest/{row['id']}/change/")
    expect_preview("approve", f"{lab_agent.id} gains calls for sales")
    expect_preview("reject", "No endpoint gains or loses calls.")
    page.get_by_label("Capability:").select_option("orders")
    expect_preview("merge", f"{lab_agent.id} gains calls for orders")
    page.locator("[name=keys][value=lab]").uncheck()
    expect(page.locator("[data-preview=approve]")).to_contain_text("Select an API key")
    page.locator("[name=keys][value=shop]").check()
    expect_preview("merge", f"{shop_agent.id} gains calls for orders")
    assert in_process_deployment.list_journal_entries("sales") == journal_entries
    assert relay.reach("sales").problem == (409, "capability_pending")


def test_long_names_and_markup_neither_widen_pages_nor_become_elements(page, relay, in_process_deployment, new_agent):
    markup = "</code><img src=x onerror=alert(1)><!--fragment table-->" + "w" * 200
    caller = relay.create_api_key(make_unique_name("k" * 55), reaches=["*"])

    def create_pool(status):
        capability = relay.create_capability(name=make_unique_name("c" * 55), description=markup)
        agent = new_agent(status=status, body=markup.encode())
        agent.id = make_unique_name("a" * 120)
        fields = {"url": f"{agent.url}?<b>", "metadata": {markup: markup}}
        capabilities = [capability, make_unique_name("t" * 55)]
        relay.post("/api/register", agent_id=agent.id, capabilities=capabilities, **fields).assert_ok()
        return capability, agent

    (capability, agent), (failing_capability, failing_agent) = create_pool(422), create_pool(500)
    for name in (*[failing_capability] * 5, make_unique_name("u" * 55)):
        caller.reach(name)
    relay.wait_for_endpoint(failing_agent, breaker="open")
    trace_id = in_process_deployment.wait_for_call_log_entry(caller.reach(capability))["trace_id"]
    in_process_deployment.run_task("console.tasks.review")

    page.goto("/")
    for item_kind in ("finding", "incident", "capability-request"):
        expect(page.locator(f"[data-{item_kind}]").first).to_be_visible()
    paths = ["/", f"/?q={agent.id}", "/findings/", "/incidents/", "/capabilities/", "/calls/", "/map/", "/keys/"]
    paths += [f"/endpoints/{agent.id}/", f"/endpoints/{agent.id}/drain/", f"/capabilities/{capability}/", "/keys/new/"]
    for path in [*paths, f"/traces/{trace_id}/", f"/try/?capability={capability}"]:
        assert page.goto(path).ok
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width, path
        assert page.locator("main img").count() == 0, path
    click_button(page, "Send")
    expect(page.locator("#response pre")).to_contain_text(markup)
