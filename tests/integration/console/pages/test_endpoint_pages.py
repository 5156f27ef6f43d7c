"""The pages of an endpoint and a capability, and their actions."""

import pytest


def list_operator_events(deployment, subject):
    return [entry["event"] for entry in deployment.list_journal_entries(subject) if entry["actor"] == "user admin"]


@pytest.fixture
def tripped_pool(admin, pool, browser):
    """A capability whose only endpoint has an open breaker. The browser is on that endpoint's page."""
    capability, agent = pool({"status": 500}, policy={"circuit_breaker": {"open_state_seconds": 600}})
    for _ in range(5):
        admin.reach(capability)
    admin.wait_for_endpoint(agent, breaker="open")
    admin.flush_recorder()
    browser.open(f"/endpoints/{agent.id}/")
    return capability, agent


def test_endpoint_page_shows_open_breaker_and_recent_errors(browser, tripped_pool):
    assert browser.get_text("td.breaker .status") == "open"
    assert "500" in browser.get_texts("#errors tbody td")[1]
    (marker,) = browser.select(".event-marker.critical")
    assert "breaker open: 5 consecutive failures" in marker.get("data-tooltip")


def test_reset_breaker_lets_calls_through(browser, admin, shared_deployment, tripped_pool):
    capability, agent = tripped_pool
    agent.status = 200
    browser.click_button("Reset breaker")
    admin.reach(capability).assert_ok()
    assert list_operator_events(shared_deployment, agent.id) == ["breaker_closed"]


def test_probe_now_reports_result(deployment, relay, relay_browser, new_agent):
    """It needs its own relay, because the shared relay's probes time out within a second."""
    relay.register(agent := new_agent(), relay.create_capability(), health_check=True)
    relay_browser.open(f"/endpoints/{agent.id}/").click_button("Probe now")
    assert relay_browser.get_text(".notice.ok") == f"{agent.id} passed its health check."
    assert list_operator_events(deployment, agent.id) == ["probed"]


def test_weight_override_is_shown_with_its_origin(browser, shared_deployment, pool):
    _, agent = pool({})
    browser.open(f"/endpoints/{agent.id}/").fill(weight="7").click_button("Set weight")
    assert browser.get_texts("#policy tr")[0] == "weight 7 operator override (reported: 1)"
    assert list_operator_events(shared_deployment, agent.id) == ["adjusted"]


def test_drain_preview_shows_which_callers_break(browser, admin, capability, new_agent):
    old_agent, upgraded_agent = new_agent(), new_agent()
    admin.register(old_agent, capability, schema_versions=["1", "2"], metadata={"gpu": True})
    admin.register(upgraded_agent, capability, schema_versions=["2"])
    old_caller, upgraded_caller = (admin.create_api_key(reaches=["*"]) for _ in range(2))
    old_caller.reach(capability, schema_version="1").assert_ok()
    upgraded_caller.reach(capability, schema_version="2").assert_ok()
    admin.flush_recorder()

    browser.open(f"/endpoints/{old_agent.id}/").click_link("Drain…")
    assert f"go to {upgraded_agent.id}" in browser.get_text(f'[data-caller="{upgraded_caller.name}"]')
    assert "breaks No other healthy provider" in browser.get_text(f'[data-caller="{old_caller.name}"]')
    assert browser.get_text(".notice") == "This would break 1 caller."
    assert 'No healthy peer has the metadata {"gpu": true}' in browser.text
    assert admin.get_endpoint(old_agent)["drained"] is False


def test_drain_stops_calls_until_resume(browser, caller, pool):
    capability, agent = pool({})
    browser.open(f"/endpoints/{agent.id}/drain/").click_button("Drain endpoint")
    assert caller.reach(capability).problem == (503, "no_endpoint")
    browser.click_button("Resume")
    caller.reach(capability).assert_ok()


@pytest.fixture
def versioned_capability(admin, new_agent):
    capability = admin.create_capability(default_version="2")
    admin.register(new_agent(), capability, schema_versions=["1", "2"])
    return capability


def test_retire_preview_lists_callers_of_version(browser, admin, caller, versioned_capability):
    caller.reach(versioned_capability, schema_version="1").assert_ok()
    admin.flush_recorder()
    browser.open(f"/capabilities/{versioned_capability}/").click_link("Retire…")
    assert browser.get_attributes("data-caller") == [caller.name]


def test_retired_version_is_rejected_until_restored(browser, admin, caller, versioned_capability):
    browser.open(f"/capabilities/{versioned_capability}/1/retire/").click_button("Retire version")
    response = caller.reach(versioned_capability, schema_version="1")
    assert response.problem == (409, "schema_incompatible")
    assert response["supported"] == ["2"]
    assert admin.post("/api/capabilities", name=versioned_capability, default_version="1")["field"] == "default_version"
    browser.click_button("Restore")
    caller.reach(versioned_capability, schema_version="1").assert_ok()


def test_capability_page_lists_callers(browser, admin, caller, pool):
    capability, _ = pool({})
    caller.reach(capability).assert_ok()
    admin.flush_recorder()
    assert browser.open(f"/capabilities/{capability}/").get_texts("#callers td") == [caller.name, "1", "0"]


def test_capability_page_shows_origin_of_each_policy_value(browser, admin):
    capability = admin.create_capability(policy={"max_attempts": 5})
    rows = browser.open(f"/capabilities/{capability}/").get_texts("#policy tr")
    assert f"max_attempts 5 operator, for {capability}" in rows
    assert "balancer adaptive default" in rows
