import json

import pytest
from aiohttp import web

from tests.support.console import MARKUP
from tests.support.environment import make_unique_name
from tests.support.protocols.mcp import register_server
from tests.support.stubs.stub_agent import RequestBarrier

SECRET = "a-secret-of-the-shop"


@pytest.fixture
def upstream(new_agent):
    return new_agent(body=json.dumps({"total": 3, "note": MARKUP + SECRET}).encode())


@pytest.fixture
def credential(admin):
    return admin.create_credential(type="bearer", secret=SECRET)


@pytest.fixture
def tool(admin, upstream, credential):
    return admin.create_tool(
        name=make_unique_name("tool").ljust(64, "x"),
        description=MARKUP,
        endpoint=upstream.url + "?key=in-the-query",
        auth=credential,
        max_concurrency=4,
        input_schema={"id": {"type": "integer", "description": MARKUP}},
        output_schema={"total": {"type": "float", "description": "Tax included"}, "note": "string"},
    )


def send_test_call(browser, tool, arguments):
    return browser.open(f"/tools/{tool}/try/").fill(arguments=arguments).click_button("Send")


def test_inventory_row_shows_definition_and_breaker(browser, tool, credential):
    row_text = browser.open(f"/tools/?q={tool}").get_text(f'[data-tool="{tool}"]')
    for expected_text in (MARKUP, credential, "bearer", "4 concurrent", "closed"):
        assert expected_text in row_text


def test_tool_page_shows_schemas_and_no_secret(browser, tool):
    browser.open(f"/tools/?q={tool}").click_link(tool)
    assert MARKUP in browser.get_text("#arguments")
    assert browser.get_texts("#result tr") == ["total Tax included", "note no description"]
    assert SECRET not in browser.html
    assert "in-the-query" not in browser.html


def test_test_call_form_starts_with_skeleton(browser, tool):
    assert json.loads(browser.open(f"/tools/{tool}/").click_link("Send test call").get_value("arguments")) == {"id": 0}


def test_invalid_arguments_are_not_sent(browser, tool, upstream):
    assert "JSON" in send_test_call(browser, tool, "{").get_text(".arguments .error")
    assert "invalid_payload" in send_test_call(browser, tool, '{"id": "x"}').get_text("#response h2")
    assert upstream.calls == []


def test_test_call_shows_redacted_result_and_is_journaled(browser, shared_deployment, tool, upstream):
    assert f"{MARKUP}(hidden)" in send_test_call(browser, tool, '{"id": 7}').get_text("#response pre")
    assert len(upstream.calls) == 1
    assert shared_deployment.list_journal_entries(f"tool:{tool}")[-1]["event"] == "called"
    assert "from the console" in browser.click_link("View trace").click_link(f"tool:{tool}").get_text("#journal")


def test_call_log_and_call_graph_link_to_tool(browser, tool):
    send_test_call(browser, tool, '{"id": 7}')
    for path in (f"/calls/?capability=tool:{tool}", f"/map/?q={tool}"):
        assert browser.open(path).select(f'main a[href="/tools/{tool}/"]')


def test_tool_is_drained_and_resumed(browser, admin, tool):
    send_test_call(browser, tool, '{"id": 7}')
    browser.open(f"/capabilities/tool:{tool}/").click_link("Drain…")
    assert browser.get_text(".notice") == "This would break 1 caller."
    assert browser.click_button("Drain endpoint").get_text(".notice").startswith("Drained")
    assert admin.call_tool(tool, {"id": 1}).status == 503
    browser.click_button("Resume")
    admin.call_tool(tool, {"id": 1}).assert_ok()


def test_tool_whose_calls_time_out_is_flagged(browser, admin, new_agent):
    tool = admin.create_tool(endpoint=new_agent(barrier=RequestBarrier()).url, policy={"timeout": {"deadline_ms": 50}})
    for _ in range(3):
        assert admin.call_tool(tool).problem == (504, "timeout")
    admin.flush_recorder()
    assert "3 of 3 calls in the last hour timed out" in browser.open(f"/tools/?q={tool}").get_text(".slow-evidence")


def test_mcp_tool_page_counts_and_links_its_failed_calls(browser, admin, new_mcp_server):
    async def respond_with_error(request):
        return web.Response(status=500)

    server = new_mcp_server(tool := make_unique_name("tool"), handler=respond_with_error)
    register_server(admin, server).assert_ok()
    assert admin.call_tool(tool).problem == (502, "upstream_error")
    admin.flush_recorder()
    assert browser.open(f"/tools/{tool}/").get_texts("#callers td") == ["admin", "1", "1"]
    assert server.id in browser.get_text("#errors tbody tr")
    assert browser.click_link("Failed calls").get_text("table.log .status") == "upstream_error"
