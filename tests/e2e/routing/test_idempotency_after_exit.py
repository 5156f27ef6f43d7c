"""Calls with an Idempotency-Key, when their relay is stopped or killed."""

import signal

from tests.support.idempotency import wait_for_replay
from tests.support.polling import run_concurrently, wait_until
from tests.support.ports import is_listening
from tests.support.stubs.stub_agent import RequestBarrier

HEADERS = {"Idempotency-Key": "order-1"}


def test_concurrent_duplicates_run_once_across_relays_and_restarts(deployment, relays, new_agent):
    capability, agent = relays[0].create_capability(), new_agent(delay=0.2)
    relays[0].register(agent, capability)
    relays[-1].wait_for_endpoint(agent)
    responses = run_concurrently(20, lambda index: relays[index % len(relays)].reach(capability, headers=HEADERS))
    (body,) = {response.data for response in responses if response.status != 409}
    wait_for_replay(relays[0], capability, HEADERS)
    relays[0].stop(signal.SIGKILL)
    assert deployment.start_relay().reach(capability, headers=HEADERS).data == body
    assert len(agent.calls) == 1


def test_graceful_shutdown_finishes_and_stores_detached_call(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier())
    relay.register(agent, capability := relay.create_capability())
    relay.abandon_call(capability, agent, headers=HEADERS)
    relay.process.terminate()
    wait_until(lambda: not is_listening(relay.port))
    agent.delay = 0.5  # longer than a relay with no work takes to exit
    agent.barrier.release()
    assert relay.process.wait(30) == 0
    deployment.start_relay().reach(capability, headers=HEADERS).assert_ok()
    assert len(agent.calls) == 1


def test_call_of_killed_relay_is_replayed_as_unknown(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier())
    relay.register(agent, capability := relay.create_capability())
    relay.abandon_call(capability, agent, headers=HEADERS)
    relay.stop(signal.SIGKILL)
    response = wait_for_replay(deployment.start_relay(), capability, HEADERS)
    assert response.problem == (504, "timeout")
    assert response["delivered"] == "unknown"
    assert len(agent.calls) == 1
