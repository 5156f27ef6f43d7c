"""Roll-ups and retention of stored statistics and log rows."""

import tracemalloc
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agent_reach.dispatch.histogram import Histogram
from routing import actions
from routing.models import CallLogEntry, FailedAttempt, IdempotencyRecord, SessionAffinity, Statistic
from routing.observability import stats_store
from routing.observability.stats_queries import summarize_stats

pytestmark = pytest.mark.usefixtures("db")

REQUIRED_LOG_FIELDS = {"status": 0, "latency_ms": 0, "payload_bytes": 0, "attempts": [], "passed_over": {}}

# Each record is (age in seconds, latencies, agent_id).
record_batches = st.lists(
    st.tuples(st.integers(0, 9000), st.lists(st.floats(0.001, 9), min_size=1), st.sampled_from("ab"))
)


def build_record(age, latencies, agent_id="a"):
    series = "attempt", "capability", agent_id, "caller", "", "ok"
    return timezone.now() - age, series, Histogram.from_latencies(latencies)


def store_copies(row, row_count):
    """Store `row` and copies of it, `row_count` in all. SQL makes the copies much faster than the ORM does."""
    row.save()
    table, names = row._meta.db_table, [field.column for field in row._meta.fields if not field.primary_key]
    columns = [f'"{name}"' for name in names]
    values = [f'"{name}" || n' if name in ("key", "digest") else f'"{name}"' for name in names]  # unique columns
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) "
            "WITH RECURSIVE copies(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < %s) "
            f"SELECT {', '.join(values)} FROM {table}, copies WHERE id = %s",
            [row_count, row.pk],
        )


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(record_batches, max_size=4))
def test_repeated_roll_up_counts_each_sample_once(batches):
    Statistic.objects.all().delete()
    all_latencies = []
    for batch in batches:
        records = [build_record(timedelta(seconds=age), latencies, agent_id) for age, latencies, agent_id in batch]
        stats_store.store_records(records)
        all_latencies += [latency for _, latencies, _ in batch for latency in latencies]
        stats_store.roll_up_statistics()
        stats_store.roll_up_statistics()
    for window in (timedelta(days=1), timedelta(days=30)):  # read from minute rows, and from hour rows
        for grouping in ("caller", "capability"):
            summary = summarize_stats("attempt", grouping, window).get(grouping)
            assert (summary.latency.buckets if summary else {}) == Histogram.from_latencies(all_latencies).buckets
    row_keys = Statistic.objects.values_list("period", "start", *Statistic.SERIES_FIELDS)
    assert len(row_keys) == len(set(row_keys))


def test_percentiles_come_from_merged_histograms():
    stats_store.store_records([build_record(timedelta(minutes=2), [0.01] * 990), build_record(timedelta(0), [5] * 5)])
    stats_store.roll_up_statistics()
    summary = summarize_stats("attempt", "agent_id", timedelta(minutes=5))["a"]
    assert summary.get_percentile_ms(99) == pytest.approx(10, rel=0.03)


def test_roll_up_sleeps_between_batches(monkeypatch):
    unprocessed_rows, counts_at_sleep = Statistic.objects.filter(period="flush"), []
    fake_time = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: counts_at_sleep.append(unprocessed_rows.count()))
    monkeypatch.setattr(stats_store, "time", fake_time)
    stats_store.store_records([build_record(timedelta(0), [1])] * 500)
    stats_store.roll_up_statistics()
    assert counts_at_sleep == [300, 100]
    assert unprocessed_rows.count() == 0


def test_roll_up_cost_of_one_endpoint_does_not_grow_with_its_pool():
    if connection.vendor != "sqlite":
        pytest.skip("It counts the instructions of SQLite's virtual machine.")
    now = timezone.now()

    def count_roll_up_steps(endpoint_count):
        steps, histogram = [], Histogram.from_latencies([1])
        series = [("call", "pool", f"agent-{index}", "caller", "", "ok") for index in range(endpoint_count)]
        stats_store.store_records([(now, series_key, histogram) for series_key in series])
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        stats_store.roll_up_statistics()
        connection.connection.set_progress_handler(None, 0)
        return len(steps)

    count_roll_up_steps(1)
    baseline_step_count = count_roll_up_steps(1)
    count_roll_up_steps(200)
    assert count_roll_up_steps(1) < 1.5 * baseline_step_count


def test_minute_rows_are_kept_2_days_and_hour_rows_90_days():
    stats_store.store_records([build_record(timedelta(days=days), [1]) for days in (1.9, 2.1, 89, 91)])
    stats_store.roll_up_statistics()
    actions.prune_expired_rows()
    assert Statistic.objects.filter(period="minute", kind="attempt").count() == 1
    assert Statistic.objects.filter(period="hour", kind="attempt").count() == 3


def test_call_log_keeps_successes_2_days_and_failures_30_days():
    for outcome, age_days, row_count in [("ok", 1, 2), ("ok", 3, 2500), ("timeout", 29, 3), ("timeout", 31, 2)]:
        logged_at = timezone.now() - timedelta(days=age_days)
        store_copies(CallLogEntry(outcome=outcome, at=logged_at, **REQUIRED_LOG_FIELDS), row_count)
    actions.prune_expired_rows()
    assert sorted(CallLogEntry.objects.values_list("outcome", flat=True)) == ["ok"] * 2 + ["timeout"] * 3


def test_pruning_empties_every_per_call_table_in_constant_memory():
    expired_at = timezone.now() - timedelta(days=100)
    row_factories = {
        CallLogEntry: lambda name, at: CallLogEntry(at=at, detail="x" * 200, **REQUIRED_LOG_FIELDS),
        FailedAttempt: lambda name, at: FailedAttempt(at=at),
        IdempotencyRecord: lambda name, at: IdempotencyRecord(key=name, claimed_at=at, overdue_at=at),
        SessionAffinity: lambda name, at: SessionAffinity(digest=name, used_at=at),
        Statistic: lambda name, at: Statistic(period="hour", kind="route", start=at),
    }

    def measure_peak_bytes(expired_row_count):
        for model, build_row in row_factories.items():
            model.objects.all().delete()
            build_row("new", timezone.now()).save()
            store_copies(build_row("old", expired_at), expired_row_count)
            assert model.objects.count() == expired_row_count + 1
        tracemalloc.start()
        actions.prune_expired_rows()
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [model.objects.count() for model in row_factories] == [1] * len(row_factories)
        return peak_bytes

    baseline_bytes = measure_peak_bytes(1200)
    assert measure_peak_bytes(12_000) < baseline_bytes + 300_000
