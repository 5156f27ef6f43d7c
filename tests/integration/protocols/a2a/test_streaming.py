import asyncio
from itertools import islice

import pytest

from tests.support.protocols import a2a
from tests.support.protocols.a2a import get_error_metadata, send_rpc, stream_message

MAX_EVENT_COUNT = 500  # at least 10 s of an active stream


def test_stream_completes_if_its_agent_deregisters(admin, caller, capability, new_a2a_agent):
    async def handle_request(request):
        response = await a2a.stream_results(request, {"task": a2a.build_task()})
        await asyncio.to_thread(admin.delete, f"/api/endpoints/{agent.id}")
        return response

    agent = new_a2a_agent(capability, handle_request)
    (event,) = stream_message(caller, capability)
    assert list(event["result"]) == ["task"]


def test_idle_stream_ends_with_a_timeout_event(caller, capability, new_a2a_agent):
    new_a2a_agent(capability, a2a.respond_with_task(a2a.build_task("TASK_STATE_WORKING")))
    first_event, last_event = stream_message(caller, capability, {"Reach-Timeout-Ms": "1000"})
    assert "task" in first_event["result"]
    assert get_error_metadata(last_event)["code"] == "timeout"
    assert last_event["id"] == a2a.REQUEST_ID


def test_non_streaming_agent_serves_a_stream_with_one_event(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, capabilities={})
    (event,) = stream_message(caller, capability)
    assert event["result"]["task"]["id"] in agent.tasks
    assert agent.methods == ["SendMessage"]


def test_subscription_to_a_non_streaming_agent_is_unsupported(caller, capability, new_a2a_agent):
    new_a2a_agent(capability, capabilities={})
    task = a2a.create_task(caller, capability)
    assert send_rpc(caller, capability, "SubscribeToTask", {"id": task["id"]})["error"]["code"] == -32004


@pytest.mark.parametrize("method", ["SendStreamingMessage", "SubscribeToTask"])
def test_idle_stream_ends_when_its_api_key_is_rotated(admin, caller, capability, new_a2a_agent, method):
    new_a2a_agent(capability, a2a.respond_with_task(a2a.build_task("TASK_STATE_WORKING")))
    is_message = method == "SendStreamingMessage"
    params = a2a.build_message_params() if is_message else {"id": a2a.create_task(caller, capability)["id"]}
    with a2a.open_rpc_stream(caller, capability, method, params) as stream:
        events = a2a.iter_events(stream.lines)
        assert "result" in next(events)
        admin.create_api_key(caller.name, reaches=["*"])
        admin.delete(f"/api/keys/{caller.key_id}").assert_ok()
        (last_event,) = events
    assert get_error_metadata(last_event)["code"] == "unauthenticated"


def test_active_stream_ends_when_its_api_key_is_rotated(admin, caller, capability, new_a2a_agent):
    result = {"task": a2a.build_task("TASK_STATE_WORKING")}

    async def stream_until_cancelled(request):
        response = await a2a.stream_results(request, result)
        while True:
            await response.write(b"data: %s\n\n" % a2a.build_result_response(result).body)
            await asyncio.sleep(0.02)

    new_a2a_agent(capability, stream_until_cancelled)
    with a2a.open_rpc_stream(caller, capability, "SendStreamingMessage", a2a.build_message_params()) as stream:
        events = a2a.iter_events(stream.lines)
        assert "result" in next(events)
        admin.create_api_key(caller.name, reaches=["*"])
        admin.delete(f"/api/keys/{caller.key_id}").assert_ok()
        *_, last_event = islice(events, MAX_EVENT_COUNT)
    assert get_error_metadata(last_event)["code"] == "unauthenticated"
