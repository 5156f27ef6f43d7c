"""The memory, socket buffers and database connections that calls hold in a real relay."""

import json
import time

from aiohttp import web

from tests.support.clients.page_client import PageClient
from tests.support.polling import run_concurrently, wait_until
from tests.support.stubs.stub_agent import RequestBarrier

STREAM_HEADERS = {"Content-Type": "text/event-stream"}


def test_failed_large_calls_do_not_accumulate_in_memory(deployment, new_agent):
    relay = deployment.start_relay()
    capability, agent = relay.create_capability(idempotent=True), new_agent()
    relay.register(agent, capability)
    agent.stop()
    initial_megabytes = relay.get_rss_megabytes()
    body = json.dumps({"capability": capability, "payload": "x" * 8_000_000}).encode()
    for index in range(40):
        assert relay.request("POST", "/api/reach", body, {"Idempotency-Key": str(index)}).status == 503
    assert relay.get_rss_megabytes() - initial_megabytes < 160


def test_slow_reader_applies_backpressure_without_idle_timeout(caller, pool):
    event, written_count = b"data: " + b"x" * 2**20 + b"\n\n", 0

    async def write_80_events(request):
        nonlocal written_count
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(request)
        while written_count < 80:
            await response.write(event)
            written_count += 1
        return response

    capability, _ = pool({"handler": write_80_events})
    with caller.start_call(capability, stream=True, timeout_ms=2000) as stream:
        assert stream.status == 200
        time.sleep(2.2)  # longer than the idle timeout
        assert written_count < 60
        assert stream.read_response().data.startswith(event * 80 + b"event: reach.done")


def test_streams_and_slow_calls_hold_no_database_connection(thread_pool, deployment, new_agent):
    deployment.environment["REACH_DATABASE_POOL"] = "5"
    relay, barrier = deployment.start_relay(), RequestBarrier()

    async def write_event_and_wait(request):
        response = web.StreamResponse(headers=STREAM_HEADERS)
        await response.prepare(request)
        await response.write(b"data: 1\n\n")
        await barrier.wait()
        return response

    streaming_agent, slow_agent = new_agent(handler=write_event_and_wait), new_agent(barrier=barrier)
    relay.register(streaming_agent, relay.create_capability(name="streaming"))
    relay.register(slow_agent, relay.create_capability(name="slow"))

    def send_call(index):
        if index % 2:
            return relay.reach("streaming", stream=True, session=str(index)).assert_ok()
        return relay.reach("slow", headers={"Idempotency-Key": str(index)}).assert_ok()

    responses = thread_pool.submit(run_concurrently, 100, send_call)
    wait_until(lambda: streaming_agent.in_flight_count + slow_agent.in_flight_count == 100)
    PageClient(relay).log_in()
    barrier.release()
    assert len(responses.result()) == 100
