"""A caller of /api/reach and an A2A agent."""

import pytest
from aiohttp import web

from protocols.a2a.client import polling
from tests.support.polling import wait_until
from tests.support.protocols import a2a
from tests.support.stubs.stub_agent import abort_connection

RUNNING_TASK = a2a.build_task("TASK_STATE_WORKING")
COMPLETED_TASK = RUNNING_TASK | {"status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": [{"data": [1]}]}]}


@pytest.fixture(autouse=True)
def _shorten_poll_retry_delay(monkeypatch):
    monkeypatch.setattr(polling, "FAILED_POLL_DELAY_SECONDS", 0.001)


def respond_in_order(responses):
    """Return a handler that consumes `responses`: a result, an HTTP status, or None to abort the connection."""

    async def handle_request(request):
        if (response := responses.pop(0)) is None:
            return await abort_connection(request)
        return web.Response(status=response) if isinstance(response, int) else a2a.build_result_response(response)

    return handle_request


def test_running_task_is_polled_until_it_completes(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, respond_in_order([{"task": RUNNING_TASK}, RUNNING_TASK, COMPLETED_TASK]))
    assert caller.reach(capability, {"n": 1}).assert_ok()["result"] == [1]
    assert agent.methods == ["SendMessage", "GetTask", "GetTask"]
    assert agent.requests[0].params["message"]["parts"] == [{"data": {"n": 1}}]


def test_task_of_a_call_is_not_accessible_over_a2a(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    caller.reach(capability, "work").assert_ok()
    (task_id,) = agent.tasks
    assert a2a.send_message(caller, capability, taskId=task_id)["error"]["code"] == -32001


@pytest.mark.parametrize(
    ("poll_response", "poll_count"), [({"status": 503, "headers": {"Reach-Delivered": "no"}}, 4), ({"status": 400}, 1)]
)
def test_message_is_not_resent_when_polling_fails(caller, capability, new_a2a_agent, poll_response, poll_count):
    async def handle_request(request):
        if (await request.json())["method"] == "GetTask":
            return web.Response(**poll_response)
        return a2a.build_result_response({"task": RUNNING_TASK})

    agents = [new_a2a_agent(capability, handle_request) for _ in range(2)]
    response = caller.reach(capability, "once")
    assert response.problem == (502, "upstream_error")
    assert response["delivered"] == "yes"
    expected_methods = ["SendMessage", *["GetTask"] * poll_count, "CancelTask"]
    wait_until(lambda: agents[0].methods + agents[1].methods == expected_methods)


def test_transient_poll_failures_are_retried_within_one_attempt(caller, capability, new_a2a_agent):
    responses = [{"task": RUNNING_TASK}, 429, None, 503, COMPLETED_TASK]
    new_a2a_agent(capability, respond_in_order(responses))
    response = caller.reach(capability, "once", idempotent=True).assert_ok()
    assert response["result"] == [1]
    assert response["attempts"] == 1
    assert responses == []


@pytest.mark.parametrize("can_subscribe", [True, False])
def test_long_task_is_subscribed_to_and_not_cancelled(caller, capability, new_a2a_agent, can_subscribe):
    task = dict(RUNNING_TASK)

    async def handle_request(request):
        method = (await request.json())["method"]
        if method != "SubscribeToTask":
            return a2a.build_result_response({"task": task} if method == "SendMessage" else task)
        task.update(COMPLETED_TASK)
        return await a2a.stream_results(request, {"task": task}) if can_subscribe else web.Response(status=500)

    agent = new_a2a_agent(capability, handle_request)
    assert caller.reach(capability, "work").assert_ok()["result"] == [1]
    assert set(agent.methods) == {"SendMessage", "GetTask", "SubscribeToTask"}


@pytest.mark.parametrize(("artifacts", "text"), [([], "Message"), ([{"parts": [{"text": "Artifact"}]}], "Artifact")])
def test_result_is_the_artifacts_or_else_the_last_agent_message(caller, capability, new_a2a_agent, artifacts, text):
    agent_message = a2a.build_message_params("Message", role="ROLE_AGENT")["message"]
    task = a2a.build_task(artifacts=artifacts, history=[agent_message, a2a.build_message_params("Thanks")["message"]])

    async def handle_request(request):
        if (await request.json())["method"] == "SendMessage":
            return a2a.build_result_response({"task": task})
        status = {"state": "TASK_STATE_WORKING", "message": agent_message}
        updates = [{"statusUpdate": {"taskId": task["id"], "status": status}}]
        updates += [{"artifactUpdate": {"taskId": task["id"], "artifact": artifact}} for artifact in artifacts]
        return await a2a.stream_results(request, *updates, {"task": task | {"history": []}})

    new_a2a_agent(capability, handle_request)
    assert caller.reach(capability, "hi").assert_ok()["result"] == {"text": text}
    assert a2a.parse_events(caller.reach(capability, "hi", stream=True))[:-1] == [{"text": text}]
