"""Requests go to the endpoint that holds their task or context."""

import sqlite3
import time
from contextlib import closing, contextmanager

import psycopg

from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS
from tests.support.polling import run_concurrently
from tests.support.protocols import a2a
from tests.support.protocols.a2a import create_task, get_error_metadata, get_task, send_message

SHORT_DEADLINE_POLICY = {"timeout": {"deadline_ms": 1000}}


def get_agent_id(task):
    return task["artifacts"][0]["parts"][0]["text"]


@contextmanager
def lock_affinity_tables(deployment):
    if deployment.is_production:
        connection = psycopg.connect(deployment.environment["DATABASE_URL"])
        lock_statement = "LOCK TABLE a2a_taskaffinity, a2a_contextaffinity"
    else:
        connection = sqlite3.connect(deployment.data_directory / "relay.sqlite3", timeout=30)
        lock_statement = "BEGIN IMMEDIATE"
    with closing(connection):
        connection.execute(lock_statement)
        yield


def test_concurrent_first_messages_of_a_context_reach_one_endpoint(caller, capability, new_a2a_agent):
    for _ in range(2):
        new_a2a_agent(capability)
    tasks = run_concurrently(12, lambda _: create_task(caller, capability, contextId="shared"))
    assert len({get_agent_id(task) for task in tasks}) == 1


def test_message_goes_to_the_endpoint_of_its_referenced_task(caller, capability, new_a2a_agent):
    for _ in range(2):
        new_a2a_agent(capability)
    task = create_task(caller, capability)
    referring_tasks = [create_task(caller, capability, referenceTaskIds=[task["id"]]) for _ in range(8)]
    assert set(map(get_agent_id, referring_tasks)) == {get_agent_id(task)}


def test_drained_endpoint_keeps_its_tasks_and_loses_its_contexts(admin, caller, capability, new_a2a_agent):
    drained_agent = new_a2a_agent(capability)
    task = create_task(caller, capability)
    other_agent = new_a2a_agent(capability)
    admin.patch(f"/api/endpoints/{drained_agent.id}", drained=True).assert_ok()
    assert get_agent_id(create_task(caller, capability, contextId=task["contextId"])) == other_agent.id
    assert get_agent_id(create_task(caller, capability, taskId=task["id"])) == drained_agent.id

    admin.patch(f"/api/endpoints/{drained_agent.id}", drained=False).assert_ok()
    later_tasks = [create_task(caller, capability, contextId=task["contextId"]) for _ in range(4)]
    assert set(map(get_agent_id, later_tasks)) == {other_agent.id}


def test_task_of_a_deregistered_endpoint_has_no_endpoint(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    task = create_task(caller, capability)
    new_a2a_agent(capability)
    admin.delete(f"/api/endpoints/{agent.id}").assert_ok()
    response = get_task(caller, capability, task["id"])
    assert get_error_metadata(response)["code"] == "no_endpoint"
    assert get_error_metadata(response)["delivered"] == "no"
    assert agent.id in response["error"]["message"]


def test_task_and_context_stay_with_the_fallback(admin, caller, capability, new_a2a_agent):
    fallback_agent = new_a2a_agent(capability)
    primary = admin.create_capability(fallback=capability)
    task = create_task(caller, primary)
    new_a2a_agent(primary)
    assert get_task(caller, primary, task["id"])["result"] == task
    assert get_agent_id(create_task(caller, primary, contextId=task["contextId"])) == fallback_agent.id


def test_no_event_is_streamed_before_its_affinity_is_stored(admin, shared_deployment, new_a2a_agent):
    capability = admin.create_capability(policy=SHORT_DEADLINE_POLICY)
    new_a2a_agent(capability, a2a.respond_with_task(a2a.build_task("TASK_STATE_WORKING")))
    with lock_affinity_tables(shared_deployment):
        response = a2a.send_rpc(admin, capability, "SendStreamingMessage", a2a.build_message_params())
    assert get_error_metadata(response)["code"] == "unavailable"
    assert get_error_metadata(response)["delivered"] == "yes"


def test_blocked_database_holds_no_message_past_its_deadline(admin, caller, shared_deployment, new_a2a_agent, pool):
    a2a_capability = admin.create_capability(policy=SHORT_DEADLINE_POLICY)
    new_a2a_agent(a2a_capability)
    http_capability, _ = pool({}, policy=SHORT_DEADLINE_POLICY)
    messages = [(a2a_capability, {}), (a2a_capability, {"contextId": "mine"}), (http_capability, {})]
    with lock_affinity_tables(shared_deployment):
        started_at = time.monotonic()
        responses = run_concurrently(3, lambda index: send_message(caller, messages[index][0], **messages[index][1]))
        assert time.monotonic() - started_at < DATABASE_TIMEOUT_SECONDS
    *a2a_responses, http_response = responses
    assert [get_error_metadata(response)["code"] for response in a2a_responses] == ["unavailable"] * 2
    assert "message" in http_response["result"]
