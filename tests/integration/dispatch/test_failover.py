"""How real HTTP failures become delivery states and errors. tests/unit/dispatch has the failover rules."""

import socket

import pytest

from routing.dispatcher import RETRY_BUDGET_WARNING
from tests.support.stubs.stub_agent import abort_connection

DECLINING = {"status": 503, "headers": {"Reach-Delivered": "no"}}
DELIVERED_FAILURES = {
    "500": ({"status": 500}, "yes"),
    "429": ({"status": 429}, "yes"),
    "404": ({"status": 404}, "yes"),
    "504": ({"status": 504}, "unknown"),
    "reset": ({"handler": abort_connection}, "unknown"),
}


def test_refused_and_declined_calls_fail_over(caller, pool):
    capability, stopped_agent, declining_agent, healthy_agent = pool({}, DECLINING, {}, policy={"max_attempts": 1})
    stopped_agent.stop()
    response = caller.reach(capability).assert_ok()
    assert response["agent_id"] == healthy_agent.id
    assert response["attempts"] == 3
    assert len(declining_agent.calls) == 1


def test_undelivered_call_reports_reason_of_each_endpoint(caller, pool):
    capability, stopped_agent, declining_agent = pool({}, DECLINING)
    stopped_agent.stop()
    response = caller.reach(capability)
    assert response.problem == (503, "no_endpoint")
    assert response["delivered"] == "no"
    assert response["passed_over"].keys() == {stopped_agent.id, declining_agent.id}
    assert "refused" in response["passed_over"][stopped_agent.id]
    assert "503" in response["passed_over"][declining_agent.id]


def test_connect_timeout_leaves_time_to_fail_over(admin, caller, capability, new_agent):
    # The listener's backlog is full, so a further connection gets no response.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        admin.post("/api/register", agent_id=capability, capabilities=[capability], url=url, weight=9).assert_ok()
        admin.register(new_agent(), capability)
        assert caller.reach(capability, timeout_ms=2000).assert_ok()["attempts"] == 2


@pytest.mark.parametrize(("agent_options", "delivered"), DELIVERED_FAILURES.values(), ids=DELIVERED_FAILURES)
def test_non_idempotent_call_is_not_retried(caller, pool, agent_options, delivered):
    capability, _, healthy_agent = pool(agent_options, {})
    response = caller.reach(capability)
    assert response.problem == (502, "upstream_error")
    assert response["delivered"] == delivered
    assert healthy_agent.calls == []


@pytest.mark.parametrize("failure", DELIVERED_FAILURES)
def test_idempotent_call_is_retried_with_same_call_id(caller, pool, failure):
    capability, failing_agent, healthy_agent = pool(DELIVERED_FAILURES[failure][0], {}, idempotent=True)
    assert caller.reach(capability).assert_ok()["attempts"] == 2
    assert failing_agent.calls[0].headers["Reach-Call-Id"] == healthy_agent.calls[0].headers["Reach-Call-Id"]


@pytest.mark.parametrize(("idempotent", "expected_attempts"), [(True, 2), (False, 1)])
def test_request_overrides_idempotency_of_capability(caller, pool, idempotent, expected_attempts):
    capability, *_ = pool({"status": 500}, {}, idempotent=not idempotent)
    assert caller.reach(capability, idempotent=idempotent)["attempts"] == expected_attempts


def test_error_mentions_exhausted_retry_budget(caller, pool, monkeypatch):
    monkeypatch.setattr("agent_reach.dispatch.retry_budget.MIN_RETRIES", 0)
    capability, *_ = pool({"status": 500}, {}, idempotent=True)
    assert RETRY_BUDGET_WARNING in caller.reach(capability)["detail"]


def test_retry_after_of_agent_is_forwarded_and_enforced(caller, pool):
    capability, agent = pool({"status": 429, "headers": {"Retry-After": "60"}})
    assert caller.reach(capability).headers["Retry-After"] == "60"
    response = caller.reach(capability, timeout_ms=30_000)
    assert response.problem == (429, "rate_limited")
    assert response["delivered"] == "no"
    assert len(agent.calls) == 1


def test_response_before_end_of_request_body_is_read(admin, caller, capability, thread_pool):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        admin.post("/api/register", agent_id=capability, capabilities=[capability], url=url).assert_ok()
        future = thread_pool.submit(caller.reach, capability, "x" * 15_000_000)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
            assert future.result()["upstream_status"] == 413


@pytest.mark.parametrize(("policy", "expected_attempts"), [({}, 4), ({"max_attempts": 2}, 2)], ids=str)
def test_max_attempts_of_capability_overrides_channel_retries(deployment, new_agent, policy, expected_attempts):
    relay = deployment.start_relay(config="channels: [{type: http, name: http, retries: 3}]")
    capability = relay.create_capability(idempotent=True, policy={"retry_backoff": {"base_ms": 0}, **policy})
    relay.register(new_agent(status=500), capability)
    assert relay.reach(capability)["attempts"] == expected_attempts
