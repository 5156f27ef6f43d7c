import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.dispatch.adaptive_timeout import LatencyPercentiles, LatencyWindow
from agent_reach.dispatch.histogram import Histogram
from agent_reach.wire.policy import TimeoutConfig

BASE_TIMEOUT_SECONDS = 2
LONG_TAIL = [3] * 97 + [10] * 3


def compute_timeout(latencies, remaining_seconds=120, **config):
    percentiles = LatencyPercentiles.from_histogram(Histogram.from_latencies(latencies))
    return percentiles.compute_timeout(BASE_TIMEOUT_SECONDS, remaining_seconds, TimeoutConfig(**config))


def test_timeout_is_at_least_base():
    assert compute_timeout([0.1] * 100) == BASE_TIMEOUT_SECONDS


def test_timeout_is_at_least_twice_p95():
    assert compute_timeout([3] * 100) == pytest.approx(6, rel=0.03)


@pytest.mark.parametrize(("scale_by_p99", "expected_seconds"), [(True, 12), (False, 6)])
def test_timeout_follows_p99_if_enabled(scale_by_p99, expected_seconds):
    assert compute_timeout(LONG_TAIL, scale_by_p99=scale_by_p99) == pytest.approx(expected_seconds, rel=0.03)


def test_timeout_is_base_if_dynamic_timeout_is_disabled():
    assert compute_timeout(LONG_TAIL, dynamic_enabled=False) == BASE_TIMEOUT_SECONDS


def test_timeout_needs_20_samples():
    assert compute_timeout([0.1] * 19) is None
    assert compute_timeout([0.1] * 20) == BASE_TIMEOUT_SECONDS


@given(st.floats(0.001, 5), st.floats(0.01, 100))
def test_base_timeout_leaves_time_for_second_attempt(latency, remaining_seconds):
    adaptive_seconds = compute_timeout([latency] * 20, remaining_seconds=1e-9)
    timeout_seconds = compute_timeout([latency] * 20, remaining_seconds)
    assert timeout_seconds >= adaptive_seconds
    if remaining_seconds >= 2 * adaptive_seconds:
        assert timeout_seconds + adaptive_seconds <= remaining_seconds * 1.000001


@pytest.fixture
def window():
    window = LatencyWindow()
    for second in range(400):
        window.add_sample(9 if second < 60 else 1, second)
    return window


def test_window_covers_five_minutes(window):
    histogram = window.build_histogram(400)
    assert histogram.get_percentile(100) == pytest.approx(1, rel=0.03)
    assert 270 <= histogram.count <= 300


def test_window_keeps_last_100_samples_under_low_traffic(window):
    assert window.build_histogram(100_000).count == 100
