"""Statistical properties of the balancers, each over thousands of simulated calls."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import (
    LONG_TAIL_DISTRIBUTIONS,
    PoolSimulation,
    compute_max_weight_deviation,
    count_failed_or_slow_calls,
    simulate_healthy_pool,
)
from benchmarks.support.fault_model import FAULTS, LoadProfile, apply_fault, sample_narrow_latency

CALLS_PER_SECOND = 40


def list_arrival_times(duration_seconds):
    return [index / CALLS_PER_SECOND for index in range(duration_seconds * CALLS_PER_SECOND)]


@pytest.mark.parametrize(("balancer", "expected_share"), [("least_conn", 0.2), ("weighted", 0.5)])
def test_share_of_slower_endpoint_depends_on_balancer(balancer, expected_share):
    simulation = PoolSimulation(balancer, [1, 1], 100)
    simulation.run_calls(list_arrival_times(60), lambda index, now: (1 if index else 0.25, True))
    assert simulation.get_traffic_shares()[1] == pytest.approx(expected_share, abs=0.02)


def test_endpoint_that_fails_fast_gains_no_traffic():
    random, simulation = Random(1), PoolSimulation("adaptive", [1, 1], 9)
    simulation.run_calls(
        list_arrival_times(60), lambda index, now: apply_fault("flaky" if index else None, 0.5, random)
    )
    assert simulation.get_traffic_shares()[1] < 0.1


def test_healthy_minority_gets_most_traffic():
    simulation = PoolSimulation("adaptive", [1] * 3, 9)
    simulation.run_calls(list_arrival_times(60), lambda index, now: (0.6 if index and now > 10 else 0.06, True))
    assert simulation.get_traffic_shares(since=15)[0] > 0.8


@pytest.mark.parametrize(
    "profile", [LoadProfile(5, 40, 0.06, 20), LoadProfile(20, 200, 0.005, 10), LoadProfile(3, 1, 20, 1800)], ids=str
)
def test_fault_affects_at_most_quarter_as_many_calls_as_under_least_conn(profile):
    adaptive_count, baseline_count = (
        sum(count_failed_or_slow_calls(balancer, profile, fault, seed=7) for fault in FAULTS)
        for balancer in ("adaptive", "least_conn")
    )
    assert 0 < adaptive_count <= baseline_count / 4


@settings(max_examples=25)
@given(st.integers(2, 20), st.floats(0.005, 20), st.floats(0.05, 1), st.sampled_from(FAULTS), st.integers(1, 99))
def test_fault_is_detected_within_few_calls_at_any_scale(endpoint_count, latency, in_flight_per_endpoint, fault, seed):
    rate = endpoint_count * in_flight_per_endpoint / latency
    profile = LoadProfile(endpoint_count, rate, latency, 200 * endpoint_count / rate)
    probe_count = profile.fault_seconds // 300  # an ejection lasts at most 5 minutes
    assert count_failed_or_slow_calls("adaptive", profile, fault, seed) <= 8 + probe_count


@pytest.mark.parametrize("distribution", LONG_TAIL_DISTRIBUTIONS)
@pytest.mark.parametrize(("rate", "latency"), [(40, 0.06), (5, 20)])
def test_long_tailed_latency_is_not_treated_as_fault(distribution, rate, latency):
    arrival_times = LoadProfile(0, rate, latency, 3000 / rate).generate_arrivals(Random(3))
    simulation = simulate_healthy_pool([1, 2, 2], arrival_times, latency, LONG_TAIL_DISTRIBUTIONS[distribution])
    assert compute_max_weight_deviation(simulation) < 0.2
    assert simulation.breaker_trip_count == 0


def test_batches_of_long_tailed_calls_follow_weights():
    arrival_times = [600.0 * batch_index for batch_index in range(30) for _ in range(100)]
    simulation = simulate_healthy_pool([1, 2, 2], arrival_times, 1, LONG_TAIL_DISTRIBUTIONS["log-normal, sigma 1"])
    assert compute_max_weight_deviation(simulation) < 0.2


@pytest.mark.parametrize("latency", [0.06, 2])
@pytest.mark.parametrize("weights", [[99, 1], [1, 2, 2]], ids=str)
def test_pool_wide_error_rate_does_not_change_shares(weights, latency):
    simulation = simulate_healthy_pool(weights, list_arrival_times(300), latency, sample_narrow_latency, 0.02)
    assert compute_max_weight_deviation(simulation) < 0.2


@pytest.mark.parametrize("fault", ["hung", "slow", "failing"])
def test_recovered_endpoint_regains_its_share_gradually(fault):
    random = Random(1)

    def get_response(index, now):
        return apply_fault(fault if index == 0 and 10 < now < 30 else None, 0.06, random)

    simulation = PoolSimulation("adaptive", [1] * 5, 1).run_calls(list_arrival_times(150), get_response)
    times = [call.started_at for call in simulation.calls if call.endpoint_index == 0 and call.started_at > 30]
    assert times[0] < 60
    assert times[1] - times[0] > times[2] - times[1] > times[3] - times[2]
    assert simulation.get_traffic_shares(since=90)[0] == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_pool_wide_slowdown_keeps_traffic_spread(seed):
    random = Random(seed)

    def get_response(index, now):
        return sample_narrow_latency(random) * (0.6 if 10 < now < 25 else 0.06), True

    simulation = PoolSimulation("adaptive", [1] * 6, 9).run_calls(list_arrival_times(90), get_response)
    for start in range(10, 60, 5):
        call_counts = Counter(call.endpoint_index for call in simulation.calls if start <= call.started_at < start + 5)
        assert max(call_counts.values()) / call_counts.total() < 0.4
    assert simulation.get_traffic_shares(since=70) == pytest.approx([1 / 6] * 6, abs=0.01)
