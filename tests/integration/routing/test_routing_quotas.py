"""Quotas on logged refusals, stored idempotent results and sessions."""

import pytest

from tests.support.idempotency import wait_for_stored_responses

CONFIG = "quotas: {idempotent_results_mib: 1, new_sessions_per_day: 2, logged_refusals_per_hour: 3}"
LARGE_TEXT = "word " * 120_000


@pytest.fixture
def relay(deployment):
    return deployment.start_relay(config=CONFIG)


@pytest.fixture
def client(relay):
    return relay.create_api_key(reaches=["*"])


@pytest.fixture
def agent(relay, new_agent):
    relay.register(agent := new_agent(), relay.create_capability(name="echo"))
    return agent


@pytest.fixture
def full_result_quota(deployment, client, agent):
    for idempotency_key in ("first", "second"):
        send_large_call(client, idempotency_key).assert_ok()
    wait_for_stored_responses(deployment, client.name)


def send_large_call(client, idempotency_key):
    return client.reach("echo", LARGE_TEXT, {"Idempotency-Key": idempotency_key})


def test_logged_refusals_are_limited_per_api_key_name(deployment, relay, agent):
    unauthorized_client = relay.create_api_key()
    for _ in range(10):
        assert unauthorized_client.reach("echo").status == 403
    deployment.wait_for_call_log_entry(relay.create_api_key().reach("echo"))
    sql = "SELECT id FROM routing_calllogentry WHERE caller = ?"
    assert len(deployment.execute_sql(sql, unauthorized_client.name)) == 3


def test_new_idempotency_key_is_refused_past_result_quota(client, agent, full_result_quota):
    response = send_large_call(client, "third")
    assert response.problem == (429, "quota_exceeded")
    assert response["delivered"] == "no"
    assert len(agent.calls) == 2


def test_replays_and_plain_calls_work_past_result_quota(client, full_result_quota):
    assert send_large_call(client, "first").headers["Idempotent-Replayed"] == "true"
    client.reach("echo").assert_ok()


def test_result_usage_expires_after_a_day(deployment, client, full_result_quota):
    deployment.execute_sql("UPDATE routing_usagecounter SET bucket = bucket - 25 WHERE owner = ?", client.name)
    send_large_call(client, "third").assert_ok()


def test_new_sessions_are_limited_and_existing_sessions_continue(client, agent):
    statuses = [client.reach("echo", session=session).status for session in "abcabc"]
    assert statuses == [200, 200, 429] * 2
