"""Queries over the call statistics. Percentiles are computed from merged histograms, never averaged."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any, Literal

from django.db.models import Max, Q, QuerySet, Sum
from django.utils import timezone

from agent_reach.dispatch.histogram import Histogram
from agent_reach.dispatch.outcome import FAILED_CALL_CODES, FAULT_OUTCOMES, TIMED_OUTCOMES, Outcome
from registry.actions.health import RETIRE_AFTER
from registry.models import Endpoint
from routing.actions import STATISTICS_RETENTION
from routing.models import Statistic, decode_histogram
from routing.observability.recorder import MAX_BATCH_SECONDS

Period, Kind = Statistic.Period, Statistic.Kind
Grouping = Literal["agent_id", "capability", "caller"]

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)
# A call is timestamped when its batch closes, at the first flush after the batch is due.
MAX_TIMESTAMP_DELAY = timedelta(seconds=MAX_BATCH_SECONDS + 2)
_EPOCH = datetime.fromtimestamp(0, UTC)
# For each (kind, grouping): the most aggregated kind that still has the grouping field.
_TOTAL_KIND_BY_QUERY = {
    ("attempt", "agent_id"): Kind.ENDPOINT,
    ("attempt", "capability"): Kind.ENDPOINT,
    ("call", "capability"): Kind.CAPABILITY,
    ("call", "caller"): Kind.ROUTE,
}


@dataclass
class StatsSummary:
    """Outcome counts and the latency histogram of a group of calls or attempts."""

    outcomes: Counter[str] = field(default_factory=Counter)
    latency: Histogram = field(default_factory=Histogram)

    @classmethod
    def from_summaries(cls, summaries: Iterable["StatsSummary"]) -> "StatsSummary":
        total = cls()
        for summary in summaries:
            total.outcomes.update(summary.outcomes)
            total.latency.merge_from(summary.latency)
        return total

    @property
    def count(self) -> int:
        return self.outcomes.total()

    @property
    def fault_count(self) -> int:
        """The number of attempts that failed because of their endpoint."""
        return sum([count for outcome, count in self.outcomes.items() if outcome in FAULT_OUTCOMES])

    @property
    def failed_call_count(self) -> int:
        """The number of valid calls that got no result."""
        return sum([count for outcome, count in self.outcomes.items() if outcome in FAILED_CALL_CODES])

    def get_percentile_ms(self, percent: float) -> float | None:
        seconds = self.latency.get_percentile(percent)
        return None if seconds is None else round(seconds * 1000, 3)


@dataclass(frozen=True)
class TimeBuckets:
    """`count` consecutive intervals of length `step`: whole minutes, or whole hours if `step` is an hour or more."""

    since: datetime
    step: timedelta
    count: int


def floor_time(timestamp: datetime, step: timedelta) -> datetime:
    return timestamp - (timestamp - _EPOCH) % step


def get_finest_period(since: datetime) -> str:
    """Return the finest period whose retention reaches back to `since`."""
    return Period.MINUTE if timezone.now() - since < STATISTICS_RETENTION[Period.MINUTE] else Period.HOUR


def query_rows(kind: str, period: str, since: datetime, **filters: Any) -> QuerySet[Statistic]:
    """Return the rolled-up rows and the rows that await roll-up, in one query so that none is missed or read twice.

    `since` is rounded down to the start of its `period`.
    """
    source_kind = Statistic.TOTALS[Kind(kind)][0] if kind in Statistic.TOTALS else kind
    filters["start__gte"] = floor_time(since, MINUTE if period == Period.MINUTE else HOUR)
    # Repeat the filters on both sides of the OR, so that each side can use a full index.
    return Statistic.objects.filter(
        Q(period=period, kind=kind, **filters) | Q(period=Period.FLUSH, kind=source_kind, **filters)
    )


def is_serving_calls(endpoint: Endpoint) -> bool:
    """Return whether an attempt succeeded after `endpoint.health_since`, either recently or with no fault since."""
    attempts = query_rows(Kind.ENDPOINT, Period.MINUTE, endpoint.health_since, agent_id=endpoint.agent_id)
    successes = attempts.filter(outcome=Outcome.OK, start__gte=endpoint.health_since)
    succeeded_at = successes.aggregate(latest=Max("start"))["latest"]
    if succeeded_at is None:
        return False
    is_recent = succeeded_at > timezone.now() - RETIRE_AFTER
    return is_recent or not attempts.filter(outcome__in=FAULT_OUTCOMES, start__gt=succeeded_at).exists()


def count_outcomes(
    kind: str, period: str, since: datetime, group_by: str, **filters: Any
) -> defaultdict[str, StatsSummary]:
    """Return outcome counts by `group_by`, without latency, so that the database can aggregate them."""
    summaries: defaultdict[str, StatsSummary] = defaultdict(StatsSummary)
    for name, outcome, count in sum_counts(query_rows(kind, period, since, **filters), group_by, "outcome"):
        summaries[name].outcomes[outcome] = count
    return summaries


def sum_counts(queryset: QuerySet[Statistic], *group_by: str) -> list[tuple[Any, ...]]:
    """Return one tuple per group: its `group_by` values, and then its total count."""
    return list(queryset.values_list(*group_by).annotate(total=Sum("count")))


def summarize_stats(
    kind: str, group_by: Grouping, duration: timedelta, period: str = "", **filters: Any
) -> dict[str, StatsSummary]:
    """Return a summary of the last `duration` for each value of `group_by`."""
    since = timezone.now() - duration
    kind = _TOTAL_KIND_BY_QUERY.get((kind, group_by), kind)
    summaries: defaultdict[str, StatsSummary] = defaultdict(StatsSummary)
    period = period or get_finest_period(since)
    # 60 periods per query bound the memory use. Boundaries are whole hours, so no roll-up moves a count across one.
    step = HOUR if period == Period.MINUTE else 60 * HOUR
    boundaries = [floor_time(since, HOUR) + step * index for index in range(1, duration // step + 1)]
    for start, end in pairwise([since, *boundaries, since + duration + DAY]):
        queryset = query_rows(kind, period, start, start__lt=end, **filters)
        for name, *values in queryset.values_list(group_by, "outcome", "count", "buckets").iterator():
            _add_row_to_summary(summaries[name], kind, *values)
    return dict(summaries)


def query_time_series(
    kind: str, group_by: Grouping, buckets: TimeBuckets, **filters: Any
) -> defaultdict[str, list[StatsSummary]]:
    """Return one summary per time bucket for each value of `group_by`."""
    since, step = buckets.since, buckets.step
    series: defaultdict[str, list[StatsSummary]] = defaultdict(lambda: [StatsSummary() for _ in range(buckets.count)])
    period = Period.MINUTE if step < HOUR else Period.HOUR
    queryset = query_rows(kind, period, since, start__lt=since + step * buckets.count, **filters)
    for name, start, *values in queryset.values_list(group_by, "start", "outcome", "count", "buckets"):
        _add_row_to_summary(series[name][(start - since) // step], kind, *values)
    return series


def _add_row_to_summary(summary: StatsSummary, kind: str, outcome: str, count: int, buckets: bytes) -> None:
    summary.outcomes[outcome] += count
    # Exclude timed-out calls from latency, since the caller's deadline determined their duration.
    if outcome == "ok" or (outcome in TIMED_OUTCOMES and kind in (Kind.ATTEMPT, Kind.ENDPOINT)):
        summary.latency.merge_from(decode_histogram(buckets))
