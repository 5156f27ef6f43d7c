"""Findings for endpoints whose latency has drifted from their own baseline.

Each check reads two weeks of history, so endpoints are checked in rotating batches.
"""

import time
from collections.abc import Iterator
from datetime import timedelta
from math import ceil

from django.db.models import Q
from django.utils import timezone

from agent_reach.dispatch.histogram import Histogram
from console.findings import drift_detection
from console.formatting import (
    format_duration,
    format_latency,
)
from console.models import Finding
from registry.models import TOOL_OWNER, TOOL_PREFIX, Endpoint
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, HOUR, MINUTE, Kind, Period

DRIFT_CHECK_INTERVAL_SECONDS = 20
ENDPOINTS_PER_BATCH = 40
HISTORY_HOURS = 14 * 24 + max(drift_detection.GRADUAL_WINDOW_HOURS)
HISTORY_MINUTES = 240
CHART_BUCKET_COUNT = 48
MINUTE_CHART_MAX_AGE = timedelta(minutes=30)  # after this, a step change would scroll off the per-minute chart


def select_endpoint_batch() -> list[str]:
    """Return the agent ids to check now: the current batch, plus ineligible endpoints whose findings must be cleared.

    Tools with no calls in the last day are skipped, because an import may add a thousand unused ones.
    """
    tool_call_rows = stats_queries.query_rows(
        Kind.ENDPOINT, Period.HOUR, timezone.now() - DAY, agent_id__startswith=TOOL_PREFIX
    )
    is_in_use = ~Q(owner=TOOL_OWNER) | Q(agent_id__in=set(tool_call_rows.values_list("agent_id", flat=True)))
    eligible_ids = Endpoint.objects.filter(is_in_use, registered=True).values_list("agent_id", flat=True)
    agent_ids = list(eligible_ids)
    batch_count = max(1, ceil(len(agent_ids) / ENDPOINTS_PER_BATCH))
    batch_index = int(time.time() / DRIFT_CHECK_INTERVAL_SECONDS) % batch_count
    open_findings = Finding.objects.filter(kind=Finding.Kind.LATENCY_DRIFT, cleared_at=None)
    orphaned_ids = open_findings.exclude(agent_id__in=eligible_ids).values_list("agent_id", flat=True)
    return [*agent_ids[batch_index::batch_count], *orphaned_ids]


def iter_findings(agent_ids: list[str]) -> Iterator[Finding]:
    """Yield the drift findings for `agent_ids`.

    Each capability is evaluated separately, because a change in the mix of calls would otherwise look like drift.
    """
    # Dismissing a finding accepts the new latency as the baseline.
    active_findings = Finding.filter_active().filter(kind=Finding.Kind.LATENCY_DRIFT, agent_id__in=agent_ids)
    finding_by_series = {(finding.agent_id, finding.capability): finding for finding in active_findings}
    for endpoint in Endpoint.objects.filter(agent_id__in=agent_ids, registered=True):
        minute_history = _load_latency_history(endpoint, MINUTE, HISTORY_MINUTES)
        hour_history = _load_latency_history(endpoint, HOUR, HISTORY_HOURS)
        for capability in minute_history.keys() | hour_history.keys():
            minutes, hours = minute_history.get(capability, []), hour_history.get(capability, [])
            active_finding = finding_by_series.get((endpoint.agent_id, capability))
            if finding := _evaluate_series(endpoint, capability, minutes, hours, active_finding):
                yield finding


def _evaluate_series(
    endpoint: Endpoint,
    capability: str,
    minutes: list[Histogram],
    hours: list[Histogram],
    active_finding: Finding | None,
) -> Finding | None:
    drift = drift_detection.detect_gradual_drift(hours) or drift_detection.detect_step_change(minutes, hours)
    is_sudden = drift and drift.window_minutes <= drift_detection.MAX_STEP_MINUTES
    if active_finding:
        # Off-peak, p99 can be back at the stored baseline and still far above the baseline for that hour.
        drift = drift_detection.detect_ongoing_drift(minutes, hours, active_finding.baseline_p99) or drift
        is_recent = timezone.now() - active_finding.raised_at < MINUTE_CHART_MAX_AGE
        is_sudden = is_recent and active_finding.history_bucket_minutes == 1
    if not drift:
        return None
    chart_histograms, bucket_width = (minutes, MINUTE) if is_sudden else (hours, HOUR)
    window_text = format_duration(timedelta(minutes=drift.window_minutes))
    latency_text = f"p99 {format_latency(drift.p99)}, baseline {format_latency(drift.baseline_p99)}"
    health_text = " Health checks are passing." if endpoint.health == Endpoint.Health.HEALTHY else ""
    return Finding(
        kind=Finding.Kind.LATENCY_DRIFT,
        capability=capability,
        agent_id=endpoint.agent_id,
        title=f"{endpoint.agent_id} has elevated latency",
        evidence=f"{latency_text}, for {capability} over the last {window_text}.{health_text}",
        p99_history=[histogram.get_percentile(99) for histogram in chart_histograms[-CHART_BUCKET_COUNT:]],
        history_bucket_minutes=bucket_width // MINUTE,
        p99=drift.p99,
        baseline_p99=drift.baseline_p99,
    )


def _load_latency_history(endpoint: Endpoint, bucket_width: timedelta, bucket_count: int) -> dict[str, list[Histogram]]:
    """Return `bucket_count` latency histograms per capability, oldest first.

    A bucket that is less than half over has too few calls, and is omitted.
    """
    since = stats_queries.floor_time(timezone.now() + bucket_width / 2, bucket_width) - bucket_width * bucket_count
    series_by_capability = stats_queries.query_time_series(
        Kind.ENDPOINT,
        "capability",
        stats_queries.TimeBuckets(since, bucket_width, bucket_count),
        agent_id=endpoint.agent_id,
    )
    return {capability: [summary.latency for summary in series] for capability, series in series_by_capability.items()}
