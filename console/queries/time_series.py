"""The latency, traffic and health events of one endpoint or capability over a selected time span."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.utils import timezone

from console import charts, formatting
from console.charts import Chart, EventMarker, TimeAxis
from console.severity import Severity
from registry.models import JournalEntry
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, HOUR, MINUTE, Grouping, Kind, Period, StatsSummary

SPANS = {  # name: (bucket width, bucket count, tick interval)
    "1h": (MINUTE, 60, 10 * MINUTE),
    "6h": (5 * MINUTE, 72, HOUR),
    "24h": (15 * MINUTE, 96, 4 * HOUR),
    "7d": (HOUR, 168, DAY),
    "30d": (6 * HOUR, 120, 5 * DAY),
}
SEVERITY_BY_EVENT = {
    "unreachable": Severity.CRITICAL,
    "retired": Severity.CRITICAL,
    "breaker_open": Severity.CRITICAL,
    "healthy": Severity.OK,
    "breaker_closed": Severity.OK,
}
MAX_EVENTS, MAX_EVENTS_PER_TOOLTIP, MAX_SHOWN_CALLERS = 1000, 3, 25


class CallerStats(NamedTuple):
    name: str
    total_count: int
    failed_count: int


class TimeSeries(NamedTuple):
    span: str
    unit: str  # "Attempts" for an endpoint, "Calls" for a capability
    total: StatsSummary
    failed_count: int
    latency_chart: Chart
    traffic_chart: Chart
    callers: list[CallerStats]
    hidden_caller_count: int


def load_for_endpoint(agent_id: str, span: str) -> TimeSeries:
    events = JournalEntry.objects.filter(topic="endpoint", subject=agent_id)
    return _load_time_series(Kind.ENDPOINT, Kind.ATTEMPT, "agent_id", agent_id, span, events)


def load_for_capability(name: str, agent_ids: QuerySet[Any], span: str) -> TimeSeries:
    events = JournalEntry.objects.filter(topic="endpoint", subject__in=agent_ids)
    return _load_time_series(Kind.CAPABILITY, Kind.ROUTE, "capability", name, span, events)


def choose_span(requested_span: str | None, created_at: datetime) -> str:
    """Return `requested_span` if it is valid, and otherwise a default that suits the age of `created_at`."""
    if requested_span in SPANS:
        return requested_span
    return "1h" if timezone.now() - created_at < 2 * HOUR else "24h"


def _load_time_series(
    kind: str, caller_kind: str, group_by: Grouping, name: str, span: str, events: QuerySet[JournalEntry]
) -> TimeSeries:
    bucket_width, bucket_count, tick_interval = SPANS[span]
    since = stats_queries.floor_time(timezone.now(), bucket_width) - bucket_width * (bucket_count - 1)
    axis = TimeAxis(since, bucket_width, bucket_count, tick_interval)
    filters: dict[str, Any] = {group_by: name}
    summaries = stats_queries.query_time_series(kind, group_by, axis, **filters)[name]
    percentiles = {
        f"p{percent}": [summary.latency.get_percentile(percent) for summary in summaries] for percent in (99, 95, 50)
    }

    def count_failures(summary: StatsSummary) -> int:
        return summary.fault_count if kind == Kind.ENDPOINT else summary.failed_call_count

    failed_counts = [count_failures(summary) for summary in summaries]
    ok_counts = [summary.outcomes["ok"] for summary in summaries]
    other_counts = [
        summary.count - ok_count - failed_count
        for summary, ok_count, failed_count in zip(summaries, ok_counts, failed_counts, strict=True)
    ]
    period = Period.MINUTE if bucket_width * bucket_count < timedelta(days=1) else Period.HOUR
    caller_summaries = stats_queries.count_outcomes(caller_kind, period, axis.since, "caller", **filters)
    callers = [CallerStats(caller, stats.count, count_failures(stats)) for caller, stats in caller_summaries.items()]
    callers.sort(key=lambda caller: -caller.total_count)
    return TimeSeries(
        span,
        "Attempts" if kind == Kind.ENDPOINT else "Calls",
        StatsSummary.from_summaries(summaries),
        sum(failed_counts),
        charts.build_line_chart(axis, percentiles, _build_event_markers(axis, events), formatting.format_latency),
        charts.build_bar_chart(axis, {"failed": failed_counts, "other": other_counts, "succeeded": ok_counts}),
        callers[:MAX_SHOWN_CALLERS],
        max(0, len(callers) - MAX_SHOWN_CALLERS),
    )


def _build_event_markers(axis: TimeAxis, events: QuerySet[JournalEntry]) -> list[EventMarker]:
    """Build one chart marker for each time bucket and severity in `events`."""
    events_by_bucket: defaultdict[tuple[int, Severity], list[tuple[datetime, str, str, str]]] = defaultdict(list)
    event_rows = events.filter(at__gte=axis.since, event__in=SEVERITY_BY_EVENT).values_list(
        "at", "subject", "event", "reason"
    )
    for row in reversed(event_rows[:MAX_EVENTS]):
        events_by_bucket[int(axis.get_offset(row[0])), SEVERITY_BY_EVENT[row[2]]].append(row)
    markers = []
    for (_, severity), rows in events_by_bucket.items():
        lines = [
            f"{formatting.format_time(timestamp)} {subject}, {event.replace('_', ' ')}: {reason}"
            for timestamp, subject, event, reason in rows[:MAX_EVENTS_PER_TOOLTIP]
        ]
        overflow_lines = [f"and {len(rows) - MAX_EVENTS_PER_TOOLTIP} more"] if rows[MAX_EVENTS_PER_TOOLTIP:] else []
        markers.append(EventMarker(axis.format_position(rows[0][0]), severity, "\n".join(lines + overflow_lines)))
    return sorted(markers, key=lambda marker: marker.severity == Severity.CRITICAL)
