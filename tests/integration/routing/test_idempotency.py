"""The Idempotency-Key header."""

import pytest

from tests.support.idempotency import wait_for_replay, wait_for_stored_responses
from tests.support.stubs.stub_agent import RequestBarrier

HEADERS = {"Idempotency-Key": "order-1"}


@pytest.fixture
def send_first_call(shared_deployment, caller):
    def send_call(capability, payload=None):
        response = caller.reach(capability, payload, HEADERS)
        wait_for_stored_responses(shared_deployment, caller.name)
        return response

    return send_call


@pytest.mark.parametrize("status", [200, 422, 500])
def test_any_response_is_replayed_for_the_api_key_name(admin, caller, pool, send_first_call, status):
    capability, agent = pool({"status": status})
    response = send_first_call(capability, {"a": 1})
    replay = admin.create_api_key(caller.name, reaches=["*"]).reach(capability, {"a": 1}, HEADERS)
    assert replay.status == response.status
    assert replay.data == response.data
    assert replay.headers["Content-Type"] == response.headers["Content-Type"]
    assert replay.headers["Idempotent-Replayed"] == "true"
    assert len(agent.calls) == 1


def test_different_payload_is_a_mismatch(caller, pool, send_first_call):
    capability, _ = pool({})
    send_first_call(capability, {"a": 1}).assert_ok()
    assert caller.reach(capability, {"a": 2}, HEADERS).problem == (422, "idempotency_mismatch")


def test_different_capability_is_a_mismatch(caller, pool, send_first_call):
    (capability, _), (other_capability, _) = pool({}), pool({})
    send_first_call(capability).assert_ok()
    assert caller.reach(other_capability, headers=HEADERS).problem == (422, "idempotency_mismatch")


def test_whitespace_in_payload_is_ignored(caller, pool, send_first_call):
    capability, agent = pool({})
    send_first_call(capability, {"a": 1}).assert_ok()
    body = b'{"capability": "%s", "payload": {\n"a":1 }}' % capability.encode()
    caller.request("POST", "/api/reach", body, HEADERS).assert_ok()
    assert len(agent.calls) == 1


def test_idempotency_key_is_scoped_to_api_key_name(admin, pool, send_first_call):
    capability, agent = pool({})
    send_first_call(capability, {"a": 1}).assert_ok()
    admin.create_api_key(reaches=["*"]).reach(capability, {"a": 2}, HEADERS).assert_ok()
    assert len(agent.calls) == 2


def test_record_is_stored_before_call_is_sent(shared_deployment, caller, pool):
    capability, agent = pool({"barrier": RequestBarrier()})
    caller.abandon_call(capability, agent, headers=HEADERS)
    sql = "SELECT status FROM routing_idempotencyrecord WHERE owner = ?"
    assert shared_deployment.execute_sql(sql, caller.name) == [{"status": None}]
    assert caller.reach(capability, headers=HEADERS).problem == (409, "in_progress")


def test_call_continues_after_caller_disconnects(caller, pool):
    capability, agent = pool({"barrier": RequestBarrier()})
    request = caller.abandon_call(capability, agent, headers=HEADERS)
    assert caller.reach(capability, headers=HEADERS).status == 409
    agent.barrier.release()
    wait_for_replay(caller, capability, HEADERS).assert_ok()
    assert not request.cancelled
    assert len(agent.calls) == 1


def test_undelivered_call_releases_its_idempotency_key(caller, pool, send_first_call):
    capability, agent = pool({})
    agent.stop()
    assert send_first_call(capability)["delivered"] == "no"
    agent.start()
    caller.reach(capability, "a different payload", HEADERS).assert_ok()


def test_expired_deadline_is_a_timeout_and_releases_idempotency_key(caller, pool):
    capability, agent = pool({})
    response = caller.reach(capability, headers={**HEADERS, "Reach-Timeout-Ms": "0"})
    assert response.problem == (504, "timeout")
    assert response["delivered"] == "no"
    wait_for_replay(caller, capability, HEADERS).assert_ok()
    assert len(agent.calls) == 1


def test_expired_record_is_not_replayed(shared_deployment, caller, pool, send_first_call):
    capability, agent = pool({})
    send_first_call(capability).assert_ok()
    sql = "UPDATE routing_idempotencyrecord SET claimed_at = '2020-01-01 00:00:00' WHERE owner = ?"
    shared_deployment.execute_sql(sql, caller.name)
    caller.reach(capability, headers=HEADERS).assert_ok()
    assert len(agent.calls) == 2


def test_overlong_idempotency_key_is_refused(caller, capability):
    assert caller.reach(capability, headers={"Idempotency-Key": "x" * 256})["field"] == "Idempotency-Key"


def test_idempotency_key_on_stream_is_refused(caller, capability):
    assert caller.reach(capability, headers=HEADERS, stream=True)["field"] == "Idempotency-Key"


def test_replay_needs_the_grant(admin, caller, pool, send_first_call):
    capability, _ = pool({})
    send_first_call(capability, "private").assert_ok()
    assert admin.create_api_key(caller.name).reach(capability, "private", HEADERS).problem == (403, "forbidden")


def test_replay_for_deleted_capability_needs_the_grant(admin, caller, pool, send_first_call):
    capability, _ = pool({})
    send_first_call(capability, "private").assert_ok()
    admin.delete(f"/api/capabilities/{capability}").assert_ok()
    assert b"private" not in admin.create_api_key(caller.name).reach(capability, "private", HEADERS).data
    assert caller.reach(capability, "private", HEADERS).assert_ok()["result"] == "private"
