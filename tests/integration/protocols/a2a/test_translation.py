"""A caller of one A2A version, and an agent of the other."""

import pytest

from tests.support.protocols import a2a
from tests.support.protocols.a2a import build_v03_message_params, create_task, parse_events, send_rpc
from tests.support.protocols.protocol_fixtures import run_probe

V03_TASK = a2a.build_task("completed", kind="task", history=[build_v03_message_params()["message"]])


def test_timestamp_without_a_time_zone_becomes_utc(caller, capability, new_a2a_agent):
    status = {"state": "input-required", "timestamp": "2026-05-01T10:00:00.5"}
    new_a2a_agent(capability, a2a.respond_with_result(V03_TASK | {"status": status}), version="0.3.0")
    expected_status = {"state": "TASK_STATE_INPUT_REQUIRED", "timestamp": "2026-05-01T10:00:00.500Z"}
    assert create_task(caller, capability)["status"] == expected_status


def test_v03_agent_is_told_to_block(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, a2a.respond_with_result(V03_TASK), version="0.3.0")
    create_task(caller, capability)
    assert agent.requests[0].params["configuration"] == {"blocking": True}


def test_untranslatable_params_are_rejected_undelivered(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, version="0.3")
    response = a2a.send_message(caller, capability, parts=[{"filename": "nothing"}])
    assert response["error"]["code"] == -32602
    assert a2a.get_error_metadata(response)["delivered"] == "no"
    assert agent.requests == []


def test_interrupted_state_is_final_in_a_v03_stream(caller, capability, new_a2a_agent):
    update = {"taskId": "t", "contextId": "c", "status": {"state": "TASK_STATE_INPUT_REQUIRED"}}
    agent = new_a2a_agent(capability, lambda request: a2a.stream_results(request, {"statusUpdate": update}))
    (event,) = parse_events(send_rpc(caller, capability, "message/stream", build_v03_message_params()))
    assert agent.methods == ["SendStreamingMessage"]
    assert event["result"]["final"] is True


def test_probe_adopts_the_new_version_of_an_agent(admin, shared_deployment, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, version="0.3.0")
    agent.interface["protocolVersion"] = "1.0"
    run_probe(admin, agent)
    reasons = [entry["reason"] for entry in shared_deployment.list_journal_entries(agent.id)]
    assert "agent card fields changed: interfaces" in reasons
    assert admin.get_endpoint(agent)["health"] == "healthy"
    send_rpc(caller, capability, "message/send", build_v03_message_params())
    assert agent.methods == ["SendMessage"]


@pytest.mark.parametrize("length", [0, 1])
def test_v1_history_length_is_applied_to_a_v03_result(caller, capability, new_a2a_agent, length):
    new_a2a_agent(capability, a2a.respond_with_result(V03_TASK), version="0.3")
    params = a2a.build_message_params() | {"configuration": {"historyLength": length}}
    sent_task = send_rpc(caller, capability, "SendMessage", params)["result"]["task"]
    fetched_task = send_rpc(caller, capability, "GetTask", {"id": V03_TASK["id"], "historyLength": length})["result"]
    assert len(sent_task.get("history", [])) == length
    assert len(fetched_task.get("history", [])) == length


@pytest.mark.parametrize(("length", "expected_length"), [(0, None), (1, 1)])
def test_v03_history_length_of_0_stays_unlimited(caller, capability, new_a2a_agent, length, expected_length):
    agent = new_a2a_agent(capability)
    send_rpc(caller, capability, "tasks/get", {"id": create_task(caller, capability)["id"], "historyLength": length})
    assert agent.methods[-1] == "GetTask"
    assert agent.requests[-1].params.get("historyLength") == expected_length


def test_subscription_to_a_v03_agent_has_the_first_and_the_final_snapshot(caller, capability, new_a2a_agent):
    running_task = a2a.build_task("working", kind="task")
    responses = [
        a2a.build_result_response(running_task),  # message/send
        a2a.build_result_response(running_task),  # tasks/get
        a2a.build_error_response(-32602),  # tasks/resubscribe: the task has just ended
        a2a.build_result_response(running_task | {"status": {"state": "completed"}}),  # tasks/get
    ]

    async def handle_request(request):
        return responses.pop(0)

    new_a2a_agent(capability, handle_request, version="0.3")
    events = parse_events(
        send_rpc(caller, capability, "SubscribeToTask", {"id": create_task(caller, capability)["id"]})
    )
    states = [event["result"]["task"]["status"]["state"] for event in events]
    assert states == ["TASK_STATE_WORKING", "TASK_STATE_COMPLETED"]
