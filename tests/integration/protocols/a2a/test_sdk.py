"""The official SDK's client, through the relay, to the official SDK's servers."""

import asyncio

import pytest
from a2a import types
from a2a.helpers import get_stream_response_text
from a2a.types import TaskState
from a2a.utils import errors

from tests.support.docs import read_code_blocks
from tests.support.protocols.a2a import parse_events
from tests.support.protocols.a2a_sdk import connect_client, create_task, get_artifact_words, send_message, start_message

SEND_METHODS = {"1.0": "SendMessage", "0.3": "message/send"}


@pytest.fixture(params=["1.0", "0.3"], ids="agent_{}".format)
def agent_version(request):
    return request.param


@pytest.fixture
def start_agents(admin, capability, new_sdk_a2a_agent, agent_version):
    """A function that starts and registers agents, and returns them by id."""

    def start_agents(agent_count):
        agents = [new_sdk_a2a_agent(agent_version, capability) for _ in range(agent_count)]
        for agent in agents:
            admin.post("/api/register", agent_id=agent.id, url=agent.url, protocol="a2a").assert_ok()
        for agent in agents if agent_count > 1 else ():  # the balancer prefers agents that have passed a probe
            admin.wait_for_endpoint(agent, health="healthy")
        return {agent.id: agent for agent in agents}

    return start_agents


@pytest.fixture(params=["1.0", "0.3"], ids="caller_{}".format)
def run_with_client(request, caller, capability):
    """A function that awaits `function(client)` with an SDK client of each version."""

    async def connect_and_run(function, streaming):
        async with connect_client(caller, capability, request.param, streaming=streaming) as client:
            await function(client)

    return lambda function, streaming: asyncio.run(connect_and_run(function, streaming))


async def create_task_on_each_agent(client, agents):
    """Return one task by agent_id, which requires that new contexts are balanced."""
    tasks = {}
    for _ in range(50):
        task = await create_task(client, "one")
        tasks[get_artifact_words(task)[0]] = task
        if tasks.keys() == agents.keys():
            return tasks
    pytest.fail(f"Only {list(tasks)} got a task.")


def test_contexts_and_tasks_stay_on_their_agent(start_agents, run_with_client, agent_version):
    agents = start_agents(2)

    async def check_affinity(client):
        for agent_id, first_task in (await create_task_on_each_agent(client, agents)).items():
            second_task = await create_task(client, "two", context_id=first_task.context_id)
            assert get_artifact_words(second_task) == [agent_id, SEND_METHODS[agent_version], "one", "two"]
            interrupted_task = await create_task(client, "ask", context_id=first_task.context_id)
            assert interrupted_task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
            resumed_task = await create_task(client, "this", task_id=interrupted_task.id)
            assert resumed_task.id == interrupted_task.id
            assert resumed_task.status.state == TaskState.TASK_STATE_COMPLETED

    run_with_client(check_affinity, streaming=False)


def test_agent_failure_affects_only_its_own_tasks_and_contexts(start_agents, run_with_client):
    agents = start_agents(2)

    async def check_failure(client):
        (stopped_id, lost_task), (running_id, kept_task) = (await create_task_on_each_agent(client, agents)).items()
        agents[stopped_id].stop()
        assert {get_artifact_words(await create_task(client, "new"))[0] for _ in range(6)} == {running_id}
        assert await client.get_task(types.GetTaskRequest(id=kept_task.id)) == kept_task
        with pytest.raises(errors.InternalError, match=f"is on {stopped_id}"):
            await client.get_task(types.GetTaskRequest(id=lost_task.id))
        with pytest.raises(errors.InternalError, match=f"is on {stopped_id}"):
            await send_message(client, "two", context_id=lost_task.context_id)

    run_with_client(check_failure, streaming=False)


def test_task_updates_and_messages_are_streamed(start_agents, run_with_client):
    (agent_id,) = start_agents(1)

    async def check_streams(client):
        responses = await send_message(client, "hello")
        kinds = [response.WhichOneof("payload") for response in responses]
        assert kinds == ["task", "status_update", "artifact_update", "status_update"]
        assert get_stream_response_text(responses[2]).endswith(" hello")
        assert get_stream_response_text(*await send_message(client, "reply")) == agent_id

    run_with_client(check_streams, streaming=True)


def test_cancellation_ends_the_task_and_its_streams(start_agents, run_with_client):
    start_agents(2)

    async def check_cancellation(client):
        message_stream = start_message(client, "wait")
        task_id = (await anext(message_stream)).task.id
        assert (await anext(message_stream)).status_update.status.state == TaskState.TASK_STATE_WORKING
        subscription = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        assert (await anext(subscription)).task.status.state == TaskState.TASK_STATE_WORKING

        cancelled_task = await client.cancel_task(types.CancelTaskRequest(id=task_id))

        assert cancelled_task.status.state == TaskState.TASK_STATE_CANCELED
        for stream in (message_stream, subscription):
            (last_update,) = [getattr(response, response.WhichOneof("payload")) async for response in stream]
            assert last_update.status.state == TaskState.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=task_id))
        with pytest.raises(errors.UnsupportedOperationError):
            await anext(client.subscribe(types.SubscribeToTaskRequest(id=task_id)))

    run_with_client(check_cancellation, streaming=True)


def test_agent_failure_ends_its_stream_with_an_error(start_agents, run_with_client):
    (agent,) = start_agents(1).values()

    async def check_failure(client):
        stream = start_message(client, "wait")
        await anext(stream)
        agent.stop()
        with pytest.raises(errors.InternalError, match=f"{agent.id} .* stream has ended"):
            _ = [response async for response in stream]

    run_with_client(check_failure, streaming=True)


def test_caller_pages_through_only_its_own_tasks_on_all_agents(admin, caller, capability, start_agents):
    start_agents(2)

    async def check_listing():
        async with (
            connect_client(caller, capability, "1.0", streaming=False) as client,
            connect_client(admin, capability, "1.0", streaming=False) as other_client,
        ):
            newest_first = [await create_task(client, str(index)) for index in range(5)][::-1]
            other_task = await create_task(other_client, "secret")
            first_page = await client.list_tasks(types.ListTasksRequest(page_size=3, include_artifacts=True))
            last_page = await client.list_tasks(types.ListTasksRequest(page_token=first_page.next_page_token))
            assert list(first_page.tasks) == newest_first[:3]
            assert first_page.total_size == 5
            assert [task.id for task in last_page.tasks] == [task.id for task in newest_first[3:]]
            assert [task.status for task in last_page.tasks] == [task.status for task in newest_first[3:]]
            assert last_page.next_page_token == ""
            with pytest.raises(errors.TaskNotFoundError):
                await client.get_task(types.GetTaskRequest(id=other_task.id))

    asyncio.run(check_listing())


def test_client_gets_the_extended_card(caller, capability):
    async def get_extended_card():
        async with connect_client(caller, capability, "1.0") as client:
            return await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())

    assert asyncio.run(get_extended_card()).name == capability


def test_reach_returns_an_artifact_or_a_message(caller, capability, start_agents, agent_version):
    (agent_id,) = start_agents(1)
    expected_result = {"text": f"{agent_id} {SEND_METHODS[agent_version]} hi"}
    assert caller.reach(capability, {"text": "hi"}).assert_ok()["result"] == expected_result
    assert caller.reach(capability, "reply").assert_ok()["result"] == {"text": agent_id}


def test_reach_sends_json_as_text_to_a_text_only_agent(caller, capability, start_agents):
    start_agents(1)
    assert caller.reach(capability, {"n": 1}).assert_ok()["result"]["text"].endswith(' {"n": 1}')


def test_reach_reports_required_input_as_a_rejection(caller, capability, start_agents):
    start_agents(1)
    response = caller.reach(capability, "ask")
    assert response.problem == (422, "rejected")
    assert response["upstream_body"]["message"]["parts"][0]["text"] == "Which one?"


def test_reach_reports_a_failed_task_as_an_upstream_error(caller, capability, start_agents):
    start_agents(1)
    assert caller.reach(capability, "fail").problem == (502, "upstream_error")


def test_reach_streams_artifacts(caller, capability, start_agents):
    (agent_id,) = start_agents(1)
    artifact_event, done_event = parse_events(caller.reach(capability, "hi", stream=True))
    assert artifact_event["text"].endswith(" hi")
    assert done_event["agent_id"] == agent_id


def test_documented_client_calls_an_http_agent(caller, pool, monkeypatch, capsys):
    capability, _ = pool({})
    (script,) = read_code_blocks("docs/a2a.md", "python")
    documented_url = "http://127.0.0.1:9000/a2a/summarize"
    assert documented_url in script
    monkeypatch.setenv("AGENT_REACH_KEY", caller.api_key)
    exec(script.replace(documented_url, f"{caller.url}/a2a/{capability}"), {})
    assert capsys.readouterr().out == "A long report\n"
