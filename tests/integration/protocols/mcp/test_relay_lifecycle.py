"""MCP tools on relays that start and stop."""

import asyncio

from tests.support.polling import wait_until
from tests.support.protocols import mcp
from tests.support.protocols.mcp_sdk import ADD_ARGUMENTS, call_tool


def test_every_relay_serves_an_imported_tool(deployment, relays, new_sdk_mcp_server):
    mcp.register_server(relays[0], new_sdk_mcp_server("add", version=mcp.SESSION_VERSION)).assert_ok()
    wait_until(lambda: relays[-1].call_tool("add", ADD_ARGUMENTS).status == 200)
    for relay in relays:
        relay.stop()
    assert call_tool(deployment.start_relay(), "add", ADD_ARGUMENTS).structured_content["total"] == 3


def test_tool_in_relay_yaml_uses_its_credential_and_filter(deployment, new_sdk_mcp_server):
    server = new_sdk_mcp_server("sums.add")
    config = f"""
credentials: {{token: {{type: bearer, secret: the-secret-of-the-server}}}}
tools:
  - {{name: add, protocol: mcp, endpoint: "{server.url}", tool: sums.add, auth: token,
     input_schema: {{a: integer, b: integer}}, output_filter: [total]}}
"""
    result = call_tool(deployment.start_relay(config=config), "add", ADD_ARGUMENTS)
    assert result.structured_content == {"total": 3}
    assert [block.text for block in result.content] == ['{"total":3}']
    assert {message.headers["authorization"] for message in server.messages} == {"Bearer the-secret-of-the-server"}


def test_stopped_relay_leaves_no_session_manager_running(deployment, new_mcp_server):
    relay = deployment.start_relay()
    mcp.register_server(relay, new_mcp_server("add")).assert_ok()
    assert not mcp.call_tool(relay, "add")["isError"]
    relay.stop()
    assert relay.run_on_loop(lambda: asyncio.all_tasks() - {asyncio.current_task()}) == set()
