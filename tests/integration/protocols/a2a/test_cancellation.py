"""An A2A task is cancelled when its call ends and no caller has its id."""

import pytest

from protocols.a2a.client import cancellation
from tests.support.clients.api_client import ApiClient
from tests.support.polling import wait_until
from tests.support.protocols import a2a, mcp
from tests.support.protocols.a2a import EndlessTaskHandler
from tests.support.stubs.stub_agent import RequestBarrier

TIMEOUT_MS = 1000
SHORT_DEADLINE_POLICY = {"timeout": {"deadline_ms": TIMEOUT_MS}}

with_and_without_stream = pytest.mark.parametrize("stream", [False, True])
both_send_methods = pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])


@pytest.mark.parametrize("version", ["1.0", "0.3"])
def test_deadline_cancels_the_task_of_an_sdk_agent(admin, caller, capability, new_sdk_a2a_agent, version):
    admin.register(agent := new_sdk_a2a_agent(version, capability), capability, protocol="a2a")
    caller.reach(capability, "warm-up").assert_ok()
    assert caller.reach(capability, "wait", timeout_ms=TIMEOUT_MS).problem == (504, "timeout")

    def get_task_states():
        body = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}
        response = ApiClient(agent.url, None).request("POST", "/rpc", body, {"A2A-Version": "1.0"})
        return {task["status"]["state"] for task in response["result"]["tasks"]}

    wait_until(lambda: get_task_states() == {"TASK_STATE_COMPLETED", "TASK_STATE_CANCELED"})


@with_and_without_stream
def test_deadline_cancels_the_running_task(caller, capability, new_a2a_agent, stream):
    new_a2a_agent(capability, handler := EndlessTaskHandler())
    assert '"timeout"' in caller.reach(capability, "work", timeout_ms=TIMEOUT_MS, stream=stream).text
    handler.wait_until_cancelled()


@with_and_without_stream
def test_task_is_cancelled_when_its_id_arrives_after_the_deadline(caller, capability, new_a2a_agent, stream):
    new_a2a_agent(capability, handler := EndlessTaskHandler(barrier=RequestBarrier()))
    assert caller.reach(capability, "work", timeout_ms=TIMEOUT_MS, stream=stream).problem == (504, "timeout")
    handler.barrier.release()
    handler.wait_until_cancelled()


def test_request_is_closed_when_the_task_id_never_arrives(caller, capability, new_a2a_agent, monkeypatch):
    monkeypatch.setattr(cancellation, "TASK_ID_TIMEOUT_SECONDS", 0.01)
    agent = new_a2a_agent(capability, EndlessTaskHandler(barrier=RequestBarrier()))
    assert caller.reach(capability, "work", timeout_ms=TIMEOUT_MS).problem == (504, "timeout")
    wait_until(lambda: any(call.cancelled and b"SendMessage" in call.body for call in agent.server.calls))


@with_and_without_stream
def test_caller_disconnect_cancels_the_task(caller, capability, new_a2a_agent, stream):
    agent = new_a2a_agent(capability, handler := EndlessTaskHandler())
    with ApiClient(caller.url, caller.api_key).start_call(capability, "work", stream=stream, timeout_ms=600_000):
        wait_until(lambda: agent.requests)
    handler.wait_until_cancelled()


def test_deadline_of_an_mcp_caller_cancels_the_task(admin, caller, new_a2a_agent):
    capability = admin.create_capability(policy=SHORT_DEADLINE_POLICY)
    new_a2a_agent(capability, handler := EndlessTaskHandler())
    mcp.send_rpc(caller, "ping").assert_ok()  # loads the SDK, which would count against the deadline
    assert mcp.get_call_metadata(mcp.call_tool(caller, capability))["code"] == "timeout"
    handler.wait_until_cancelled()


def test_task_that_requires_input_is_cancelled(caller, capability, new_a2a_agent):
    new_a2a_agent(capability, handler := EndlessTaskHandler("TASK_STATE_INPUT_REQUIRED"))
    assert caller.reach(capability, "work").problem == (422, "rejected")
    handler.wait_until_cancelled()


def test_failed_cancellation_is_retried(caller, capability, new_a2a_agent, monkeypatch):
    monkeypatch.setattr(cancellation, "CANCEL_DELAYS_SECONDS", [0] * len(cancellation.CANCEL_DELAYS_SECONDS))
    new_a2a_agent(capability, handler := EndlessTaskHandler(failing_cancel_count=2))
    assert caller.reach(capability, "work", timeout_ms=TIMEOUT_MS).problem == (504, "timeout")
    handler.wait_until_cancelled()


@both_send_methods
def test_task_is_cancelled_when_an_a2a_caller_times_out_before_its_id(admin, caller, new_a2a_agent, method):
    capability = admin.create_capability(policy=SHORT_DEADLINE_POLICY)
    new_a2a_agent(capability, handler := EndlessTaskHandler(barrier=RequestBarrier()))
    response = a2a.send_rpc(caller, capability, method, a2a.build_message_params())
    assert a2a.get_error_metadata(response)["code"] == "timeout"
    handler.barrier.release()
    handler.wait_until_cancelled()


@both_send_methods
def test_task_whose_id_reached_an_a2a_caller_keeps_running(admin, caller, new_a2a_agent, method):
    capability = admin.create_capability(policy=SHORT_DEADLINE_POLICY)
    agent = new_a2a_agent(capability, handler := EndlessTaskHandler())
    assert handler.task["id"] in a2a.send_rpc(caller, capability, method, a2a.build_message_params()).text
    assert a2a.get_task(caller, capability, handler.task["id"])["result"] == handler.task
    assert agent.methods == [method, "GetTask"]
