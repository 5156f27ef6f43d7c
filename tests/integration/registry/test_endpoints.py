"""Registration, ownership and operator settings of endpoints."""

from datetime import timedelta

import pytest
from django.utils import timezone

from agent_reach.dispatch.skip_reasons import SkipCode
from registry.actions.health import RETIRE_AFTER
from registry.models import Endpoint, JournalEntry
from tests.support.clients.capability_requests import UNUSED_URL, register_tags
from tests.support.polling import run_concurrently, wait_until
from tests.support.stubs.stub_agent import RequestBarrier


def test_registration_replaces_the_reported_fields(admin, owner, caller, capability, new_agent):
    other_capability, agent = admin.create_capability(), new_agent()
    owner.register(agent, capability, weight=5, metadata={"dc": "a"})
    owner.register(agent, other_capability)
    endpoint = owner.get_endpoint(agent)
    assert endpoint["capabilities"] == [other_capability]
    assert endpoint["weight"] == 1
    assert endpoint["metadata"] == {}
    assert endpoint["health"] == "unknown"
    assert endpoint["breaker"] == "closed"
    assert endpoint["drained"] is False
    assert caller.reach(capability).problem == (503, "no_endpoint")


def test_url_defaults_to_reach_at_the_origin_of_the_health_check_url(owner, capability, new_agent):
    owner.register(agent := new_agent(), capability, health_check=True)
    assert owner.get_endpoint(agent)["url"] == agent.url


@pytest.mark.parametrize(("method", "suffix"), [("GET", ""), ("DELETE", ""), ("POST", "/heartbeat")])
def test_endpoint_is_forbidden_to_another_api_key(owner, unauthorized_client, capability, method, suffix):
    agent_id = register_tags(owner, capability)
    assert unauthorized_client.request(method, f"/api/endpoints/{agent_id}{suffix}").problem == (403, "forbidden")


def test_owner_cannot_change_operator_settings(owner, capability):
    assert owner.patch(f"/api/endpoints/{register_tags(owner, capability)}").problem == (403, "forbidden")


def test_listing_has_only_own_endpoints(owner, unauthorized_client, capability):
    agent_id = register_tags(owner, capability)
    assert [row["agent_id"] for row in owner.get("/api/endpoints")["results"]] == [agent_id]
    assert unauthorized_client.get("/api/endpoints")["results"] == []


def test_deregistered_endpoint_is_not_found(owner, capability):
    path = f"/api/endpoints/{register_tags(owner, capability)}"
    assert owner.delete(path).status == 204
    assert owner.get(path).problem == (404, "not_found")


def test_agent_id_stays_reserved_after_deregistration(owner, unauthorized_client, capability):
    agent_id = register_tags(owner, capability)
    owner.delete(f"/api/endpoints/{agent_id}").assert_ok()
    response = unauthorized_client.post("/api/register", agent_id=agent_id, capabilities=[capability], url=UNUSED_URL)
    assert response.problem == (403, "forbidden")
    assert "delete the endpoint in admin" in response["detail"]


def test_replaced_instance_cannot_deregister_or_send_heartbeats(owner, capability, new_agent):
    agent = new_agent()
    owner.register(agent, capability, instance_id="old")
    owner.register(agent, capability, instance_id="new")
    path = f"/api/endpoints/{agent.id}"
    assert owner.delete(f"{path}?instance_id=old").problem == (403, "forbidden")
    assert owner.post(f"{path}/heartbeat", instance_id="old", leaving=True).problem == (403, "forbidden")
    assert owner.delete(f"{path}?instance_id=new").status == 204


def test_drained_endpoint_gets_no_calls_until_resumed(admin, caller, pool):
    capability, agent = pool({})
    assert admin.patch(f"/api/endpoints/{agent.id}", drained=True).assert_ok()["drained"] is True
    assert caller.reach(capability)["passed_over"] == {agent.id: SkipCode.DRAINED.value}
    admin.patch(f"/api/endpoints/{agent.id}", drained=False).assert_ok()
    assert caller.reach(capability).status == 200


def test_leaving_endpoint_gets_no_calls(admin, caller, pool):
    capability, agent = pool({})
    admin.post(f"/api/endpoints/{agent.id}/heartbeat", leaving=True).assert_ok()
    assert caller.reach(capability)["passed_over"] == {agent.id: SkipCode.LEAVING.value}


def test_call_in_flight_finishes_when_its_endpoint_deregisters(admin, caller, pool):
    capability, agent = pool({"barrier": RequestBarrier()})
    with caller.start_call(capability) as call:
        wait_until(lambda: agent.calls)
        admin.delete(f"/api/endpoints/{agent.id}").assert_ok()
        assert caller.reach(capability).problem == (503, "no_endpoint")
        agent.barrier.release()
        assert call.status == 200


def test_drain_persists_after_retirement(shared_deployment, admin, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability, health_check=True)
    admin.patch(f"/api/endpoints/{agent.id}", drained=True).assert_ok()
    agent.health_status = 503
    unreachable_since = timezone.now() - RETIRE_AFTER - timedelta(minutes=1)
    Endpoint.objects.filter(agent_id=agent.id).update(health="unreachable", health_since=unreachable_since)
    shared_deployment.run_health_checks(agent)
    assert owner.get(f"/api/endpoints/{agent.id}").status == 404
    assert shared_deployment.list_journal_entries(agent.id)[-1]["event"] == "retired"

    agent.health_status = 200
    owner.register(agent, capability, health_check=True)
    assert owner.get_endpoint(agent)["drained"] is True


def test_operator_weight_persists_after_deregistration_until_cleared(admin, owner, capability, new_agent):
    owner.register(agent := new_agent(), capability, weight=2)
    admin.patch(f"/api/endpoints/{agent.id}", weight=7).assert_ok()
    owner.delete(f"/api/endpoints/{agent.id}").assert_ok()
    owner.register(agent, capability, weight=3)
    assert owner.get_endpoint(agent)["weight"] == 7
    assert admin.patch(f"/api/endpoints/{agent.id}", weight=None)["weight"] == 3


def test_auth_token_is_never_stored_or_returned_as_plaintext(shared_deployment, admin, capability, new_agent):
    admin.register(agent := new_agent(), capability, auth_token="very-private")
    assert "very-private" not in str(Endpoint.objects.values().get(agent_id=agent.id))
    assert "very-private" not in str(shared_deployment.list_journal_entries(agent.id))
    assert "very-private" not in str(admin.get_endpoint(agent))


def test_each_change_of_auth_token_is_journalled(admin, capability, new_agent):
    agent = new_agent()
    for auth_token in ("first", "second", None):
        admin.register(agent, capability, auth_token=auth_token)
    entries = JournalEntry.objects.filter(subject=agent.id, event="registered").order_by("id")
    changes = [entry.changes["auth_token"] for entry in entries]
    assert changes == [[None, "(hidden)"], ["(hidden)", "(hidden)"], ["(hidden)", None]]


def test_identical_registration_is_not_journalled(shared_deployment, admin, capability, new_agent):
    admin.register(agent := new_agent(), capability, auth_token="t", metadata={"a": [1]})
    entries = shared_deployment.list_journal_entries(agent.id)
    admin.register(agent, capability, auth_token="t", metadata={"a": [1]})
    assert shared_deployment.list_journal_entries(agent.id) == entries


def test_concurrent_registrations_all_take_effect(owner, caller, capability, new_agent):
    agents = [new_agent() for _ in range(20)]
    run_concurrently(len(agents), lambda index: owner.register(agents[index], capability))
    assert {caller.reach(capability)["agent_id"] for _ in range(40)} == {agent.id for agent in agents}
