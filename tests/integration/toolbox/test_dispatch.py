"""Tool calls get the dispatcher's retries, breaker, fallback, limits and statistics."""

import pytest

from tests.support.polling import wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.stub_agent import RequestBarrier
from tests.support.tools import count_queued_calls


@pytest.mark.parametrize(("fields", "attempt_count"), [({"method": "GET"}, 3), ({}, 1), ({"idempotent": True}, 3)])
def test_only_idempotent_tool_is_retried(admin, new_service, fields, attempt_count):
    service = new_service(status=500)
    tool = admin.create_tool(endpoint=service.origin, policy={"retry_backoff": {"base_ms": 0}}, **fields)
    assert admin.call_tool(tool).problem == (502, "upstream_error")
    assert len(service.calls) == attempt_count


def test_breaker_opens_after_five_failures(admin, new_service):
    tool = admin.create_tool(endpoint=new_service(status=500).origin)
    assert [admin.call_tool(tool).status for _ in range(6)] == [502] * 5 + [503]


def test_fallback_added_while_breaker_is_open_serves_the_call(admin, new_service):
    service = new_service(status=500)
    tool = admin.create_tool(endpoint=service.origin)
    for _ in range(5):
        admin.call_tool(tool)
    fallback_service = new_service(body=b'{"from": "fallback", "extra": 1}')
    fallback = admin.create_tool(endpoint=fallback_service.origin, output_filter=["from"])
    admin.patch(f"/api/tools/{tool}", fallback=fallback).assert_ok()
    response = admin.call_tool(tool).assert_ok()
    assert response["result"] == {"from": "fallback"}
    assert response["fallback"] == f"tool:{fallback}"
    assert len(service.calls) == 5


def test_max_concurrency_queues_excess_calls(admin, new_service, thread_pool):
    service = new_service(barrier=RequestBarrier())
    tool = admin.create_tool(endpoint=service.origin, max_concurrency=2)
    futures = [thread_pool.submit(admin.call_tool, tool) for _ in range(6)]
    try:
        wait_until(lambda: service.in_flight_count == 2 and count_queued_calls(admin, tool) == 4)
    finally:
        service.barrier.release()
    assert {future.result().status for future in futures} == {200}
    assert service.max_in_flight_count == 2


def test_call_times_out_at_its_deadline(admin, new_service):
    service = new_service(barrier=RequestBarrier())
    tool = admin.create_tool(endpoint=service.origin)

    def time_out_one_call():
        assert admin.call_tool(tool, timeout_ms=200).problem == (504, "timeout")
        return service.calls

    wait_until(time_out_one_call)  # on a loaded machine, the deadline can precede the request
    wait_until(lambda: service.calls[0].cancelled)


def test_idempotency_key_deduplicates_calls(admin, new_service):
    service = new_service()
    tool = admin.create_tool(endpoint=service.origin)
    for _ in range(2):
        admin.call_tool(tool, headers={"Idempotency-Key": tool}).assert_ok()
    assert len(service.calls) == 1


def test_drained_tool_gets_no_call(admin, new_service):
    tool = admin.create_tool(endpoint=new_service().origin)
    admin.patch(f"/api/endpoints/tool:{tool}", drained=True).assert_ok()
    response = admin.call_tool(tool)
    assert response.problem == (503, "no_endpoint")
    assert "drained" in response["detail"]


def test_statistics_count_each_outcome(admin, new_service):
    service = new_service()
    tool = admin.create_tool(endpoint=service.origin)
    for _ in range(2):  # the replay is not counted
        admin.call_tool(tool, headers={"Idempotency-Key": tool}).assert_ok()
    service.barrier = RequestBarrier()
    admin.call_tool(tool, timeout_ms=50)
    admin.patch(f"/api/endpoints/tool:{tool}", drained=True).assert_ok()
    admin.call_tool(tool)
    admin.flush_recorder()
    statistics = admin.get("/api/statistics?by=capability")[f"tool:{tool}"]
    assert statistics["outcomes"] == {"ok": 1, "timeout": 1, "no_endpoint": 1}


def test_refused_connection_is_not_delivered(admin):
    response = admin.call_tool(admin.create_tool(endpoint=f"http://127.0.0.1:{reserve_port()}/"))
    assert response.problem == (503, "no_endpoint")
    assert response["delivered"] == "no"
