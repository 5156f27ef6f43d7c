"""Deadlines and hedging over HTTP. tests/unit/dispatch has the exact timing rules."""

import pytest

from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import count_calls


def get_remaining_ms(agent):
    return int(agent.calls[0].headers["Reach-Timeout-Ms"])


def test_deadline_closes_request_with_unknown_delivery(caller, pool):
    capability, *agents = pool({"delay": 60}, {"delay": 60})
    response = caller.reach(capability, timeout_ms=1000)
    assert response.problem == (504, "timeout")
    assert response["delivered"] == "unknown"
    wait_until(lambda: agents[0].calls and agents[0].calls[0].cancelled)
    assert count_calls(*agents) == 1


def test_retry_gets_remaining_deadline(caller, pool):
    capability, first_agent, second_agent = pool({"status": 500, "delay": 0.05}, {}, idempotent=True)
    caller.reach(capability, timeout_ms=25_000).assert_ok()
    assert get_remaining_ms(second_agent) + 49 <= get_remaining_ms(first_agent) <= 25_000


def test_hedge_wins_and_slow_attempt_is_closed(shared_deployment, caller, pool):
    policy = {"balancer": "weighted", "timeout": {"base_timeout_ms": 100, "dynamic_enabled": False}}
    capability, hung_agent, healthy_agent = pool({}, {}, idempotent=True, policy=policy)
    for _ in range(24):
        caller.reach(capability, idempotent=False).assert_ok()
    hung_agent.delay = 60
    response = caller.reach(capability).assert_ok()
    assert response["agent_id"] == healthy_agent.id
    assert response["latency_ms"] >= 95
    slow_attempt, hedge = shared_deployment.wait_for_call_log_entry(response)["attempts"]
    assert slow_attempt["slow"]
    assert hedge["slow"] == (hedge["latency_ms"] > hedge["timeout_ms"])
    wait_until(lambda: hung_agent.in_flight_count == 0)


@pytest.mark.parametrize(("priority", "deadline_ms"), [("high", 50_000), ("normal", 120_000)])
def test_priority_has_its_own_deadline(caller, pool, priority, deadline_ms):
    capability, agent = pool({}, policy={"priorities": {"high": {"deadline_ms": 50_000}}})
    caller.reach(capability, priority=priority).assert_ok()
    assert deadline_ms - 30_000 < get_remaining_ms(agent) <= deadline_ms


def test_parent_deadline_and_hop_count_are_propagated(caller, pool):
    capability, agent = pool({})
    caller.reach(capability, headers={"Reach-Hops": "15", "Reach-Timeout-Ms": "20000"}, timeout_ms=50_000).assert_ok()
    assert agent.calls[0].headers["Reach-Hops"] == "16"
    assert get_remaining_ms(agent) <= 20_000


@pytest.mark.parametrize(
    ("headers", "expected_problem", "expected_field"),
    [
        ({"Reach-Hops": "16"}, (508, "too_many_hops"), None),
        ({"Reach-Timeout-Ms": "0"}, (504, "timeout"), None),
        ({"Reach-Hops": "-1"}, (400, "invalid_request"), "Reach-Hops"),
    ],
)
def test_call_with_unusable_parent_headers_is_not_sent(caller, pool, headers, expected_problem, expected_field):
    capability, agent = pool({})
    response = caller.reach(capability, headers=headers)
    assert response.problem == expected_problem
    assert response["delivered"] == "no"
    assert response.json().get("field") == expected_field
    assert agent.calls == []
