"""The balancers, slow start and outlier detection. Longer simulations are in tests/integration/dispatch."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.dispatch import load_balancer
from agent_reach.dispatch.circuit_breaker import HealthSignal
from agent_reach.dispatch.host_stats import HostStats
from benchmarks.simulation import (
    PoolSimulation,
)

BALANCERS = ["adaptive", "weighted", "least_conn"]


@given(st.sampled_from(BALANCERS), st.lists(st.integers(1, 100), min_size=1, max_size=20), st.integers(1, 500))
def test_sequential_calls_deviate_from_weights_by_less_than_two(balancer, weights, call_count):
    members = [HostStats(weight) for weight in weights]
    call_counts = Counter(load_balancer.select_member(balancer, members, 0) for _ in range(call_count))
    for member in members:
        assert abs(call_counts[member] - call_count * member.weight / sum(weights)) < 2


@pytest.mark.parametrize("balancer", BALANCERS)
def test_concurrent_burst_follows_weights(balancer):
    simulation = PoolSimulation(balancer, [99, 1], 100).run_calls([0] * 300, lambda index, now: (1, True))
    assert simulation.get_traffic_shares() == pytest.approx([0.99, 0.01], abs=0.004)


def test_slow_start_rises_to_full_weight():
    _, new_member = members = [HostStats(), HostStats()]
    new_member.begin_slow_start(0)
    call_counts = [
        Counter(load_balancer.select_member("weighted", members, 1) for _ in range(50))[new_member] for _ in range(5)
    ]
    assert call_counts == sorted(call_counts)
    assert call_counts[0] <= 10
    assert call_counts[-1] == 25
    assert [member.slow_start_began_at for member in members] == [None, None]


attempt_scripts = st.lists(
    st.tuples(st.floats(0, 3), st.floats(0, 30), st.sampled_from(HealthSignal)), min_size=30, max_size=150
)


@given(st.sampled_from(BALANCERS), st.integers(1, 5), attempt_scripts)
def test_selection_always_succeeds_and_conserves_credit(balancer, member_count, script):
    members, in_flight, now = [HostStats(index + 1) for index in range(member_count)], [], 0.0
    for interval, duration, signal in script:
        now += interval
        for entry in [entry for entry in in_flight if entry[0] <= now]:
            in_flight.remove(entry)
            _, member, sample, ended_signal = entry
            if ended_signal is HealthSignal.SUCCESS:
                member.record_response(sample, now)
            member.record_attempt_end(sample, ended_signal, now)
        active_members = load_balancer.exclude_ejected_members(balancer, members, now)
        member = load_balancer.select_member(balancer, active_members, now)
        in_flight.append((now + duration, member, member.record_attempt_start(members, False, now), signal))
    assert sum(member.in_flight for member in members) == len(in_flight)
    assert sum(member.credit for member in members) == pytest.approx(0, abs=1e-6)
