"""Tasks and contexts belong to an API key name."""

import pytest

from tests.support.protocols import a2a
from tests.support.protocols.a2a import create_task, get_task, list_tasks, send_message, send_rpc

TASK_NOT_FOUND = -32001
CALLER_CONTEXT_ID = 'my "chat"'


@pytest.fixture
def other_caller(admin):
    return admin.create_api_key(reaches=["*"])


@pytest.fixture
def agent(capability, new_a2a_agent):
    return new_a2a_agent(capability)


@pytest.fixture
def task_id(caller, capability, agent):
    """The id of a task of `caller`."""
    return create_task(caller, capability)["id"]


def get_last_context_id(agent):
    return agent.requests[-1].params["message"]["contextId"]


@pytest.mark.parametrize(
    "method", ["GetTask", "CancelTask", "SubscribeToTask", "tasks/get", "tasks/cancel", "tasks/resubscribe"]
)
def test_task_is_not_found_by_other_api_keys(admin, other_caller, capability, agent, task_id, method):
    for client in (other_caller, admin):
        response = send_rpc(client, capability, method, {"id": task_id})
        message = a2a.parse_events(response)[0] if method == "tasks/resubscribe" else response
        assert message["error"]["code"] == TASK_NOT_FOUND
    assert agent.methods == ["SendMessage"]


def test_message_cannot_refer_to_the_task_of_another_api_key(other_caller, capability, agent, task_id):
    own_task_id = create_task(other_caller, capability)["id"]
    agent.requests.clear()
    for fields in (
        {"taskId": task_id},
        {"task_id": task_id},
        {"TaskID": task_id},
        {"referenceTaskIds": [own_task_id, task_id]},
        {"taskId": own_task_id, "reference_task_ids": [task_id]},
    ):
        assert send_message(other_caller, capability, **fields)["error"]["code"] == TASK_NOT_FOUND
    assert agent.requests == []


def test_only_the_checked_value_of_a_duplicate_id_is_forwarded(other_caller, capability, agent, task_id):
    own_task_id = create_task(other_caller, capability)["id"]
    params = f'{{"id": "{task_id}", "id": "{own_task_id}"}}'
    body = f'{{"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {params}}}'
    assert send_rpc(other_caller, capability, "GetTask", body.encode())["result"]["id"] == own_task_id
    assert task_id not in agent.requests[-1].text


def test_list_omits_the_tasks_of_other_api_keys(other_caller, capability, task_id):
    own_task_id = create_task(other_caller, capability)["id"]
    assert [task["id"] for task in list_tasks(other_caller, capability)] == [own_task_id]


def test_rotated_api_key_keeps_its_tasks(admin, caller, capability, task_id):
    rotated_caller = admin.create_api_key(caller.name, reaches=[capability])
    assert get_task(rotated_caller, capability, task_id)["result"]["id"] == task_id


@pytest.mark.parametrize("method", ["GetTask", "CancelTask", "SubscribeToTask", "ListTasks"])
def test_task_owner_still_needs_the_grant(admin, caller, capability, task_id, method):
    assert send_rpc(admin.create_api_key(caller.name), capability, method, {"id": task_id}).status == 403


def test_reissued_ids_belong_only_to_their_latest_owner(caller, other_caller, capability, new_a2a_agent):
    task = a2a.build_task("TASK_STATE_WORKING", id="1", contextId="1")
    agent = new_a2a_agent(capability, a2a.respond_with_task(task))
    create_task(caller, capability)
    task["artifacts"] = [{"parts": [{"text": "for the other caller"}]}]
    create_task(other_caller, capability)

    for method in ("GetTask", "CancelTask"):
        assert send_rpc(caller, capability, method, {"id": "1"})["error"]["code"] == TASK_NOT_FOUND
    assert "artifacts" not in list_tasks(caller, capability, includeArtifacts=True)[0]
    assert get_task(other_caller, capability, "1")["result"] == task
    send_message(caller, capability, contextId="1")
    assert get_last_context_id(agent) != "1"


def test_agent_sees_a_stable_distinct_context_id_per_api_key(caller, other_caller, capability, agent):
    issued_id = create_task(caller, capability)["contextId"]

    def list_upstream_ids():
        upstream_ids = []
        for context_id in (issued_id, CALLER_CONTEXT_ID):
            for client in (caller, other_caller):
                task = create_task(client, capability, contextId=context_id)
                upstream_ids.append(get_last_context_id(agent))
                assert task["contextId"] == task["history"][0]["contextId"] == context_id
                assert get_task(client, capability, task["id"])["result"] == task
        return upstream_ids

    upstream_ids = list_upstream_ids()
    assert upstream_ids[0] == issued_id
    assert len(set(upstream_ids)) == 4
    assert list_upstream_ids() == upstream_ids


def test_context_alias_of_another_api_key_gives_no_access(caller, other_caller, capability, agent):
    known_ids = []
    for client in (caller, other_caller):
        create_task(client, capability, contextId=CALLER_CONTEXT_ID)
        known_ids.append(get_last_context_id(agent))
    create_task(other_caller, capability, contextId=known_ids[0])
    assert get_last_context_id(agent) not in known_ids


def test_continued_task_keeps_its_context_alias(caller, capability, agent):
    task = create_task(caller, capability, contextId=CALLER_CONTEXT_ID)
    alias = get_last_context_id(agent)
    assert create_task(caller, capability, taskId=task["id"], contextId=CALLER_CONTEXT_ID)["id"] == task["id"]
    assert get_last_context_id(agent) == alias


def test_context_id_must_match_the_task(caller, capability, task_id):
    error = send_message(caller, capability, taskId=task_id, contextId="other")["error"]
    assert error["code"] == -32602
    assert error["message"].startswith("params.message.contextId: ")
