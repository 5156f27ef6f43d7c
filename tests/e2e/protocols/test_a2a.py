"""A2A on relay processes."""

import asyncio
import signal
from pathlib import Path

from tests.support.protocols import a2a, a2a_sdk
from tests.support.stubs.stub_agent import RequestBarrier


def test_sdk_client_calls_an_sdk_agent_of_the_other_version(admin, capability, new_sdk_a2a_agent):
    admin.register(agent := new_sdk_a2a_agent("0.3", capability), capability, protocol="a2a")

    async def create_task():
        async with a2a_sdk.connect_client(admin, capability, "1.0", streaming=False) as client:
            return await a2a_sdk.create_task(client, "hello")

    assert a2a_sdk.get_artifact_words(asyncio.run(create_task())) == [agent.id, "message/send", "hello"]


def test_affinity_survives_a_kill_after_the_first_event(deployment, relays, new_a2a_agent):
    task, relay = a2a.build_task("TASK_STATE_WORKING"), relays[0]
    capability, agents = relay.create_capability(), [new_a2a_agent(None, a2a.respond_with_task(task)) for _ in range(2)]
    for agent in agents:
        relay.register(agent, capability, protocol="a2a")
    with a2a.open_rpc_stream(relay, capability, "SendStreamingMessage", a2a.build_message_params()) as stream:
        assert task["id"].encode() in next(stream.lines)
        mapped_files = Path(f"/proc/{relay.process.pid}/maps").read_text()
        relay.stop(signal.SIGKILL)
    # A call that needs no translation does not load the SDK.
    assert "pydantic" not in mapped_files
    assert "_upb" not in mapped_files

    other_relay = relays[1] if len(relays) > 1 else deployment.start_relay()
    other_relay.create_api_key()  # a relay syncs its routing table before it responds to a write
    for _ in range(4):
        assert a2a.get_task(other_relay, capability, task["id"])["result"] == task
    assert sorted(len(agent.requests) for agent in agents) == [0, 5]


def test_stopping_relay_cancels_a_task_whose_id_arrives_late(deployment, new_a2a_agent):
    relay, handler = deployment.start_relay(), a2a.EndlessTaskHandler(barrier=RequestBarrier())
    relay.register(new_a2a_agent(None, handler), capability := relay.create_capability(), protocol="a2a")
    assert relay.reach(capability, "work", timeout_ms=1000).problem == (504, "timeout")
    relay.process.terminate()
    handler.barrier.release()
    handler.wait_until_cancelled()
