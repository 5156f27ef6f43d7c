"""Quotas on endpoints, pending requests and registration changes."""

import json
import time

import pytest

from tests.support.environment import make_unique_name

CONFIG = "quotas: {endpoints: 4, pending_requests: 3, registration_changes_per_hour: 5}"
ONE_ENDPOINT_LIMIT = 5 + 3  # changes per hour: the quota, and the allowance of one endpoint


@pytest.fixture(scope="module")
def admin(module_deployment):
    return module_deployment.start_relay(config=CONFIG)


def post_registration(client, agent_id, *tags, **fields):
    return client.post("/api/register", agent_id=agent_id, capabilities=tags, url="http://127.0.0.1:1/", **fields)


def assert_quota_exceeded(response, quota_name):
    assert response.problem == (429, "quota_exceeded")
    assert f"quotas.{quota_name}=" in response["detail"]


def send_transition(client, agent_id, state):
    transition = {"state": state, "reason": "test", "since": time.time(), "trial_at": 0}
    client.post(f"/api/endpoints/{agent_id}/heartbeat", moves=[transition]).assert_ok()


@pytest.fixture
def exhausted_id(owner, capability):
    """The agent_id of an endpoint of `owner`, whose hourly changes are used up."""
    agent_id = make_unique_name("agent")
    for index in range(ONE_ENDPOINT_LIMIT):
        post_registration(owner, agent_id, capability, metadata={"index": index}).assert_ok()
    return agent_id


def test_endpoint_quota_refuses_only_new_endpoints_of_that_name(admin, owner, capability):
    agent_ids = [make_unique_name("agent") for _ in range(5)]
    for agent_id in agent_ids[:4]:
        post_registration(owner, agent_id, capability).assert_ok()
    assert_quota_exceeded(post_registration(owner, agent_ids[4], capability), "endpoints")
    assert_quota_exceeded(post_registration(admin.create_api_key(owner.name), agent_ids[4], capability), "endpoints")
    assert post_registration(owner, agent_ids[0], capability, weight=2).status == 200
    assert post_registration(admin.create_api_key(), agent_ids[4], capability).status == 200


def test_admin_api_key_is_exempt(admin):
    assert {
        post_registration(admin, make_unique_name("agent"), *(make_unique_name("tag") for _ in range(5))).status
        for _ in range(6)
    } == {200}


def test_rolling_restart_evicts_deregistered_endpoints_but_keeps_a_drained_one(
    module_deployment, admin, owner, capability
):
    post_registration(owner, drained_id := make_unique_name("agent"), capability).assert_ok()
    admin.patch(f"/api/endpoints/{drained_id}", drained=True).assert_ok()
    previous_id = drained_id
    for _ in range(10):
        post_registration(owner, agent_id := make_unique_name("agent"), capability).assert_ok()
        owner.post(f"/api/endpoints/{previous_id}/heartbeat", leaving=True).assert_ok()
        owner.delete(f"/api/endpoints/{previous_id}").assert_ok()
        previous_id = agent_id
    stored = module_deployment.execute_sql("SELECT agent_id FROM registry_endpoint WHERE owner = ?", owner.name)
    assert len(stored) == 4
    assert {"agent_id": drained_id} in stored


def test_pending_request_quota_refuses_the_whole_registration(admin, unauthorized_client):
    tags, refused_id = [make_unique_name("tag") for _ in range(4)], make_unique_name("agent")
    post_registration(unauthorized_client, make_unique_name("agent"), *tags[:3]).assert_ok()
    assert_quota_exceeded(post_registration(unauthorized_client, refused_id, tags[3]), "pending_requests")
    assert admin.get(f"/api/endpoints/{refused_id}").status == 404
    assert admin.reach(tags[3]).problem == (404, "unknown_capability")
    assert post_registration(unauthorized_client, refused_id, *tags[:3]).status == 200


def test_replacing_a_pending_tag_at_the_quota_is_allowed(unauthorized_client):
    agent_id, tags = make_unique_name("agent"), [make_unique_name("tag") for _ in range(4)]
    post_registration(unauthorized_client, agent_id, *tags[:3]).assert_ok()
    assert post_registration(unauthorized_client, agent_id, *tags[1:]).assert_ok()["pending_capabilities"] == sorted(
        tags[1:]
    )


def test_each_new_request_counts_as_a_change(unauthorized_client):
    agent_id = make_unique_name("agent")
    for _ in range(2):
        post_registration(unauthorized_client, agent_id, *(make_unique_name("tag") for _ in range(3))).assert_ok()
    assert_quota_exceeded(
        post_registration(unauthorized_client, agent_id, make_unique_name("tag")), "registration_changes_per_hour"
    )


def test_change_past_the_hourly_quota_is_refused_and_not_journalled(module_deployment, owner, capability, exhausted_id):
    journal = module_deployment.list_journal_entries(exhausted_id)
    assert_quota_exceeded(post_registration(owner, exhausted_id, capability), "registration_changes_per_hour")
    assert module_deployment.list_journal_entries(exhausted_id) == journal


def test_unchanged_registration_and_shutdown_are_never_refused(owner, capability, exhausted_id):
    assert post_registration(owner, exhausted_id, capability, metadata={"index": ONE_ENDPOINT_LIMIT - 1}).status == 200
    assert owner.post(f"/api/endpoints/{exhausted_id}/heartbeat", leaving=True).status == 200
    assert owner.delete(f"/api/endpoints/{exhausted_id}").status == 204


def test_toggling_leaving_counts_as_a_change(owner, exhausted_id):
    owner.post(f"/api/endpoints/{exhausted_id}/heartbeat", leaving=True).assert_ok()
    assert_quota_exceeded(owner.post(f"/api/endpoints/{exhausted_id}/heartbeat"), "registration_changes_per_hour")


def test_hourly_quota_resets(module_deployment, owner, capability, exhausted_id):
    sql = "UPDATE registry_registryusage SET window_started_at = '2020-01-01 00:00:00' WHERE owner = ?"
    module_deployment.execute_sql(sql, owner.name)
    assert post_registration(owner, exhausted_id, capability).status == 200


def test_reported_breaker_transitions_are_bounded_and_block_no_registration(module_deployment, owner, capability):
    post_registration(owner, agent_id := make_unique_name("agent"), capability).assert_ok()
    for state in ["open", "closed"] * (ONE_ENDPOINT_LIMIT + 4):
        send_transition(owner, agent_id, state)
    events = [
        row["event"] for row in module_deployment.list_journal_entries(agent_id) if row["event"].startswith("breaker")
    ]
    assert events == ["breaker_open", "breaker_closed"] * ONE_ENDPOINT_LIMIT
    assert post_registration(owner, agent_id, capability, weight=2).status == 200


def test_journal_records_only_the_changed_metadata_and_hashes_large_values(module_deployment, owner, capability):
    agent_id = make_unique_name("agent")
    for build, filler in ((1, "a"), (2, "a"), (2, "b")):
        post_registration(owner, agent_id, capability, metadata={"build": build, "filler": filler * 15_000}).assert_ok()
    sql = "SELECT CAST(changes AS TEXT) AS text FROM registry_journalentry WHERE subject = ? AND event = ? ORDER BY id"
    changes = [row["text"] for row in module_deployment.execute_sql(sql, agent_id, "registered")]
    assert len(changes) == 3
    assert max(map(len, changes)) < 600
    assert json.loads(changes[1]) == {"metadata": [{"build": 1}, {"build": 2}]}


def test_schema_version_list_is_bounded(owner, capability):
    response = post_registration(
        owner, make_unique_name("agent"), capability, schema_versions=list(map(str, range(101)))
    )
    assert response["field"] == "schema_versions"
