"""Rules that decide which alerts are due, and their text. Each alert has a deduplication key and is sent once."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from console.findings import messages
from console.formatting import format_count, format_duration, format_list, format_time
from console.models import Alert, Finding
from console.queries import id_ranges
from console.queries.failover_stats import FailoverStats
from console.queries.fleet_status import FleetStatus
from console.queries.incidents import describe_impact, filter_incidents_since
from console.queries.recent_activity import RecentActivity
from console.queries.status_summary import summarize_status
from messaging.models import DeadLetter
from registry import config
from registry.actions.incidents import get_incident_status
from registry.models import Incident
from routing.models import CallLogEntry
from routing.observability.stats_queries import DAY

MIN_STABLE_DURATION = timedelta(minutes=5)  # how long a recovery or finding must persist before its alert
MAX_EVENT_AGE = timedelta(hours=6)  # older events, missed while Celery was down, appear only in the console
REMINDER_INTERVAL = timedelta(hours=1)  # between alerts about further calls with an unknown outcome
# A provider shortage is reported by the alert for the incident that caused it. Skew can wait for the daily digest.
NON_ALERTING_KINDS = (Finding.Kind.NO_PROVIDER, Finding.Kind.LAST_PROVIDER, Finding.Kind.LOAD_SKEW)
MAX_LIST_ITEMS = 10
DEAD_LETTERS_INTERVAL = timedelta(minutes=15)
# Deduplication keys are stored, so a change to their format would repeat alerts that were already sent.
DEAD_LETTERS_KEY_PREFIX = "dead letters up to "
INCIDENT_KEY_SUFFIXES = ("down", "back", "flaps", "steady")


class AlertMessage(NamedTuple):
    deduplication_key: str
    kind: str  # an Apprise notification type
    title: str
    body: str
    path: str = "/"  # the console page to link to


def iter_due_alerts(settings: config.Settings, enqueued_keys: set[str]) -> Iterator[AlertMessage]:
    """Yield the alerts that are due. `enqueued_keys` holds the deduplication keys of recently enqueued alerts."""
    now = timezone.now()
    for incident in filter_incidents_since(now - MAX_EVENT_AGE).order_by("began_at", "id"):
        yield from _iter_incident_alerts(incident, enqueued_keys, now)
    for finding in Finding.filter_active().filter(raised_at__range=(now - MAX_EVENT_AGE, now - MIN_STABLE_DURATION)):
        if finding.kind not in (*NON_ALERTING_KINDS, Finding.Kind.UNKNOWN_OUTCOME, Finding.Kind.DEAD_LETTERS):
            yield AlertMessage(_build_deduplication_key(finding), "warning", finding.title, finding.evidence)
    yield from _iter_unknown_outcome_alerts(now)
    yield from _iter_dead_letter_alerts(now)
    yield from _iter_daily_digests(settings, enqueued_keys, now)


def build_daily_digest(settings: config.Settings, deduplication_key: str = "brief") -> AlertMessage:
    """Build the daily digest: the console's overview page as plain text."""
    fleet, stats = FleetStatus.load(settings), FailoverStats.load()
    activity = RecentActivity.load().filter_since(timezone.now() - DAY)
    sections = {
        "Findings": [f"{finding.title}. {finding.evidence}" for finding in fleet.findings],
        "Incidents": [_format_incident_line(incident) for incident in activity.incidents],
        "Pending approval": [
            *(f"{request.tag}, requested by {request.owner}" for request in fleet.capability_requests),
            *(f"{format_list(request.names)}, offered by {request.server}" for request in fleet.tool_requests),
        ],
        "New providers": [endpoint.agent_id for endpoint in activity.new_providers],
    }
    lines = [
        f"Last 24 h: {format_count(stats.call_count, 'call')}, {stats.recovered_count:,} recovered by failover, "
        f"{stats.failed_count:,} failed."
    ]
    for heading, items in sections.items():
        if items:
            lines += ["", f"{heading}:", *_format_bullets(items)]
    return AlertMessage(deduplication_key, "info", f"Daily digest: {summarize_status(fleet).text}", "\n".join(lines))


def _build_deduplication_key(finding: Finding) -> str:
    return f"finding {finding.pk} {finding.raised_at.timestamp():.0f}"


def _iter_daily_digests(settings: config.Settings, enqueued_keys: set[str], now: datetime) -> Iterator[AlertMessage]:
    if not settings.daily_brief_at:
        return
    hour, minute = map(int, settings.daily_brief_at.split(":"))
    for day in (timezone.localdate() - DAY, timezone.localdate()):
        due_at, deduplication_key = datetime.combine(day, time(hour, minute), settings.get_time_zone()), f"brief {day}"
        if timedelta() <= now - due_at < MAX_EVENT_AGE and deduplication_key not in enqueued_keys:
            yield build_daily_digest(settings, deduplication_key)


def _iter_unknown_outcome_alerts(now: datetime) -> Iterator[AlertMessage]:
    """Yield alerts for calls with an unknown outcome.

    Each call needs a manual check, so an active finding alerts again when it gains calls.
    """
    cutoff = now - MAX_EVENT_AGE
    has_recent_call = Exists(CallLogEntry.objects.filter(pk=OuterRef("last_row_id"), at__gt=cutoff))
    active_findings = Finding.filter_active().filter(
        kind=Finding.Kind.UNKNOWN_OUTCOME, raised_at__lte=now - MIN_STABLE_DURATION
    )
    if findings := list(active_findings.filter(Q(raised_at__gt=cutoff) | has_recent_call)):
        recent_alerts = Alert.objects.filter(created_at__gt=now - REMINDER_INTERVAL)
        recent_keys = recent_alerts.values_list("deduplication_key", flat=True)
        recent_prefixes = {recent_key.partition(" up to ")[0] for recent_key in recent_keys}
        for finding in findings:
            if (prefix := _build_deduplication_key(finding)) not in recent_prefixes:
                yield AlertMessage(f"{prefix} up to {finding.last_row_id}", "warning", finding.title, finding.evidence)


def _iter_dead_letter_alerts(now: datetime) -> Iterator[AlertMessage]:
    """Yield an alert for new dead letters.

    The first alerts immediately, without waiting for a finding. Later ones are batched every `DEAD_LETTERS_INTERVAL`.
    """
    cutoff = now - MAX_EVENT_AGE
    earlier_alerts = Alert.objects.filter(created_at__gt=cutoff, deduplication_key__startswith=DEAD_LETTERS_KEY_PREFIX)
    last_alert = earlier_alerts.order_by("id").last()
    if last_alert and now - last_alert.created_at < DEAD_LETTERS_INTERVAL:
        return
    last_alerted_id = int(last_alert.deduplication_key.removeprefix(DEAD_LETTERS_KEY_PREFIX)) if last_alert else 0
    id_range = id_ranges.get_latest_range(DeadLetter, messages.MAX_SCANNED_ROWS)
    new_dead_letters = DeadLetter.objects.filter(id_range.condition, pk__gt=last_alerted_id, at__gt=cutoff)
    if groups := messages.group_dead_letters(new_dead_letters):
        count_text = format_count(sum(group.topic_counts.total() for group in groups), "new dead letter")
        is_truncated = id_range.has_older and last_alerted_id < id_range.first_id - 1
        lines = [
            *_format_bullets([group.format_title() for group in groups]),
            f"Further dead letters are reported in {format_duration(DEAD_LETTERS_INTERVAL)}.",
        ]
        yield AlertMessage(
            f"{DEAD_LETTERS_KEY_PREFIX}{id_range.last_id}",
            "warning",
            f"At least {count_text}" if is_truncated else count_text,
            "\n".join(lines),
            "/messages/dead-letters/",
        )


def _iter_incident_alerts(incident: Incident, enqueued_keys: set[str], now: datetime) -> Iterator[AlertMessage]:
    """Yield the next alert for `incident`.

    However often the endpoint flaps, there are at most four: down, recovered, flapping and stable.
    """
    agent_id, path = incident.agent_id, f"/endpoints/{incident.agent_id}/"
    down_key, recovered_key, flapping_key, stable_key = (
        f"incident {incident.pk} {suffix}" for suffix in INCIDENT_KEY_SUFFIXES
    )
    time_since_end = now - incident.ended_at if incident.ended_at else timedelta()
    if down_key not in enqueued_keys:
        title = f"{agent_id} was down" if incident.ended_at else f"{agent_id} is down"
        body = f"At {format_time(incident.began_at)}: {incident.cause}."
        if incident.capabilities:
            body += f" Affected capabilities: {format_list(incident.capabilities)}."
        yield AlertMessage(down_key, "failure", title, body, path)
    elif recovered_key not in enqueued_keys:
        if time_since_end >= MIN_STABLE_DURATION:
            yield AlertMessage(recovered_key, *_describe_resolution(incident, "has recovered"), path)
    elif flapping_key not in enqueued_keys:
        if Alert.objects.filter(deduplication_key=recovered_key, created_at__lt=incident.down_since).exists():
            window_text = format_duration(Incident.MERGE_WINDOW)
            body = f"Down again: {incident.cause}. Alerts are suppressed until it has been stable for {window_text}."
            yield AlertMessage(flapping_key, "failure", f"{agent_id} is flapping", body, path)
    elif time_since_end >= Incident.MERGE_WINDOW:
        yield AlertMessage(stable_key, *_describe_resolution(incident, "has stopped flapping"), path)


def _describe_resolution(incident: Incident, recovery_text: str) -> tuple[str, str, str]:
    """Return the kind, title and body of the alert for the end of `incident`."""
    kind, status_text, resolution_text = {
        "recovered": ("success", recovery_text, f"Resolved: {incident.ending}"),
        "retired": ("failure", "was retired", "The endpoint did not recover"),
        "withdrawn": ("info", "was taken out of service", f"Closed without recovery: {incident.ending}"),
    }[get_incident_status(incident)]
    return kind, f"{incident.agent_id} {status_text}", f"{resolution_text}. {describe_impact(incident)}"


def _format_incident_line(incident: Incident) -> str:
    line = f"{incident.agent_id}, at {format_time(incident.began_at)}: {incident.cause}. {describe_impact(incident)}"
    if get_incident_status(incident) in ("retired", "withdrawn"):
        line += f" Closed without recovery: {incident.ending}."
    return line


def _format_bullets(items: list[str]) -> list[str]:
    lines = [f"- {item}" for item in items[:MAX_LIST_ITEMS]]
    if len(items) > MAX_LIST_ITEMS:
        lines.append(f"- and {len(items) - MAX_LIST_ITEMS} more")
    return lines
