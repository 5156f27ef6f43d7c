"""Request options, registrations and stored sessions reach the state machine, which tests/unit/dispatch covers."""

from collections import Counter

import pytest

from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason
from tests.support.polling import run_concurrently
from tests.support.stubs.stub_agent import count_calls

WEIGHTED = {"balancer": "weighted"}


def collect_agent_ids(caller, capability, call_count=6, **options):
    return {caller.reach(capability, **options).assert_ok()["agent_id"] for _ in range(call_count)}


@pytest.fixture
def zoned_agents(admin, capability, new_agent):
    agents = [new_agent() for _ in range(3)]
    for agent, zone in zip(agents, "aab", strict=True):
        admin.register(agent, capability, metadata={"dc": zone, "gpu": zone == "b"})
    return agents


def test_calls_follow_registered_weights(admin, caller, new_agent):
    capability, agents = admin.create_capability(policy=WEIGHTED), [new_agent() for _ in range(3)]
    for agent, weight in zip(agents, (1, 2, 2), strict=True):
        admin.register(agent, capability, weight=weight)
    collect_agent_ids(caller, capability, 10)
    assert [count_calls(agent) for agent in agents] == [2, 4, 4]


def test_endpoint_that_joins_active_pool_has_slow_start(admin, caller, pool, new_agent):
    capability, _ = pool({}, policy=WEIGHTED)
    caller.reach(capability).assert_ok()
    admin.register(joined_agent := new_agent(), capability)
    collect_agent_ids(caller, capability, 20)
    assert 1 <= count_calls(joined_agent) <= 6


def test_prefer_selects_matching_endpoints(caller, capability, zoned_agents):
    assert collect_agent_ids(caller, capability, prefer={"dc": "a"}) == {agent.id for agent in zoned_agents[:2]}


def test_require_excludes_other_endpoints(caller, capability, zoned_agents):
    assert collect_agent_ids(caller, capability, require={"dc": "b", "gpu": True}) == {zoned_agents[2].id}
    zoned_agents[2].stop()
    response = caller.reach(capability, require={"dc": "b"})
    assert response.problem == (503, "no_endpoint")
    assert response["passed_over"][zoned_agents[0].id] == SkipCode.METADATA_MISMATCH.value


def test_call_log_has_skip_reason_of_each_endpoint(
    shared_deployment, admin, caller, capability, zoned_agents, new_agent
):
    admin.register(drained_agent := new_agent(), capability)
    admin.patch(f"/api/endpoints/{drained_agent.id}", drained=True).assert_ok()
    entry = shared_deployment.wait_for_call_log_entry(caller.reach(capability, prefer={"dc": "a"}))
    assert entry["passed_over"] == {
        zoned_agents[1].id: str(SkipReason(SkipCode.NOT_SELECTED, "adaptive")),
        zoned_agents[2].id: SkipCode.NOT_PREFERRED.value,
        drained_agent.id: SkipCode.DRAINED.value,
    }


def test_unchecked_endpoint_serves_only_while_healthy_one_is_throttled(admin, caller, pool, new_agent):
    capability, _ = pool({"status": 429, "headers": {"Retry-After": "60"}})
    agent = new_agent(health_status=503)
    admin.post("/api/register", agent_id=agent.id, capabilities=[capability], health_check_url=agent.health_url)
    assert [caller.reach(capability).status for _ in range(2)] == [502, 200]


def test_fallback_chain_serves_call_without_grant(admin, pool):
    last_fallback, fallback_agent = pool({})
    capability, agent = pool({}, fallback=admin.create_capability(fallback=last_fallback))
    agent.stop()
    response = admin.create_api_key(reaches=[capability]).reach(capability).assert_ok()
    assert response["agent_id"] == fallback_agent.id
    assert response["fallback"] == last_fallback
    assert fallback_agent.calls[0].headers["Reach-Capability"] == last_fallback


def test_fallback_in_cycle_enforces_its_own_schema(admin, caller, pool):
    fallback, agent = pool({}, default_version="1")
    admin.post(f"/api/capabilities/{fallback}/schemas", version="1", input_schema={"type": "string"}).assert_ok()
    capability = admin.create_capability(fallback=fallback)
    admin.post("/api/capabilities", name=fallback, fallback=capability).assert_ok()
    assert caller.reach(capability, 7).problem == (503, "no_endpoint")
    assert agent.calls == []
    caller.reach(capability, "seven").assert_ok()


def test_sticky_session_pins_each_api_key(admin, pool):
    capability, *agents = pool({}, {}, policy={"sticky_session": True})
    for agent in agents:
        assert collect_agent_ids(admin.create_api_key(reaches=["*"]), capability) == {agent.id}


def test_large_pool_never_selects_deregistered_endpoint(admin, caller, capability, new_agent):
    url, agent_ids = new_agent().url, [f"{capability}-{index}" for index in range(24)]
    admin.post("/api/capabilities", name=capability, policy=WEIGHTED).assert_ok()
    for agent_id in agent_ids:
        admin.post("/api/register", agent_id=agent_id, capabilities=[capability], url=url).assert_ok()
    caller.reach(capability).assert_ok()
    for agent_id in agent_ids[:3]:
        admin.delete(f"/api/endpoints/{agent_id}").assert_ok()
    assert collect_agent_ids(caller, capability, 42) <= set(agent_ids[3:])
    for agent_id in agent_ids[3:]:
        admin.delete(f"/api/endpoints/{agent_id}")


class TestSessionsAcrossRelays:
    @pytest.fixture
    def session_pool(self, relays, new_agent):
        capability, agents = relays[0].create_capability(policy=WEIGHTED), [new_agent() for _ in range(3)]
        for agent in agents:
            relays[0].register(agent, capability)
        relays[-1].wait_for_endpoint(agents[-1])
        return capability, agents

    @staticmethod
    def list_session_endpoints(relay, capability):
        return [relay.reach(capability, session=f"user {index}").assert_ok()["agent_id"] for index in range(9)]

    def test_sessions_stay_when_endpoint_joins(self, relays, session_pool, new_agent):
        capability, agents = session_pool
        agent_ids = self.list_session_endpoints(relays[0], capability)
        assert Counter(agent_ids) == {agent.id: 3 for agent in agents}
        relays[0].register(joined_agent := new_agent(), capability)
        relays[-1].wait_for_endpoint(joined_agent)
        assert self.list_session_endpoints(relays[-1], capability) == agent_ids

    def test_only_sessions_of_stopped_endpoint_move_and_only_once(self, relays, session_pool):
        capability, (stopped_agent, *_) = session_pool
        old_ids = self.list_session_endpoints(relays[0], capability)
        stopped_agent.stop()
        new_ids = self.list_session_endpoints(relays[0], capability)
        assert {old_id for old_id, new_id in zip(old_ids, new_ids, strict=True) if old_id != new_id} == {
            stopped_agent.id
        }
        assert stopped_agent.id not in new_ids
        assert self.list_session_endpoints(relays[-1], capability) == new_ids
        stopped_agent.start()
        for relay in relays:
            assert self.list_session_endpoints(relay, capability) == new_ids

    def test_concurrent_first_calls_select_one_endpoint(self, relays, session_pool):
        def send_call(index):
            return relays[index % len(relays)].reach(session_pool[0], session="user").assert_ok()["agent_id"]

        assert len(set(run_concurrently(20, send_call))) == 1
