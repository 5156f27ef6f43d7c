"""The URLs in an agent card pass the SSRF check. The denied address is a loopback server that the test starts."""

import pytest

from tests.support.protocols import a2a


@pytest.fixture
def relay(deployment):
    return deployment.start_relay(config="deny_networks: [127.0.0.2/32]")


@pytest.fixture
def denied_server(new_agent):
    return new_agent(host="127.0.0.2")


def test_denied_card_url_or_interface_url_is_rejected(relay, denied_server, new_a2a_agent):
    agent = new_a2a_agent(supportedInterfaces=[{"url": denied_server.url, "protocolBinding": "JSONRPC"}])
    for url in (agent.url, denied_server.url):
        response = relay.post("/api/register", agent_id=agent.id, protocol="a2a", url=url, capabilities=["filing"])
        assert response["field"] == "url"
        assert "denied network" in response["detail"]
    assert denied_server.calls == []


def test_interface_at_a_second_origin_is_ignored(relay, denied_server, new_a2a_agent):
    agent = new_a2a_agent()
    agent.card["supportedInterfaces"].append(agent.interface | {"url": denied_server.url, "protocolVersion": "0.3"})
    relay.register(agent, capability := relay.create_capability(), protocol="a2a")
    a2a.send_rpc(relay, capability, "message/send", a2a.build_v03_message_params()).assert_ok()
    assert agent.methods == ["SendMessage"]
    assert denied_server.calls == []
