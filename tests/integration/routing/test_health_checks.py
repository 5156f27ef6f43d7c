"""Probes and heartbeats, and their effect on routing."""

import pytest

from routing import health_checks
from tests.support.polling import wait_until

UNHEALTHY_AFTER = 3


@pytest.fixture
def relay(deployment):
    relay = deployment.start_relay()
    relay.create_capability(name="echo")
    return relay


def make_unreachable(deployment, relay, agent):
    agent.health_status = 500
    for _ in range(UNHEALTHY_AFTER):
        deployment.run_health_checks(agent)
    assert relay.get_endpoint(agent)["health"] == "unreachable"


def collect_serving_ids(relay):
    return {relay.reach("echo").assert_ok()["agent_id"] for _ in range(6)}


def test_probe_sends_auth_token(relay, new_agent):
    relay.register(agent := new_agent(), "echo", health_check=True, auth_token="token")
    assert agent.probes[0]["Authorization"] == "Bearer token"


def test_unreachable_endpoint_gets_no_calls_until_it_passes_a_check(deployment, relay, new_agent):
    failing_agent, healthy_agent = new_agent(), new_agent()
    for agent in (failing_agent, healthy_agent):
        relay.register(agent, "echo", health_check=True)
    make_unreachable(deployment, relay, failing_agent)
    assert collect_serving_ids(relay) == {healthy_agent.id}
    failing_agent.health_status = 200
    deployment.run_health_checks(failing_agent)
    wait_until(lambda: relay.reach("echo")["agent_id"] == failing_agent.id)


def test_only_endpoint_is_tried_although_its_probes_time_out(deployment, relay, new_agent, monkeypatch):
    relay.register(agent := new_agent(), "echo", health_check=True)
    monkeypatch.setattr(health_checks, "MAX_PROBE_TIMEOUT_SECONDS", 0.05)
    agent.health_delay = 60
    for _ in range(UNHEALTHY_AFTER):
        deployment.run_health_checks(agent)
    assert relay.get_endpoint(agent)["health"] == "unreachable"
    relay.reach("echo").assert_ok()


def test_new_endpoint_is_last_resort_until_it_passes_a_check(relay, new_agent):
    healthy_agent, new_endpoint = new_agent(), new_agent(health_status=503)
    relay.register(healthy_agent, "echo", health_check=True)
    relay.post(
        "/api/register", agent_id=new_endpoint.id, capabilities=["echo"], health_check_url=new_endpoint.health_url
    )
    wait_until(lambda: new_endpoint.probes)  # no Celery runs, so this is the relay's own first probe
    assert collect_serving_ids(relay) == {healthy_agent.id}
    healthy_agent.stop()
    assert relay.reach("echo").assert_ok()["agent_id"] == new_endpoint.id


def test_hung_probes_delay_no_other_result(deployment, relay, new_agent, thread_pool, monkeypatch):
    *hung_agents, failing_agent = agents = [new_agent() for _ in range(9)]
    for agent in agents:
        relay.post("/api/register", agent_id=agent.id, capabilities=["echo"], health_check_url=agent.health_url)
    for agent in agents:
        relay.wait_for_endpoint(agent, health="healthy")
    monkeypatch.setattr(health_checks, "MIN_PROBE_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(health_checks, "MAX_PROBE_TIMEOUT_SECONDS", 60)
    for agent in hung_agents:
        agent.health_delay = 60
    failing_agent.health_status = 500
    checks = thread_pool.submit(deployment.run_health_checks, *agents)
    sql = "SELECT agent_id FROM registry_endpoint WHERE failed_checks > 0"
    assert wait_until(lambda: deployment.execute_sql(sql)) == [{"agent_id": failing_agent.id}]
    wait_until(lambda: all(len(agent.probes) == 2 for agent in hung_agents))
    assert not checks.done()
    for agent in hung_agents:
        agent.stop()
    checks.result()


def test_endpoint_without_health_check_url_is_checked_by_heartbeats(deployment, relay, new_agent):
    relay.register(agent := new_agent(), "echo")
    heartbeat_path = f"/api/endpoints/{agent.id}/heartbeat"
    relay.post(heartbeat_path).assert_ok()
    assert relay.get_endpoint(agent)["health"] == "healthy"

    deployment.execute_sql("UPDATE registry_endpoint SET heartbeat_at = '2019-01-01 00:00:00'")
    for _ in range(UNHEALTHY_AFTER):
        deployment.run_health_checks(agent)
    assert relay.get_endpoint(agent)["health"] == "unreachable"

    relay.post(heartbeat_path).assert_ok()
    assert relay.get_endpoint(agent)["health"] == "healthy"


def test_edits_do_not_restore_unreachable_endpoint_on_any_relay(deployment, relay, new_agent):
    other_relay = deployment.start_relay()
    failing_agent, healthy_agent = new_agent(), new_agent()
    relay.register(failing_agent, "echo", health_check=True)
    make_unreachable(deployment, relay, failing_agent)
    relay.register(healthy_agent, "echo", health_check=True)
    relay.patch(f"/api/endpoints/{failing_agent.id}", weight=100).assert_ok()
    registration = {"capabilities": ["echo"], "health_check_url": failing_agent.health_url, "weight": 9}
    other_relay.post("/api/register", agent_id=failing_agent.id, **registration).assert_ok()
    assert collect_serving_ids(relay) == {healthy_agent.id}
    assert collect_serving_ids(other_relay) == {healthy_agent.id}


def test_deregistration_reaches_other_relays(deployment, relay, new_agent):
    relay.register(agent := new_agent(), "echo")
    other_relay = deployment.start_relay()
    other_relay.reach("echo").assert_ok()
    relay.delete(f"/api/endpoints/{agent.id}").assert_ok()
    wait_until(lambda: other_relay.reach("echo").status == 503)


def test_deregistered_endpoint_is_not_probed(deployment, relay, new_agent):
    relay.register(agent := new_agent(), "echo", health_check=True)
    relay.delete(f"/api/endpoints/{agent.id}").assert_ok()
    deployment.run_health_checks(agent)
    assert len(agent.probes) == 1
