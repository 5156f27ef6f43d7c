"""Latency drift findings, from stored statistics."""

from random import Random

import pytest

from console import tasks
from console.models import Finding
from console.queries.fleet_status import FleetStatus
from registry.models import Settings
from routing.observability import stats_store
from routing.observability.stats_queries import HOUR
from tests.support.console import dismiss_finding
from tests.support.factories import create_endpoints, generate_latency_histogram

pytestmark = pytest.mark.usefixtures("db")


def build_record(timestamp, agent_id, histogram):
    return timestamp, ("attempt", "summarize", agent_id, "caller", "", "ok"), histogram


@pytest.fixture
def simulate_traffic(clock):
    """A function that advances the clock with each agent at a median latency, and returns the active findings."""
    rng = Random(1)
    clock.advance(minutes=10)

    def simulate_traffic(minute_count, **median_by_agent_id):
        records = []
        for _ in range(minute_count):
            for agent_id, median in median_by_agent_id.items():
                records.append(build_record(clock.now, agent_id, generate_latency_histogram(rng, 150, median, 0.2)))
            clock.advance(minutes=1)
        stats_store.store_records(records)
        tasks.detect_latency_drift()
        return FleetStatus.load(Settings.load_current()).findings

    return simulate_traffic


@pytest.fixture
def finding(simulate_traffic):
    """The finding of the endpoint `a`, whose latency rose from 0.1 s to 1 s, and has been 2 s for the last hour."""
    create_endpoints("summarize", "a")
    simulate_traffic(4, a=0.1)
    (finding,) = simulate_traffic(2, a=1)
    simulate_traffic(60, a=2)
    return finding


@pytest.mark.parametrize("minute", [10, 50])  # the current hour is evaluated only once it is half over
def test_gradual_drift_is_detected_in_rolled_up_statistics(clock, minute):
    rng = Random(1)
    clock.advance(minutes=minute)
    create_endpoints("summarize", "steady", "drifting")
    records = []
    for hours_ago in range(96):
        for agent_id, factor in (("steady", 1), ("drifting", max(1, 2 - hours_ago / 24))):
            histogram = generate_latency_histogram(rng, 500, 0.5 * factor, 0.2)
            records.append(build_record(clock.now - HOUR * hours_ago, agent_id, histogram))
    stats_store.store_records(records)
    stats_store.roll_up_statistics()
    tasks.detect_latency_drift()
    (finding,) = Finding.filter_active()
    assert finding.title == "drifting has elevated latency"
    assert finding.evidence.startswith(("p99 1.5 s, baseline ", "p99 1.6 s, baseline "))
    assert 0.7 <= finding.baseline_p99 < 0.9


def test_finding_keeps_its_baseline_while_endpoint_is_slow(finding):
    current_finding = Finding.filter_active().get()
    assert current_finding.baseline_p99 == finding.baseline_p99
    assert current_finding.raised_at == finding.raised_at
    assert current_finding.evidence.startswith("p99 3.")


def test_finding_clears_when_latency_recovers(finding, simulate_traffic):
    simulate_traffic(3, a=0.1)
    assert Finding.objects.get().cleared_at


def test_finding_clears_after_a_day_without_calls(finding, simulate_traffic):
    assert simulate_traffic(6 * 60) == [finding]
    simulate_traffic(20 * 60)
    assert Finding.objects.get().cleared_at


def test_dismissal_accepts_new_baseline(finding, simulate_traffic):
    dismiss_finding(finding)
    simulate_traffic(1, a=2)
    assert Finding.objects.get().cleared_at


def test_largest_slowdown_is_listed_first(simulate_traffic):
    create_endpoints("summarize", "dependent", "summarizer")
    simulate_traffic(4, dependent=0.2, summarizer=0.1)
    findings = simulate_traffic(2, dependent=1.1, summarizer=1)
    assert [finding.agent_id for finding in findings] == ["summarizer", "dependent"]
