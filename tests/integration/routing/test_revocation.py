"""Access is checked again for requests in flight when their API key changes."""

import asyncio
import http.client
import json
from contextlib import closing

import pytest
from aiohttp import web

from registry.actions.apply_config import apply_file
from tests.support.clients.messaging import SubscriptionClient
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.protocols import a2a, mcp
from tests.support.stubs.stub_agent import RequestBarrier

EVENT_INTERVAL_SECONDS = 0.05
MAX_REVOCATION_SECONDS = 5


async def stream_forever(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while True:
        await response.write(b"data: 1\n\n")
        await asyncio.sleep(EVENT_INTERVAL_SECONDS)


def open_stream(client, capability):
    stream = client.start_call(capability, stream=True)
    assert next(stream.lines) == b"data: 1\n"
    return stream


def read_error_event(stream):
    """Return the problem that ends `stream`, which must come within MAX_REVOCATION_SECONDS of its events."""
    for _ in range(2 * round(MAX_REVOCATION_SECONDS / EVENT_INTERVAL_SECONDS)):  # an event has two lines
        if next(stream.lines) == b"event: reach.error\n":
            return json.loads(next(stream.lines).removeprefix(b"data: "))
    raise AssertionError("The stream did not end.")


def revoke_api_key(admin, client):
    admin.delete(f"/api/keys/{client.key_id}").assert_ok()


def test_revocation_ends_only_streams_of_that_api_key_on_another_relay(deployment, new_agent):
    admin, other_relay, agent = deployment.start_relay(), deployment.start_relay(), new_agent(handler=stream_forever)
    admin.register(agent, capability := admin.create_capability())
    old_client = other_relay.create_api_key(reaches=["*"])
    new_client = other_relay.create_api_key(old_client.name, reaches=["*"])
    with open_stream(old_client, capability) as old_stream, open_stream(new_client, capability):
        revoke_api_key(admin, old_client)
        problem = read_error_event(old_stream)
        assert problem["code"] == "unauthenticated"
        assert problem["delivered"] == "yes"
        wait_until(lambda: agent.calls[0].cancelled)
        assert not agent.calls[1].cancelled


def test_stream_ends_only_when_its_own_grant_is_removed(deployment, new_agent):
    config = "capabilities: [{name: write}, {name: other}]\nagents: [{name: reader, reaches: [%s]}]"
    relay, agent = deployment.start_relay(config=config % "write"), new_agent(handler=stream_forever)
    relay.register(agent, "write")
    with open_stream(relay.create_api_key("reader"), "write") as stream:
        apply_file(deployment.write_config(config % "write, other"))
        relay.sync_journal()
        relay.create_api_key()  # a round trip, in which a wrong cancellation would reach the agent
        assert not agent.calls[0].cancelled
        apply_file(deployment.write_config(config % "other"))
        assert read_error_event(stream)["code"] == "forbidden"
        wait_until(lambda: agent.calls[0].cancelled)


def test_plain_call_finishes_across_api_key_rotation(admin, caller, pool, thread_pool):
    capability, agent = pool({"barrier": RequestBarrier()})
    response = thread_pool.submit(caller.reach, capability, "result")
    wait_until(lambda: agent.calls)
    admin.create_api_key(caller.name, reaches=["*"])
    revoke_api_key(admin, caller)
    agent.barrier.release()
    assert response.result().assert_ok()["result"] == "result"


@pytest.mark.parametrize(
    "send_call",
    [
        pytest.param(lambda client, name: client.reach(name), id="rest"),
        pytest.param(lambda client, name: client.reach(name, headers={"Idempotency-Key": "1"}), id="idempotency key"),
        pytest.param(lambda client, name: mcp.send_rpc(client, "tools/call", {"name": name}), id="mcp"),
        pytest.param(lambda client, name: a2a.send_message(client, name), id="a2a"),
    ],
)
def test_call_ends_with_last_api_key_of_its_name(admin, caller, pool, thread_pool, send_call):
    capability, agent = pool({"barrier": RequestBarrier()})
    response = thread_pool.submit(send_call, caller, capability)
    wait_until(lambda: agent.calls)
    revoke_api_key(admin, caller)
    assert b'"code":"unauthenticated"' in response.result(20).data
    assert b'"delivered":"unknown"' in response.result().data
    wait_until(lambda: agent.calls[0].cancelled)


def test_long_poll_ends_with_its_api_key(admin, thread_pool):
    consumer = admin.create_api_key(subscribes=["*"])
    subscriber = SubscriptionClient(consumer, make_unique_name("topic"))
    admin.create_api_key(consumer.name, subscribes=["*"])
    response = thread_pool.submit(consumer.post, f"{subscriber.path}/pull", wait_ms=30_000)
    with pytest.raises(TimeoutError):
        response.result(0.2)
    revoke_api_key(admin, consumer)
    assert response.result(20).problem == (401, "unauthenticated")


def test_api_key_revoked_during_upload_writes_nothing(admin):
    operator, name = admin.create_api_key(role="admin"), make_unique_name("late")
    body = json.dumps({"name": name}).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", admin.port, timeout=30)) as connection:
        headers = {"Authorization": f"Bearer {operator.api_key}", "Content-Length": str(len(body))}
        connection.request("POST", "/api/capabilities", body[:1], headers)
        revoke_api_key(admin, operator)
        connection.send(body[1:])
        assert connection.getresponse().status == 401
    assert admin.reach(name).problem == (404, "unknown_capability")


def test_metric_series_are_removed_with_last_api_key_of_name(admin, pool):
    capability, _ = pool({})
    old_client = admin.create_api_key(reaches=["*"], subscribes=["*"])
    new_client, label_value = admin.create_api_key(old_client.name), f'"{old_client.name}"'
    old_client.reach(capability).assert_ok()
    SubscriptionClient(old_client, make_unique_name("topic"))
    revoke_api_key(admin, old_client)
    assert f"caller={label_value}" in admin.get("/metrics").text
    revoke_api_key(admin, new_client)
    assert label_value not in admin.get("/metrics").text
