"""Routing state that must survive SIGKILL of a relay."""

import signal

import pytest

from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier


def test_breaker_and_sessions_survive_killed_relay(deployment, new_agent):
    def list_session_endpoints(relay, sessions):
        return [relay.reach(session_capability, session=name).assert_ok()["agent_id"] for name in sessions]

    relay = deployment.start_relay()
    failing_capability = relay.create_capability(policy={"circuit_breaker": {"open_state_seconds": 600}})
    relay.register(failing_agent := new_agent(status=500), failing_capability)
    session_capability = relay.create_capability(policy={"balancer": "weighted"})
    for _ in range(2):
        relay.register(new_agent(), session_capability)
    for _ in range(5):
        relay.reach(failing_capability)
    endpoint, agent_ids = relay.get_endpoint(failing_agent), list_session_endpoints(relay, "abcd")

    relay.stop(signal.SIGKILL)
    relay = deployment.start_relay()

    assert relay.get_endpoint(failing_agent) == endpoint
    assert relay.reach(failing_capability).problem == (503, "no_endpoint")
    assert len(failing_agent.calls) == 5
    # In reverse order, new round robin assignments would differ from the stored ones.
    assert list_session_endpoints(relay, "dcba") == agent_ids[::-1]


@pytest.mark.production
def test_permits_of_killed_relay_expire(relays, thread_pool, new_agent):
    killed_relay, other_relay = relays
    capability, agent = killed_relay.create_capability(), new_agent(barrier=RequestBarrier())
    killed_relay.register(agent, capability, max_concurrency=2)
    other_relay.wait_for_endpoint(agent)
    for _ in range(2):
        thread_pool.submit(killed_relay.reach, capability)
    wait_until(lambda: agent.in_flight_count == 2)
    killed_relay.stop(signal.SIGKILL)
    wait_until(lambda: agent.in_flight_count == 0)

    futures = [thread_pool.submit(other_relay.reach, capability) for _ in range(4)]
    wait_until(lambda: agent.in_flight_count == 2)
    wait_until(lambda: other_relay.get_endpoint(agent)["backlog"] == 2)
    agent.barrier.release()
    assert {future.result().status for future in futures} == {200}
    assert agent.max_in_flight_count == 2
