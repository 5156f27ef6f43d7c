from tests.support.polling import wait_until
from tests.support.protocols import a2a, mcp


def test_celery_worker_stores_changed_tool_lists_and_agent_cards(deployment, new_mcp_server, new_a2a_agent):
    relay = deployment.start_relay(config="health_check: {interval_seconds: 0.5}", celery=True)
    server, agent, capability = new_mcp_server(), new_a2a_agent(), relay.create_capability()
    mcp.register_server(relay, server).assert_ok()
    relay.register(agent, capability, protocol="a2a")
    for endpoint in (server, agent):  # the relay itself sends only the first probe
        relay.wait_for_endpoint(endpoint, health="healthy")

    server.descriptions["refund"] = "Version 1."
    agent.card["defaultInputModes"] = ["image/png"]

    wait_until(lambda: mcp.list_tool_request_names(relay, server) == ["refund"], timeout=60)
    wait_until(lambda: relay.get(f"/a2a/{capability}{a2a.CARD_PATH}")["defaultInputModes"] == ["image/png"])
