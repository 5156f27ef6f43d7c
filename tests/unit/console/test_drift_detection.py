import math
from random import Random
from typing import NamedTuple

import pytest

from agent_reach.dispatch.histogram import Histogram
from console.findings.drift_detection import detect_gradual_drift, detect_step_change
from tests.support.factories import generate_latency_histogram

SEEDS = range(12)


class Workload(NamedTuple):
    calls_per_hour: int
    latency_sigma: float
    hourly_noise: float
    daily_peak_ratio: float


WORKLOADS = [
    Workload(40, 0.3, 0.05, 1),
    Workload(100, 0.5, 0.1, 2),
    Workload(150, 0.4, 0.1, 3),
    Workload(150, 0.3, 0.15, 1),
]


def generate_hours(seed, workload, day_count, get_factor=lambda hours_ago: 1):
    """Return one histogram per hour, oldest first. `get_factor` scales each hour's latency."""
    rng = Random(seed)
    phase = rng.uniform(0, 2 * math.pi)

    def generate_hour(hours_ago):
        if hours_ago % 24 >= 12:  # outside the longest window, so never compared
            return Histogram()
        cycle = math.sin(phase + 2 * math.pi * hours_ago / 24)
        median = 0.3 * workload.daily_peak_ratio ** (cycle / 2) * rng.lognormvariate(0, workload.hourly_noise)
        call_count = round(workload.calls_per_hour * (1 + 0.5 * cycle))
        return generate_latency_histogram(rng, call_count, median * get_factor(hours_ago), workload.latency_sigma)

    return [generate_hour(hours_ago) for hours_ago in reversed(range(24 * day_count))]


def get_doubling_factor(hours_ago):
    return max(1, 2 - hours_ago / 24)


@pytest.mark.parametrize("day_count", [2, 9])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_noise_and_daily_cycle_are_not_drift(workload, day_count):
    assert [seed for seed in SEEDS if detect_gradual_drift(generate_hours(seed, workload, day_count))] == []


@pytest.mark.parametrize("day_count", [2, 9])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_p99_that_doubles_over_a_day_is_drift(workload, day_count):
    drifts = [detect_gradual_drift(generate_hours(seed, workload, day_count, get_doubling_factor)) for seed in SEEDS]
    assert drifts.count(None) <= 1


def test_doubled_tail_with_constant_median_is_drift():
    rng = Random(1)

    def generate_hour(hours_ago):
        body = generate_latency_histogram(rng, 290, 0.2, 0.2)
        tail = generate_latency_histogram(rng, 10, 0.7 * get_doubling_factor(hours_ago), 0.15)
        return Histogram.from_histograms([body, tail])

    drift = detect_gradual_drift([generate_hour(hours_ago) for hours_ago in reversed(range(96))])
    assert drift.p99 / drift.baseline_p99 == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(
    "get_factor",
    [
        pytest.param(lambda hours_ago: 5 if hours_ago == 1 else 1, id="one-hour spike"),
        pytest.param(lambda hours_ago: 2 if hours_ago % 168 < 24 else 1, id="weekly cycle"),
        pytest.param(lambda hours_ago: 3 if 2 <= hours_ago < 12 else 1, id="recovered"),
        pytest.param(lambda hours_ago: 1 / get_doubling_factor(hours_ago), id="speedup"),
    ],
)
def test_change_that_is_not_a_sustained_unusual_increase_is_not_drift(get_factor):
    assert detect_gradual_drift(generate_hours(1, WORKLOADS[3], 9, get_factor)) is None


def test_past_incident_does_not_hide_drift():
    def get_factor(hours_ago):
        return 6 if 48 <= hours_ago < 72 else get_doubling_factor(hours_ago)

    assert detect_gradual_drift(generate_hours(1, WORKLOADS[1], 9, get_factor))


@pytest.mark.parametrize(
    ("history_minutes", "slow_minutes", "factor", "is_drift"),
    [(240, 15, 4, True), (5, 2, 4, True), (240, 2, 10, False), (240, 15, 1.5, False), (240, 0, 1, False)],
)
def test_step_change_is_drift_if_large_and_sustained(history_minutes, slow_minutes, factor, is_drift):
    for seed in SEEDS:
        rng = Random(seed)
        medians = [0.1] * (history_minutes - slow_minutes) + [0.1 * factor] * slow_minutes
        minutes = [generate_latency_histogram(rng, 60, median, 0.4) for median in medians]
        assert bool(detect_step_change([Histogram()] * (240 - history_minutes) + minutes, [])) == is_drift


def test_step_change_at_the_same_hour_every_day_is_not_drift():
    rng = Random(1)
    minutes = [generate_latency_histogram(rng, 60, median, 0.4) for median in [0.1] * 225 + [0.4] * 15]
    hours = [generate_latency_histogram(rng, 200, median, 0.4) for median in ([0.1] * 23 + [0.4]) * 4]
    assert detect_step_change(minutes, []) is not None
    assert detect_step_change(minutes, hours) is None
