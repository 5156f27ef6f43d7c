"""How the relay stores, shares and reports breaker state. tests/unit/dispatch has the breaker's rules."""

from datetime import datetime

import pytest

from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import respond_from_payload

SHORT_OPEN_STATE = {"circuit_breaker": {"open_state_seconds": 0.05}}
LONG_OPEN_STATE = {"circuit_breaker": {"open_state_seconds": 600}}


def trip_breaker(caller, capability):
    for _ in range(5):
        assert caller.reach(capability, {"status": 500}).problem == (502, "upstream_error")


@pytest.fixture
def tripped_pool(caller, pool):
    capability, agent = pool({"handler": respond_from_payload}, policy=LONG_OPEN_STATE)
    trip_breaker(caller, capability)
    return capability, agent


def test_open_breaker_is_reported_as_skip_reason(admin, caller, tripped_pool):
    capability, agent = tripped_pool
    expected_reason = SkipReason(SkipCode.BREAKER_OPEN, admin.get_endpoint(agent)["breaker_reason"])
    assert caller.reach(capability)["passed_over"] == {agent.id: str(expected_reason)}


def test_endpoint_shows_when_open_breaker_will_be_probed(admin, tripped_pool):
    endpoint = admin.get_endpoint(tripped_pool[1])
    duration = datetime.fromisoformat(endpoint["breaker_trial_at"]) - datetime.fromisoformat(endpoint["breaker_since"])
    assert endpoint["breaker"] == "open"
    assert round(duration.total_seconds()) == 600


def test_registration_at_same_url_keeps_breaker_open(admin, caller, tripped_pool):
    capability, agent = tripped_pool
    admin.register(agent, capability, instance_id="restarted")
    assert caller.reach(capability).problem == (503, "no_endpoint")


def test_registration_at_new_url_allows_probe(admin, caller, tripped_pool, new_agent):
    capability, agent = tripped_pool
    admin.post("/api/register", agent_id=agent.id, capabilities=[capability], url=new_agent().url).assert_ok()
    assert admin.get_endpoint(agent)["breaker"] == "half_open"
    caller.reach(capability).assert_ok()
    assert admin.get_endpoint(agent)["breaker"] == "closed"


def test_each_transition_is_journaled_with_its_reason(shared_deployment, admin, caller, pool):
    capability, agent = pool({"handler": respond_from_payload}, policy=SHORT_OPEN_STATE)
    trip_breaker(caller, capability)
    admin.wait_for_endpoint(agent, breaker="half_open")
    caller.reach(capability).assert_ok()
    assert admin.get_endpoint(agent)["breaker"] == "closed"
    assert [(entry["event"], entry["reason"]) for entry in shared_deployment.list_journal_entries(agent.id)[-3:]] == [
        ("breaker_open", "5 consecutive failures"),
        ("breaker_half_open", "open_state_seconds elapsed; one probe call is allowed"),
        ("breaker_closed", "the probe call succeeded"),
    ]


@pytest.mark.parametrize(
    ("status", "expected_state"),
    [(401, "open"), (404, "open"), (405, "open"), (429, "open"), (400, "closed"), (422, "closed")],
)
def test_only_endpoint_faults_trip_breaker(admin, caller, pool, status, expected_state):
    capability, agent = pool({"status": status})
    for _ in range(5):
        caller.reach(capability)
    assert admin.get_endpoint(agent)["breaker"] == expected_state


def test_early_disconnects_do_not_trip_breaker(admin, caller, pool):
    capability, agent = pool({"delay": 60})
    requests = [caller.abandon_call(capability, agent) for _ in range(5)]
    wait_until(lambda: all(request.cancelled for request in requests))
    assert admin.get_endpoint(agent)["breaker"] == "closed"


def test_failures_of_one_api_key_do_not_trip_breaker(admin, caller, pool):
    capability, agent = pool({"handler": respond_from_payload})
    caller.reach(capability).assert_ok()
    trip_breaker(admin.create_api_key(reaches=["*"]), capability)
    assert admin.get_endpoint(agent)["breaker"] == "closed"


def test_deregistration_and_passing_health_check_keep_breaker_open(admin, caller, capability, new_agent):
    agent = new_agent(status=500)
    admin.register(agent, capability, health_check=True)
    trip_breaker(caller, capability)
    admin.delete(f"/api/endpoints/{agent.id}").assert_ok()
    admin.register(agent, capability, health_check=True)
    assert admin.get_endpoint(agent)["breaker"] == "open"
    assert caller.reach(capability).problem == (503, "no_endpoint")


def test_other_relay_follows_open_breaker(deployment, new_agent):
    relay, other_relay = deployment.start_relay(), deployment.start_relay()
    capability, agent = relay.create_capability(policy=LONG_OPEN_STATE), new_agent(status=500)
    relay.register(agent, capability)
    trip_breaker(relay, capability)
    other_relay.wait_for_endpoint(agent, breaker="open")
    assert other_relay.reach(capability).problem == (503, "no_endpoint")
    assert len(agent.calls) == 5
