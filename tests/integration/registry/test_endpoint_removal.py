"""Retirement, deletion and removal of endpoints."""

from datetime import UTC, datetime, timedelta

import pytest

from agent_reach import AgentEndpoint, Client
from registry.models import Endpoint, Settings
from tests.support.clients.page_client import read_text
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until


def delete_in_admin(operator, agent):
    endpoint = Endpoint.objects.get(agent_id=agent.id)
    assert operator.submit_form(f"/admin/registry/endpoint/{endpoint.pk}/delete/", post="yes").status == 302


def submit_action(operator, agent_id, action):
    response = operator.open_form(f"/endpoints/{agent_id}/", f"/endpoints/{agent_id}/{action}/").submit()
    assert response.status == 302


@pytest.mark.parametrize(("call_status", "is_retired"), [(200, False), (500, True)])
def test_unreachable_endpoint_is_retired_only_if_no_call_succeeds(
    shared_deployment, admin, caller, capability, new_agent, call_status, is_retired
):
    admin.register(agent := new_agent(status=call_status), capability, health_check=True)
    agent.health_status = 503
    for _ in range(Settings.load_current().health_check.unhealthy_after):
        shared_deployment.run_health_checks(agent)
    assert admin.get_endpoint(agent)["health"] == "unreachable"
    caller.reach(capability)
    assert agent.calls

    endpoints = Endpoint.objects.filter(agent_id=agent.id)
    endpoints.update(health_since=datetime.now(UTC) - timedelta(hours=2))
    probe_count = len(agent.probes)
    shared_deployment.run_health_checks(agent)
    assert len(agent.probes) == probe_count + 1
    assert endpoints.get().health == "unreachable"
    assert admin.get(f"/api/endpoints/{agent.id}").status == (404 if is_retired else 200)


def test_drained_endpoint_deleted_in_admin_returns_drained(admin, operator, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability)
    admin.patch(f"/api/endpoints/{agent.id}", drained=True).assert_ok()
    delete_in_admin(operator, agent)
    owner.register(agent, capability)
    assert admin.reach(capability).problem == (503, "no_endpoint")
    assert admin.get_endpoint(agent)["drained"] is True


def test_resumed_endpoint_deleted_in_admin_returns_undrained(admin, operator, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability)
    admin.patch(f"/api/endpoints/{agent.id}", drained=True).assert_ok()
    delete_in_admin(operator, agent)
    owner.register(agent, capability)
    admin.patch(f"/api/endpoints/{agent.id}", drained=False).assert_ok()
    delete_in_admin(operator, agent)
    owner.register(agent, capability)
    assert admin.reach(capability).status == 200


def test_deleted_agent_id_is_free_and_undrained_for_another_api_key(admin, operator, owner, pool):
    capability, agent = pool({})
    admin.patch(f"/api/endpoints/{agent.id}", drained=True).assert_ok()
    delete_in_admin(operator, agent)
    owner.register(agent, capability)
    assert admin.reach(capability).status == 200


def test_removed_endpoint_deleted_in_admin_returns_drained(admin, operator, pool):
    capability, agent = pool({})
    submit_action(operator, agent.id, "remove")
    delete_in_admin(operator, agent)
    admin.register(agent, capability)
    assert admin.get_endpoint(agent)["drained"] is True


def test_removed_endpoint_cannot_register(admin, operator, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability)
    submit_action(operator, agent.id, "remove")
    response = owner.post("/api/register", agent_id=agent.id, capabilities=[capability], url=agent.url)
    assert response.problem == (403, "forbidden")
    assert "An operator removed" in response["detail"]
    assert admin.reach(capability).problem == (503, "no_endpoint")


def test_console_search_finds_a_removed_endpoint(operator, pool):
    _, agent = pool({})
    submit_action(operator, agent.id, "remove")
    operator.get("/")  # consumes the confirmation message, which names the endpoint
    assert f'href="/endpoints/{agent.id}/"'.encode() in operator.get(f"/?q={agent.id}").data
    assert "Restore" in read_text(operator.get(f"/endpoints/{agent.id}/"))


def test_restored_endpoint_with_no_heartbeats_serves_at_once(admin, operator, pool):
    capability, agent = pool({})
    submit_action(operator, agent.id, "remove")
    submit_action(operator, agent.id, "restore")
    assert wait_until(lambda: admin.reach(capability).json().get("agent_id")) == agent.id


def test_admin_actions_remove_and_restore(admin, operator, pool):
    _, agent = pool({})
    endpoint = Endpoint.objects.get(agent_id=agent.id)
    for action, expected_status in (("remove_selected", 404), ("restore_selected", 200)):
        operator.submit_form("/admin/registry/endpoint/", action=action, index=0, _selected_action=endpoint.pk)
        assert admin.get(f"/api/endpoints/{agent.id}").status == expected_status


def test_client_library_logs_the_removal_and_returns_once_restored(
    admin, operator, owner, capability, caplog, monkeypatch
):
    monkeypatch.setattr("agent_reach.provider.registration.REJECTION_BACKOFF_SECONDS", 0.05)
    endpoint = AgentEndpoint(make_unique_name("agent"), [capability])
    with Client(admin.url, owner.api_key).register(endpoint, handler=lambda _: "served").wait_ready():
        submit_action(operator, endpoint.agent_id, "remove")
        wait_until(lambda: "An operator removed" in caplog.text)
        assert admin.reach(capability).problem == (503, "no_endpoint")
        submit_action(operator, endpoint.agent_id, "restore")
        assert wait_until(lambda: admin.reach(capability).json().get("result")) == "served"
