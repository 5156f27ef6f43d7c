"""Findings about recent call outcomes: failures, throttling, load skew and unknown outcomes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from math import sqrt

from django.db.models import Count, Max, Q
from django.utils import timezone

from agent_reach.dispatch.outcome import FAILED_CALL_CODES, FAULT_OUTCOMES, Outcome
from console.formatting import (
    format_count,
    format_counts,
    format_duration,
    format_list,
    format_percent,
)
from console.models import Finding
from console.queries.incidents import filter_incidents_since
from console.queries.providers import Provider, Providers
from registry.models import TOOL_PREFIX, JournalEntry
from routing.models import CallLogEntry
from routing.observability import stats_queries
from routing.observability.stats_queries import MAX_TIMESTAMP_DELAY, MINUTE, Kind, Period, StatsSummary

WINDOW = timedelta(minutes=15)
MIN_FAILED_ATTEMPTS, MIN_ATTEMPT_FAILURE_RATE = 5, 0.05
MIN_FAILED_CALLS, MIN_CALL_FAILURE_RATE = 5, 0.05
MIN_THROTTLED_ATTEMPTS, MIN_THROTTLE_RATE = 3, 0.005
SKEW_RATIO, MIN_SKEW_ATTEMPTS = 2, 25  # half or double the expected share, over enough attempts to rule out chance
UNKNOWN_OUTCOME_WINDOW = timedelta(days=7)
FAILURE_CAUSE_KINDS = (Finding.Kind.NO_PROVIDER, Finding.Kind.UNROUTABLE, Finding.Kind.FAILED_ATTEMPTS)


def iter_findings(providers: Providers) -> Iterator[Finding]:
    since = timezone.now() - WINDOW
    attempt_counts: Counter[tuple[str, str]] = Counter()
    failure_summaries: defaultdict[tuple[str, str], StatsSummary] = defaultdict(StatsSummary)
    rows = stats_queries.query_rows(Kind.ENDPOINT, Period.MINUTE, since)
    for capability, agent_id, outcome, count in stats_queries.sum_counts(rows, "capability", "agent_id", "outcome"):
        attempt_counts[capability, agent_id] += count
        if outcome in FAULT_OUTCOMES:
            failure_summaries[capability, agent_id].outcomes[outcome] = count
    ids_with_incident = set(filter_incidents_since(since).values_list("agent_id", flat=True))
    changes = JournalEntry.objects.filter(topic="endpoint", at__gt=since).exclude(
        event__in=["probed", "finding_dismissed"]
    )
    changed_at = dict(changes.order_by().values_list("subject").annotate(last=Max("at")))

    for capability, pool in providers.items():
        for provider in pool:
            if (series := (capability, provider.agent_id)) in failure_summaries:
                has_incident = provider.agent_id in ids_with_incident
                yield from _iter_endpoint_failure_findings(
                    *series, failure_summaries[series], attempt_counts[series], has_incident
                )
        ready_providers = [provider for provider in pool if not provider.unavailable_reason]
        attempts_by_endpoint = Counter(
            {member.agent_id: attempt_counts[capability, member.agent_id] for member in ready_providers}
        )
        if len(ready_providers) > 1 and attempts_by_endpoint.total() >= 2 * MIN_SKEW_ATTEMPTS:
            # Traffic from before the pool's last change does not reflect its current weights.
            change_times = [changed_at[member.agent_id] for member in pool if member.agent_id in changed_at]
            stable_since = max([since, *(change_time + MAX_TIMESTAMP_DELAY + MINUTE for change_time in change_times)])
            if stable_since != since:
                attempts_by_endpoint = _count_attempts_since(capability, stable_since)
            yield from _iter_skew_findings(capability, ready_providers, attempts_by_endpoint)
    yield from _iter_unknown_outcome_findings()


def iter_unexplained_failure_findings(other_findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield findings for failed calls that no incident or `other_findings` explains.

    Short deadlines, limits and call requirements can fail calls with no endpoint at fault.
    """
    since = stats_queries.floor_time(timezone.now() - WINDOW, MINUTE)
    explained_capabilities = {finding.capability for finding in other_findings if finding.kind in FAILURE_CAUSE_KINDS}
    # An outage that has ended explains its failed calls until they leave the window.
    outages = Finding.objects.filter(Q(cleared_at=None) | Q(cleared_at__gt=since), kind=Finding.Kind.NO_PROVIDER)
    explained_capabilities.update(outages.values_list("capability", flat=True))
    incidents = filter_incidents_since(since)
    explained_capabilities.update(*incidents.values_list("capabilities", flat=True))
    explained_capabilities.update(incidents.filter(agent_id__startswith=TOOL_PREFIX).values_list("agent_id", flat=True))
    slow_tool_names = {finding.capability for finding in other_findings if finding.kind == Finding.Kind.SLOW_TOOL}
    for capability, calls in stats_queries.count_outcomes(Kind.CAPABILITY, Period.MINUTE, since, "capability").items():
        failed_count = calls.failed_call_count
        unexplained_count = failed_count - (calls.outcomes["timeout"] if capability in slow_tool_names else 0)
        if (
            capability
            and capability not in explained_capabilities
            and unexplained_count >= max(MIN_FAILED_CALLS, MIN_CALL_FAILURE_RATE * calls.count)
        ):
            failures = Counter({code: count for code, count in calls.outcomes.items() if code in FAILED_CALL_CODES})
            share_text = _format_share(failed_count, calls.count, "calls")
            yield Finding(
                kind=Finding.Kind.FAILED_CALLS,
                capability=capability,
                title=f"Calls to {capability} are failing",
                evidence=f"{share_text} failed: {format_counts(failures, len(failures))}.",
            )


def _iter_endpoint_failure_findings(
    capability: str, agent_id: str, failures: StatsSummary, attempt_count: int, has_incident: bool
) -> Iterator[Finding]:
    throttled_count = failures.outcomes[Outcome.THROTTLED]
    failed_count = failures.fault_count - throttled_count
    unit = f"attempts for {capability}"
    if throttled_count >= max(MIN_THROTTLED_ATTEMPTS, MIN_THROTTLE_RATE * attempt_count):
        yield Finding(
            kind=Finding.Kind.THROTTLED,
            capability=capability,
            agent_id=agent_id,
            title=f"{agent_id} is throttling calls",
            evidence=f"{_format_share(throttled_count, attempt_count, unit)} returned 429.",
        )
    if failed_count >= max(MIN_FAILED_ATTEMPTS, MIN_ATTEMPT_FAILURE_RATE * attempt_count) and not has_incident:
        yield Finding(
            kind=Finding.Kind.FAILED_ATTEMPTS,
            capability=capability,
            agent_id=agent_id,
            title=f"{agent_id} has an elevated error rate",
            evidence=f"{_format_share(failed_count, attempt_count, unit)} failed. Its circuit breaker has not opened.",
        )


def _format_share(count: int, total: int, unit: str) -> str:
    return f"{count:,} of {total:,} {unit} ({format_percent(count / total)}) in the last {format_duration(WINDOW)}"


def _count_attempts_since(capability: str, since: datetime) -> Counter[str]:
    rows = stats_queries.query_rows(Kind.ENDPOINT, Period.MINUTE, since, capability=capability)
    return Counter(dict(stats_queries.sum_counts(rows, "agent_id")))


def _iter_skew_findings(
    capability: str, ready_providers: list[Provider], attempts_by_endpoint: Counter[str]
) -> Iterator[Finding]:
    """Yield a finding if the load does not follow the weights.

    Only endpoints that support the same versions, and so receive the same calls, are compared.
    """
    peer_groups: defaultdict[frozenset[str], list[Provider]] = defaultdict(list)
    for provider in ready_providers:
        peer_groups[provider.versions].append(provider)
    for group in peer_groups.values():
        total_attempts = sum(attempts_by_endpoint[peer.agent_id] for peer in group)
        total_weight = sum(peer.weight for peer in group)
        deviation_by_text = {}
        for peer in group:
            actual, expected = attempts_by_endpoint[peer.agent_id], total_attempts * peer.weight / total_weight
            if _is_skewed(actual, expected):
                actual_text, expected_text = (format_percent(count / total_attempts) for count in (actual, expected))
                share_text = f"{peer.agent_id} got {actual_text} (expected {expected_text})"
                deviation_by_text[share_text] = abs(actual - expected)
        if deviation_by_text:
            share_texts = sorted(deviation_by_text, key=deviation_by_text.__getitem__, reverse=True)
            yield Finding(
                kind=Finding.Kind.LOAD_SKEW,
                capability=capability,
                title=f"Load on {capability} does not match endpoint weights",
                evidence=f"Of the last {total_attempts:,} attempts, {format_list(share_texts, 3)}.",
            )
            return


def _is_skewed(actual: float, expected: float) -> bool:
    is_large = max(actual, expected) >= max(MIN_SKEW_ATTEMPTS, SKEW_RATIO * min(actual, expected))
    return is_large and abs(actual - expected) > 4 * sqrt(expected)  # four standard deviations


def _iter_unknown_outcome_findings() -> Iterator[Finding]:
    """Yield findings for calls with an unknown outcome, except those that an operator has acknowledged."""
    rows = CallLogEntry.objects.filter(in_doubt=True, at__gt=timezone.now() - UNKNOWN_OUTCOME_WINDOW).order_by()
    last_acknowledged_ids = dict(
        Finding.objects.filter(kind=Finding.Kind.UNKNOWN_OUTCOME).values_list("capability", "last_acknowledged_id")
    )
    for capability, last_id in rows.values_list("capability").annotate(last=Max("id")):
        unacknowledged_rows = rows.filter(capability=capability, id__gt=last_acknowledged_ids.get(capability, 0))
        if calls_by_caller := Counter(dict(unacknowledged_rows.values_list("caller").annotate(calls=Count("id")))):
            yield Finding(
                kind=Finding.Kind.UNKNOWN_OUTCOME,
                capability=capability,
                title=f"{format_count(calls_by_caller.total(), 'call')} to {capability} had an unknown outcome",
                evidence=f"Callers: {format_counts(calls_by_caller)}. The deadline expired or the connection failed "
                "before a response. The calls are not idempotent, so check whether they ran before you retry them.",
                last_row_id=last_id,
            )
