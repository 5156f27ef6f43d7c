from types import SimpleNamespace

import pytest

from agent_reach.dispatch.histogram import Histogram
from routing.observability.recorder import Recorder
from routing.table import RoutingTable
from routing.transports.registry import TransportRegistry


@pytest.mark.parametrize(("series_count", "expected_seconds"), [(200, 1), (1000, 5), (10_000, 20)])
def test_batch_interval_grows_with_series_count(monkeypatch, series_count, expected_seconds):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("routing.observability.recorder.time", clock)
    recorder = Recorder(RoutingTable(TransportRegistry()))
    for index in range(series_count):
        series = "attempt", "capability", f"agent-{index}", "caller", "", "ok"
        recorder.merge_histogram(series, Histogram.from_latencies([1]))
    clock.monotonic = lambda: expected_seconds - 0.01
    assert not recorder.is_batch_due
    clock.monotonic = lambda: expected_seconds
    assert recorder.is_batch_due
