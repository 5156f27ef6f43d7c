"""Incident queries and text, shared by pages, findings and alerts."""

from datetime import datetime

from django.db.models import Q, QuerySet

from console.formatting import format_count, format_duration
from registry.models import Incident


def filter_incidents_since(since: datetime) -> QuerySet[Incident]:
    """Return the incidents that are open, or ended after `since`."""
    return Incident.objects.filter(Q(ended_at=None) | Q(ended_at__gt=since))


def describe_impact(incident: Incident) -> str:
    """Describe the duration of `incident` and the attempts and calls that failed during it."""
    duration_text = format_duration(incident.downtime) + ("" if incident.ended_at else " so far")
    repeat_text = "" if incident.times == 1 else f" {incident.times} times,"
    downtime_text = f"Down{repeat_text} for {duration_text}."
    if not incident.counted_at:
        return downtime_text
    if not (incident.failed_attempts or incident.failed_calls):
        return f"{downtime_text} No calls were affected."
    attempts_text = format_count(incident.failed_attempts, "failed attempt")
    return f"{downtime_text} Impact: {attempts_text}, {format_count(incident.failed_calls, 'failed call')}."
