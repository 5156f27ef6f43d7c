from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.dispatch.histogram import Histogram

latency_lists = st.lists(st.floats(2e-6, 3600), min_size=1)


@given(latency_lists, st.sampled_from([1, 50, 95, 99, 100]))
def test_percentile_is_within_relative_error_bound(samples, percent):
    exact_value = sorted(samples)[ceil(len(samples) * percent / 100) - 1]
    assert Histogram.from_latencies(samples).get_percentile(percent) == pytest.approx(exact_value, rel=0.022)


@given(latency_lists, latency_lists)
def test_merged_histogram_equals_histogram_of_all_samples(first, second):
    merged = Histogram.from_latencies(first)
    merged.merge_from(Histogram.from_latencies(second))
    assert merged.buckets == Histogram.from_latencies(first + second).buckets


def test_empty_histogram_has_no_percentile():
    assert Histogram().get_percentile(50) is None


def test_zero_latency_is_counted():
    assert Histogram.from_latencies([0]).count == 1
