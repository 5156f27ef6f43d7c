"""Findings for tools that are too slow for their deadline."""

from collections.abc import Iterator

from django.utils import timezone

from console.formatting import (
    format_latency,
)
from console.models import Finding
from console.queries import effective_config
from registry.models import TOOL_PREFIX, Policy
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, HOUR, Kind, Period, StatsSummary
from toolbox.models import Tool

NEAR_DEADLINE_RATIO, MIN_LATENCY_SAMPLES = 0.8, 5
MIN_TIMEOUTS, MIN_TIMEOUT_RATE = 3, 0.01


def iter_findings() -> Iterator[Finding]:
    """Yield a finding for each slow tool.

    The p99 is compared with the current deadline, so raising the deadline clears that symptom immediately. Past
    timeouts count until they are an hour old.
    """
    last_day_attempts = stats_queries.summarize_stats(
        "attempt", "capability", DAY, Period.HOUR, capability__startswith=TOOL_PREFIX
    )
    last_hour_calls = stats_queries.count_outcomes(
        Kind.CAPABILITY, Period.MINUTE, timezone.now() - HOUR, "capability", capability__startswith=TOOL_PREFIX
    )
    relay_policy = Policy.load_relay_wide()
    called_names = [name.removeprefix(TOOL_PREFIX) for name in {*last_day_attempts, *last_hour_calls}]
    for tool in Tool.objects.filter(name__in=called_names):
        name = TOOL_PREFIX + tool.name
        deadline_seconds = effective_config.get_default_deadline_ms(tool, relay_policy) / 1000
        latency, calls, symptoms = last_day_attempts.get(name, StatsSummary()).latency, last_hour_calls[name], []
        p99, timeout_count = latency.get_percentile(99) or 0, calls.outcomes["timeout"]
        if latency.count >= MIN_LATENCY_SAMPLES and p99 >= NEAR_DEADLINE_RATIO * deadline_seconds:
            symptoms.append(f"p99 over the last 24 h is {format_latency(p99)}.")
        if timeout_count >= max(MIN_TIMEOUTS, MIN_TIMEOUT_RATE * calls.count):
            symptoms.append(f"{timeout_count:,} of {calls.count:,} calls in the last hour timed out.")
        if symptoms:
            yield Finding(
                kind=Finding.Kind.SLOW_TOOL,
                capability=name,
                agent_id=name,
                title=f"{name} is too slow for its deadline",
                evidence=f"{' '.join(symptoms)} Default deadline: {format_latency(deadline_seconds)}.",
            )
