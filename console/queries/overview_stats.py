"""Call statistics for the overview page. Each value is loaded on first use and then cached."""

from collections import defaultdict
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from django.utils import timezone

from agent_reach.dispatch.outcome import FAULT_OUTCOMES
from console import charts, formatting
from console.charts import TimeAxis
from console.queries.failover_stats import WINDOW_HOURS, FailoverStats, get_window_start
from console.queries.incidents import filter_incidents_since
from console.severity import Severity
from registry.models import Endpoint
from routing.observability import stats_queries
from routing.observability.stats_queries import HOUR, MINUTE, Kind, Period, StatsSummary

RECENT_MINUTES, SPARKLINE_MINUTES = 5, 30
WARNING_ERROR_RATE, CRITICAL_ERROR_RATE = 0.01, 0.2


class EndpointStats(NamedTuple):
    """The formatted statistics cells of one endpoint's row in the routing table."""

    attempt_rate: str
    error_rate: str
    error_severity: Severity
    p50: str
    p95: str
    p99: str
    sparkline: str
    status_strip: str


class OverviewStats:
    def __init__(self) -> None:
        self.now = timezone.now()
        self.day_axis = TimeAxis(get_window_start(), HOUR, WINDOW_HOURS, 6 * HOUR)
        this_minute = stats_queries.floor_time(self.now, MINUTE)
        self._sparkline_axis = TimeAxis(this_minute - (SPARKLINE_MINUTES - 1) * MINUTE, MINUTE, SPARKLINE_MINUTES, HOUR)
        self._recent_since = this_minute - RECENT_MINUTES * MINUTE
        self._stats_by_agent_id: dict[str, EndpointStats] = {}

    @cached_property
    def failover_stats(self) -> FailoverStats:
        return FailoverStats.load()

    @cached_property
    def failure_counts(self) -> dict[str, int]:
        """Failed attempts in the last `RECENT_MINUTES`, by agent id. Endpoints with none are omitted."""
        rows = stats_queries.query_rows(Kind.ENDPOINT, Period.MINUTE, self._recent_since, outcome__in=FAULT_OUTCOMES)
        return dict(stats_queries.sum_counts(rows, "agent_id"))

    def get_endpoint_stats(self, endpoints: list[Endpoint]) -> list[EndpointStats]:
        if uncached_endpoints := [
            endpoint for endpoint in endpoints if endpoint.agent_id not in self._stats_by_agent_id
        ]:
            self._load_endpoint_stats(uncached_endpoints)
        return [self._stats_by_agent_id[endpoint.agent_id] for endpoint in endpoints]

    def _load_endpoint_stats(self, endpoints: list[Endpoint]) -> None:
        filters = {"agent_id__in": [endpoint.agent_id for endpoint in endpoints]}
        minute_series = stats_queries.query_time_series(Kind.ENDPOINT, "agent_id", self._sparkline_axis, **filters)
        hour_series = stats_queries.query_time_series(Kind.ENDPOINT, "agent_id", self.day_axis, **filters)
        outages_by_agent_id: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for incident in filter_incidents_since(self.day_axis.since).filter(**filters):
            outages_by_agent_id[incident.agent_id] += incident.get_outage_intervals(self.now)
        minute_labels, hour_labels = self._sparkline_axis.format_bucket_labels(), self.day_axis.format_bucket_labels()
        for endpoint in endpoints:
            by_minute, by_hour = minute_series[endpoint.agent_id], hour_series[endpoint.agent_id]
            outages = outages_by_agent_id[endpoint.agent_id]
            recent = StatsSummary.from_summaries(by_minute[-RECENT_MINUTES - 1 :])
            elapsed_seconds = (self.now - max(self._recent_since, endpoint.created_at)).total_seconds()
            p99s = [summary.latency.get_percentile(99) for summary in by_minute]
            sparkline_tooltips = (
                f"{label}\np99 {formatting.format_latency(p99)}" for label, p99 in zip(minute_labels, p99s, strict=True)
            )
            strip_tooltips = (
                self._format_hour_tooltip(hour, label, by_hour[hour], outages) for hour, label in enumerate(hour_labels)
            )
            p50, p95, p99 = (
                formatting.format_latency(recent.latency.get_percentile(percent)) for percent in (50, 95, 99)
            )
            self._stats_by_agent_id[endpoint.agent_id] = EndpointStats(
                formatting.format_rate(recent.count, max(elapsed_seconds, 10)),
                formatting.format_percent(recent.fault_count / recent.count if recent.count else None),
                _get_severity(recent),
                p50,
                p95,
                p99,
                charts.render_sparkline(p99s, sparkline_tooltips, f"p99 over the last {SPARKLINE_MINUTES} minutes"),
                charts.render_status_strip(
                    self.day_axis, [_get_severity(summary) for summary in by_hour], outages, strip_tooltips
                ),
            )

    def _format_hour_tooltip(
        self, hour_index: int, label: str, attempts: StatsSummary, outages: list[tuple[float, float]]
    ) -> str:
        text = f"{label}\nno calls"
        if attempts.outcomes:
            p99 = formatting.format_latency(attempts.latency.get_percentile(99))
            text = f"{label}\n{attempts.count:,} attempts, {attempts.fault_count:,} failed\np99 {p99}"
        hour_start = self.day_axis.since.timestamp() + 3600 * hour_index
        downtime_seconds = sum(
            max(0, min(outage_end, hour_start + 3600) - max(outage_start, hour_start))
            for outage_start, outage_end in outages
        )
        if downtime_seconds:
            text += f"\ndown for {formatting.format_duration(timedelta(seconds=downtime_seconds))}"
        return text


def _get_severity(attempts: StatsSummary) -> Severity:
    if not attempts.outcomes:
        return Severity.NEUTRAL
    error_rate = attempts.fault_count / attempts.count
    if error_rate >= CRITICAL_ERROR_RATE:
        return Severity.CRITICAL
    return Severity.WARNING if error_rate >= WARNING_ERROR_RATE else Severity.OK
