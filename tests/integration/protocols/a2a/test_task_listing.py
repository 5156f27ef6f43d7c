import asyncio
from types import SimpleNamespace

import pytest

from protocols.a2a.server.task_routing import TaskRouter
from tests.support.polling import wait_until
from tests.support.protocols import a2a
from tests.support.protocols.a2a import create_task, list_tasks, send_rpc

FUTURE_TIMESTAMP = "2100-01-01T00:00:00Z"


@pytest.fixture
def agent(capability, new_a2a_agent):
    return new_a2a_agent(capability)


@pytest.fixture
def tasks(caller, capability, agent):
    """Four tasks. Since the relay last saw them, `failed` has failed and the agent has lost `lost`."""
    completed = create_task(caller, capability)
    agent.task_state = "TASK_STATE_INPUT_REQUIRED"
    failed = create_task(caller, capability, contextId="c")
    agent.task_state = "TASK_STATE_WORKING"
    lost, working = (create_task(caller, capability, contextId="c") for _ in range(2))
    agent.tasks[failed["id"]]["status"] = {"state": "TASK_STATE_FAILED", "timestamp": FUTURE_TIMESTAMP}
    del agent.tasks[lost["id"]]
    return SimpleNamespace(completed=completed, failed=failed, lost=lost, working=working)


def list_states(caller, capability, **params):
    return [(task["id"], task["status"]["state"]) for task in list_tasks(caller, capability, **params)]


def test_unfinished_tasks_are_refreshed_and_listed_by_last_change(caller, capability, tasks):
    assert list_states(caller, capability, context_id="c") == [
        (tasks.failed["id"], "TASK_STATE_FAILED"),
        (tasks.working["id"], "TASK_STATE_WORKING"),
        (tasks.lost["id"], "TASK_STATE_UNSPECIFIED"),
    ]


def test_status_filters_the_list(caller, capability, tasks):
    states = list_states(caller, capability, status="TASK_STATE_COMPLETED")
    assert states == [(tasks.completed["id"], "TASK_STATE_COMPLETED")]


def test_status_timestamp_filters_the_list(caller, capability, tasks):
    states = list_states(caller, capability, statusTimestampAfter=FUTURE_TIMESTAMP)
    assert states == [(tasks.failed["id"], "TASK_STATE_FAILED")]


def test_history_length_adds_history_but_no_artifacts(caller, capability, tasks):
    (task,) = list_tasks(caller, capability, contextId=tasks.completed["contextId"], historyLength=1)
    assert task["history"] == tasks.completed["history"]
    assert "artifacts" not in task


def test_tasks_of_an_unreachable_agent_are_still_listed(caller, capability, agent, tasks):
    agent.stop()
    assert len(list_tasks(caller, capability, includeArtifacts=True)) == 4


def test_message_that_names_a_task_leaves_the_list_unchanged(caller, capability, agent):
    task = create_task(caller, capability)
    expected_page = send_rpc(caller, capability, "ListTasks", {})["result"]
    assert expected_page["totalSize"] == 1
    reply = a2a.build_message_params("Done", role="ROLE_AGENT", taskId=task["id"], contextId=task["contextId"])
    agent.handler = a2a.respond_with_result(reply)
    assert "message" in a2a.send_message(caller, capability, contextId=task["contextId"])["result"]
    assert send_rpc(caller, capability, "ListTasks", {})["result"] == expected_page


def test_unexpected_error_in_one_fetch_cancels_the_others(shared_deployment, caller, capability, tasks, monkeypatch):
    fetches = []

    async def fail_third_fetch(*_):
        fetches.append(asyncio.current_task())
        if len(fetches) == 3:
            raise RuntimeError("injected")
        await asyncio.Event().wait()

    monkeypatch.setattr(TaskRouter, "dispatch_request", fail_third_fetch)
    assert a2a.get_error_metadata(send_rpc(caller, capability, "ListTasks", {}))["code"] == "internal_error"
    assert shared_deployment.take_tracebacks()
    wait_until(lambda: all(fetch.done() for fetch in fetches))
