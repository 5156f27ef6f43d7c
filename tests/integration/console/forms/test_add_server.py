"""Add by URL: the preview and confirmation of an MCP server or an A2A agent."""

import re

import pytest

from tests.support.environment import make_unique_name
from tests.support.ports import reserve_port
from tests.support.protocols.a2a import CARD_PATH
from tests.support.protocols.mcp import find_responders, list_tool_request_names, register_server
from tests.support.protocols.protocol_fixtures import run_probe

TOKEN = "the-bearer-token"
PROTOCOL_LABELS = {"mcp": "MCP server", "a2a": "A2A agent"}


@pytest.fixture
def tool():
    return make_unique_name("create")


def open_preview(browser, protocol, url, **fields):
    browser.open("/servers/new/").fill(protocol=PROTOCOL_LABELS[protocol], url=url, **fields)
    return browser.click_button("Preview and add")


def confirm_preview(browser):
    return browser.click_button("Confirm and add")


def add_server(browser, protocol, url, **fields):
    return confirm_preview(open_preview(browser, protocol, url, **fields))


def get_item_text(browser, name):
    return browser.get_text(f'[data-preview-item="{name}"]')


@pytest.mark.parametrize(("path", "query"), [("/a-secret/mcp", ""), ("/mcp", "?a-secret")])
def test_derived_agent_id_omits_secret_in_url(admin, browser, new_mcp_server, tool, path, query):
    server = new_mcp_server(tool, "import", path=path)
    add_server(browser, "mcp", server.url + query, auth_token=TOKEN)
    server.id = admin.call_tool(tool).assert_ok()["agent_id"]
    assert re.fullmatch(rf"127\.0\.0\.1-{server.port}-[0-9a-f]{{6}}", server.id)
    assert browser.path == f"/endpoints/{server.id}/"
    assert browser.get_text(".notice") == f"Added {server.id}. Rejected: import."
    assert {call.headers["Authorization"] for call in server.agent.calls} == {f"Bearer {TOKEN}"}


def test_a2a_agent_is_added_with_its_skills_pending(browser, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": (skill := make_unique_name("plan")), "name": "Plans"}])
    add_server(browser, "a2a", agent.url + CARD_PATH, agent_id=agent.id)
    assert browser.get_text(".notice") == f"Added {agent.id}. Pending approval: {skill}."


def test_a2a_agent_is_added_again_with_given_capabilities(admin, browser, capability, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": make_unique_name("plan"), "name": "Plans"}])
    add_server(browser, "a2a", agent.url + CARD_PATH, agent_id=agent.id)
    add_server(browser, "a2a", agent.url + CARD_PATH, agent_id=agent.id, capabilities=capability)
    assert browser.get_text(".notice") == f"Added {agent.id}."
    assert admin.reach(capability, "hello").assert_ok()["agent_id"] == agent.id


@pytest.mark.parametrize(
    ("protocol", "url_template", "expected_text"),
    [
        ("mcp", "{origin}", "/mcp"),
        ("mcp", "http://127.0.0.1:{closed_port}/mcp", "connection refused"),
        ("mcp", "///", "http:// or https:// URL"),
        ("a2a", "{origin}/agent", "agent-card.json"),
    ],
)
def test_unusable_url_is_reported_and_kept_in_form(browser, new_mcp_server, protocol, url_template, expected_text):
    url = url_template.format(origin=new_mcp_server().agent.origin, closed_port=reserve_port())
    assert expected_text in open_preview(browser, protocol, url).get_text('[role="alert"]')
    assert browser.get_value("url") == url


def test_name_of_endpoint_with_other_url_is_rejected(admin, browser, pool, new_mcp_server, tool):
    (capability, agent), server = pool({}), new_mcp_server(tool)
    assert "different URL" in open_preview(browser, "mcp", server.url, agent_id=agent.id).get_text(".agent_id .error")
    assert browser.get_value("url") == server.url
    admin.reach(capability).assert_ok()


def test_preview_shows_definitions_as_text_and_stores_nothing(admin, browser, new_mcp_server, tool):
    server = new_mcp_server()
    server.descriptions[tool] = "<b>Creates</b>\u200b an order."
    open_preview(browser, "mcp", server.url, agent_id=server.id, auth_token=TOKEN)
    assert "<b>creates</b>\\u200b an order." in get_item_text(browser, tool).lower()
    assert "Will be approved as a new tool" in get_item_text(browser, tool)
    assert TOKEN not in browser.html
    assert admin.get(f"/api/endpoints/{server.id}").status == 404
    assert admin.get(f"/api/tools/{tool}").status == 404


def test_tools_added_or_changed_after_preview_stay_pending(admin, browser, new_mcp_server):
    added, changed, unchanged = map(make_unique_name, ("added", "changed", "unchanged"))
    server = new_mcp_server(changed, unchanged)
    open_preview(browser, "mcp", server.url, agent_id=server.id)
    server.descriptions |= {added: "Version 1.", changed: "Version 2."}
    assert "Pending approval" in confirm_preview(browser).get_text(".notice")
    assert [admin.call_tool(name).status for name in (added, changed, unchanged)] == [404, 404, 200]
    assert list_tool_request_names(admin, server) == [added, changed]


def test_tool_listed_after_confirmation_stays_pending(admin, browser, new_mcp_server, tool):
    server = new_mcp_server(tool)
    add_server(browser, "mcp", server.url, agent_id=server.id)
    server.descriptions[later_tool := make_unique_name("later")] = "Version 1."
    run_probe(admin, server)
    assert list_tool_request_names(admin, server) == [later_tool]
    assert admin.call_tool(later_tool).status == 404


def test_deferring_review_approves_no_tool(admin, browser, new_mcp_server, tool):
    server = new_mcp_server(tool)
    open_preview(browser, "mcp", server.url, agent_id=server.id)
    assert browser.get_labels()["defer_review"].startswith("Leave the new tools pending")
    confirm_preview(browser.fill(defer_review="on"))
    assert list_tool_request_names(admin, server) == [tool]
    assert admin.call_tool(tool).status == 404


def test_edited_url_is_previewed_again_and_gets_no_token(admin, browser, new_mcp_server, tool):
    first_server, second_server = new_mcp_server(make_unique_name("other")), new_mcp_server(tool)
    open_preview(browser, "mcp", first_server.url, agent_id=first_server.id, auth_token=TOKEN)
    confirm_preview(browser.fill(url=second_server.url))
    assert browser.get_attributes("data-preview-item") == [tool]
    assert admin.get(f"/api/endpoints/{first_server.id}").status == 404
    assert {call.headers.get("Authorization") for call in second_server.agent.calls} == {None}


def test_tool_prefix_separates_staging_from_production(admin, browser, new_mcp_server, tool):
    servers = production, staging = new_mcp_server(tool), new_mcp_server(tool)
    add_server(browser, "mcp", production.url, agent_id=production.id)
    open_preview(browser, "mcp", staging.url, agent_id=staging.id)
    assert "set a tool prefix" in get_item_text(browser, tool)
    confirm_preview(browser.fill(tool_prefix="staging_"))
    assert "Will be approved as a new tool" in get_item_text(browser, f"staging_{tool}")
    confirm_preview(browser)
    assert find_responders(admin, tool, servers) == {production.id}
    assert find_responders(admin, f"staging_{tool}", servers) == {staging.id}


def test_same_server_name_makes_replicas(admin, browser, new_mcp_server, tool):
    servers = first, second = new_mcp_server(tool), new_mcp_server(tool)
    add_server(browser, "mcp", first.url, agent_id=first.id, server=tool)
    open_preview(browser, "mcp", second.url, agent_id=second.id, server=tool)
    assert f"load-balanced with {first.id}." in browser.text
    confirm_preview(browser)
    assert find_responders(admin, tool, servers) == {first.id, second.id}


def test_same_url_with_different_token_requires_name(browser, new_mcp_server, tool):
    server = new_mcp_server(tool)
    server.id = add_server(browser, "mcp", server.url, auth_token="production-token").path.split("/")[-2]
    open_preview(browser, "mcp", server.url, auth_token="staging-token")
    assert "different bearer token" in browser.get_text(".agent_id .error")


def test_preview_warns_of_replaced_registration(admin, browser, new_mcp_server, tool):
    register_server(admin, server := new_mcp_server(tool)).assert_ok()
    open_preview(browser, "mcp", server.url, agent_id=server.id)
    assert browser.get_text(".notice.warning").startswith(f"This replaces the registration of {server.id}")


@pytest.mark.parametrize("is_registered_before_preview", [False, True])
def test_registration_after_preview_is_not_replaced_unseen(
    admin, browser, new_mcp_server, tool, is_registered_before_preview
):
    server = new_mcp_server(tool)
    if is_registered_before_preview:
        register_server(admin, server).assert_ok()
    open_preview(browser, "mcp", server.url, agent_id=server.id)
    register_server(admin, server, metadata={"zone": "theirs"}).assert_ok()
    update_warning, replacement_warning = confirm_preview(browser).get_texts(".notice.warning")
    assert update_warning.startswith("Nothing was added")
    assert replacement_warning.startswith(f"This replaces the registration of {server.id}")
    assert admin.get_endpoint(server)["metadata"]["zone"] == "theirs"
    confirm_preview(browser)
    assert "zone" not in admin.get_endpoint(server)["metadata"]


@pytest.mark.parametrize(
    ("protocol", "field", "expected_text"),
    [("mcp", "server", "letters, digits"), ("mcp", "tool_prefix", "letters, digits"), ("a2a", "server", "only to MCP")],
)
def test_invalid_metadata_is_reported_at_its_field(browser, new_mcp_server, protocol, field, expected_text):
    open_preview(browser, protocol, new_mcp_server().url, **{field: "two words"})
    assert expected_text in browser.get_text(f".field.{field} .error")


def test_a2a_preview_names_pool_that_skill_would_join(admin, browser, capability, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": capability, "description": "Plans routes."}])
    open_preview(browser, "a2a", agent.url, agent_id=agent.id)
    assert f"existing capability {capability} immediately" in get_item_text(browser, capability)
    assert "Plans routes." in get_item_text(browser, capability)
    assert admin.get(f"/api/endpoints/{agent.id}").status == 404


def test_a2a_card_changed_after_preview_is_previewed_again(admin, browser, capability, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": make_unique_name("plan")}])
    open_preview(browser, "a2a", agent.url, agent_id=agent.id)
    agent.card["skills"].append({"id": capability})
    assert capability in confirm_preview(browser).get_attributes("data-preview-item")
    assert admin.get(f"/api/endpoints/{agent.id}").status == 404
