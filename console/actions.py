"""The console's database writes. Operator decisions are recorded in the journal; observations are not."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from django.contrib.auth.models import User
from django.db.models import F, Q, QuerySet, Sum
from django.utils import timezone

from agent_reach.dispatch.outcome import FAILED_CALL_CODES, FAULT_OUTCOMES
from console.models import Alert, Finding, LastViewed, WorkerHeartbeat
from protocols.mcp.models import ReplicaTool
from reach_common.errors import Problem
from registry import journal
from registry.journal import Topic
from registry.models import TOOL_PREFIX, Incident
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, MAX_TIMESTAMP_DELAY, MINUTE, Kind

OBSERVED_FIELDS = ("title", "evidence", "p99_history", "history_bucket_minutes", "p99", "baseline_p99", "last_row_id")
VISIT_IDLE_TIMEOUT = timedelta(minutes=30)
RETENTION = timedelta(days=90)
INCIDENT_BATCH_SIZE = 50


def store_findings(findings: Iterable[Finding], scope: QuerySet[Finding]) -> bool:
    """Upsert `findings` and clear every other open finding in `scope`. Return whether any was raised or cleared."""
    unsaved_findings = {finding.identity: finding for finding in findings}
    capabilities = {finding.capability for finding in unsaved_findings.values()}
    subjects = {finding.subject for finding in unsaved_findings.values()}
    with journal.write_transaction():
        now, has_changed = timezone.now(), False
        for row in scope.filter(Q(cleared_at=None) | Q(capability__in=capabilities, subject__in=subjects)):
            if finding := unsaved_findings.pop(row.identity, None):
                values = {name: getattr(finding, name) for name in OBSERVED_FIELDS} | {"cleared_at": None}
                if _is_new_occurrence(finding, row, now):
                    values |= {"raised_at": now, "dismissed_at": None}
            else:
                values = {"cleared_at": row.cleared_at or now}
            if changed_fields := journal.assign_fields(row, values):
                row.save(update_fields=changed_fields)
                has_changed |= "cleared_at" in changed_fields or "raised_at" in changed_fields
        Finding.objects.bulk_create(unsaved_findings.values())
    return has_changed or bool(unsaved_findings)


def _is_new_occurrence(finding: Finding, row: Finding, now: datetime) -> bool:
    """Return whether `finding` is a new occurrence, rather than a continuation of the one stored in `row`."""
    if row.cleared_at and now - row.cleared_at > Finding.FLAP_WINDOW:
        return True
    is_next_outage = row.cleared_at is not None and row.kind in Finding.OUTAGE_KINDS
    return row.dismissed_at is not None and (is_next_outage or finding.last_row_id > row.last_acknowledged_id)


@journal.write_transaction()
def dismiss_finding(finding_id: int, last_row_id: int, actor: str) -> None:
    """Hide a finding until it clears.

    A finding that counts rows, such as calls with an unknown outcome, is dismissed only up to `last_row_id`, the last
    row that the operator was shown.
    """
    finding = Finding.objects.filter(pk=finding_id).first()
    if finding is None:
        raise Problem("not_found", f"Finding {finding_id} no longer exists.")
    finding.dismissed_at = timezone.now()
    finding.last_acknowledged_id = max(finding.last_acknowledged_id, min(last_row_id, finding.last_row_id))
    finding.save()
    topic: str
    if finding.agent_id:
        topic, subject = Topic.ENDPOINT, finding.agent_id
    elif finding.capability:
        topic, subject = _get_journal_subject(finding.capability)
    else:
        topic, subject = Topic.MESSAGE, finding.subject[:200] or finding.kind.replace("_", " ")
    journal.record_entry(topic, subject, "finding_dismissed", actor, finding.title)


@journal.write_transaction()
def record_manual_call(capability: str, trace_id: str, actor: str) -> None:
    journal.record_entry(*_get_journal_subject(capability), "called", actor, f"from the console, in trace {trace_id}")


def _get_journal_subject(capability: str) -> tuple[str, str]:
    """Return the journal topic and subject for `capability`. A tool's entries belong to its endpoint."""
    return Topic.ENDPOINT if capability.startswith(TOOL_PREFIX) else Topic.CAPABILITY, capability


def count_affected_calls() -> None:
    """Update the failed attempt and failed call counts of open and recently ended incidents."""
    needs_count = Q(ended_at=None) | Q(counted_at=None) | Q(counted_at__lt=F("ended_at") + MINUTE)
    incidents = Incident.objects.filter(needs_count).order_by(F("counted_at").asc(nulls_first=True))
    for incident in incidents[:INCIDENT_BATCH_SIZE]:
        _update_incident_counts(incident)


def _update_incident_counts(incident: Incident) -> None:
    agent_id, now = incident.agent_id, timezone.now()
    since = incident.began_at - MINUTE  # the failures that opened the incident precede `began_at`
    period = stats_queries.get_finest_period(since)
    end_filter = {"start__lte": (incident.ended_at or now) + MAX_TIMESTAMP_DELAY}
    failed_attempt_rows = stats_queries.query_rows(
        Kind.ENDPOINT, period, since, agent_id=agent_id, outcome__in=FAULT_OUTCOMES, **end_filter
    )
    # Count the calls whose last attempt was at this endpoint, and the calls that found no endpoint.
    failed_call_rows = stats_queries.query_rows(
        Kind.CALL, period, since, outcome__in=FAILED_CALL_CODES, agent_id__in=[agent_id, ""], **end_filter
    )
    # Capabilities are filtered in Python: in SQL, SQLite would use that index and read the whole pool's rows.
    failed_counts = dict(stats_queries.sum_counts(failed_call_rows, "capability"))
    own_capabilities = [agent_id] if agent_id.startswith(TOOL_PREFIX) else incident.capabilities
    served_capabilities = {*own_capabilities, *ReplicaTool.list_served_pool_names(agent_id)}
    Incident.objects.filter(pk=incident.pk).update(
        failed_attempts=failed_attempt_rows.aggregate(total=Sum("count", default=0))["total"],
        failed_calls=sum(failed_counts.get(name, 0) for name in served_capabilities),
        counted_at=now,
    )


def record_worker_heartbeat() -> None:
    WorkerHeartbeat.objects.update_or_create(pk=1, defaults={"completed_at": timezone.now()})


def record_visit(user: User) -> datetime:
    """Record that `user` opened the overview, and return the time after which activity is new to them.

    That time advances only if the previous view was more than `VISIT_IDLE_TIMEOUT` ago.
    """
    now = timezone.now()
    last_viewed, _ = LastViewed.objects.get_or_create(user=user, defaults={"viewed_at": now, "new_since": now - DAY})
    if now - last_viewed.viewed_at > VISIT_IDLE_TIMEOUT:
        last_viewed.new_since = last_viewed.viewed_at
    if now - last_viewed.viewed_at > timedelta(seconds=1):
        last_viewed.viewed_at = now
        last_viewed.save()
    return last_viewed.new_since


def mark_all_seen(user: User) -> None:
    now = timezone.now()
    LastViewed.objects.update_or_create(user=user, defaults={"viewed_at": now, "new_since": now})


def prune_findings_and_alerts() -> None:
    cutoff = timezone.now() - RETENTION
    Finding.objects.filter(cleared_at__lt=cutoff).delete()
    Alert.objects.filter(created_at__lt=cutoff).delete()
