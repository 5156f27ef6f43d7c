"""`Idempotency-Key` on /mcp."""

import pytest

from tests.support.polling import wait_until
from tests.support.protocols import mcp
from tests.support.protocols.mcp import get_call_metadata
from tests.support.stubs.stub_agent import RequestBarrier

HEADERS = {"Idempotency-Key": "once"}


@pytest.mark.parametrize(("status", "is_error"), [(200, False), (422, True), (500, True)])
def test_repeated_call_is_replayed(caller, pool, status, is_error):
    capability, agent = pool({"status": status})
    first_result = mcp.call_tool(caller, capability, {"order": 1}, HEADERS)
    replayed_result = mcp.wait_for_replay(caller, capability, {"order": 1}, HEADERS)
    del get_call_metadata(replayed_result)["replayed"]
    assert replayed_result == first_result
    assert first_result["isError"] is is_error
    assert len(agent.calls) == 1


def test_different_arguments_are_a_mismatch(caller, pool):
    capability, agent = pool({})
    mcp.call_tool(caller, capability, {"order": 1}, HEADERS)
    assert get_call_metadata(mcp.call_tool(caller, capability, {"order": 2}, HEADERS))["code"] == "idempotency_mismatch"
    assert len(agent.calls) == 1


def test_call_made_over_rest_does_not_run_again(caller, pool):
    capability, agent = pool({})
    caller.reach(capability, {"order": 1}, HEADERS).assert_ok()
    assert get_call_metadata(mcp.call_tool(caller, capability, {"order": 1}, HEADERS))["code"] == "idempotency_mismatch"
    assert len(agent.calls) == 1


def test_repeat_during_the_call_is_in_progress(caller, pool, thread_pool):
    capability, agent = pool({"barrier": RequestBarrier()})
    first_call = thread_pool.submit(mcp.call_tool, caller, capability, {}, HEADERS)
    wait_until(lambda: agent.calls)
    assert get_call_metadata(mcp.call_tool(caller, capability, {}, HEADERS))["code"] == "in_progress"
    agent.barrier.release()
    assert not first_call.result()["isError"]


def test_undelivered_call_frees_its_idempotency_key(admin, caller, capability, new_agent):
    assert get_call_metadata(mcp.call_tool(caller, capability, {}, HEADERS))["code"] == "no_endpoint"
    admin.register(new_agent(), capability)
    wait_until(lambda: not mcp.call_tool(caller, capability, {}, HEADERS)["isError"])
