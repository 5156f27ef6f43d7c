"""`deny_networks` applies to registrations, to resolved addresses, and to connections that are already open."""

import pytest

from registry.actions.apply_config import apply_file
from tests.support.polling import wait_until


@pytest.fixture
def relay(deployment):
    relay = deployment.start_relay()
    relay.create_capability(name="echo")
    return relay


def deny_loopback(deployment):
    apply_file(deployment.write_config("deny_networks: [127.0.0.0/8, '::1']"))
    deployment.sync_journal()


def test_denied_literal_address_is_refused_at_registration(deployment, relay, new_agent):
    deny_loopback(deployment)
    response = relay.post("/api/register", agent_id="literal", capabilities=["echo"], url=new_agent().url)
    assert response["field"] == "url"
    assert "127.0.0.0/8" in response["detail"]


def test_name_that_resolves_to_denied_address_gets_no_call_or_probe(deployment, relay, new_agent):
    deny_loopback(deployment)
    agent = new_agent()
    health_check_url = f"http://localhost:{agent.port}/healthz"
    relay.post("/api/register", agent_id="named", capabilities=["echo"], health_check_url=health_check_url).assert_ok()
    assert "denied network" in relay.reach("echo")["passed_over"]["named"]
    wait_until(lambda: relay.get("/api/endpoints/named")["checked_at"])
    assert agent.calls == []
    assert agent.probes == []


def test_pooled_connection_does_not_bypass_new_deny_list(deployment, relay, new_agent):
    relay.register(agent := new_agent(), "echo")
    relay.reach("echo").assert_ok()
    deny_loopback(deployment)
    assert "denied network" in relay.reach("echo")["passed_over"][agent.id]
    assert len(agent.calls) == 1
