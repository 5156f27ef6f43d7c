"""Actions that record health check results and circuit breaker transitions."""

import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Exists, F, Q, Value
from django.db.models.functions import Greatest
from django.utils import timezone

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from registry import journal
from registry.actions import incidents
from registry.journal import RELAY_ACTOR, Topic
from registry.models import Endpoint, RelayInstance, Settings

Health = Endpoint.Health

SCHEDULER_INTERVAL_SECONDS = 0.5  # how often Celery looks for endpoints that are due a health check
# The run nearest to the due time claims a check.
EARLY_CLAIM_TOLERANCE = timedelta(seconds=SCHEDULER_INTERVAL_SECONDS / 2)
RETIRE_AFTER = timedelta(hours=1)

# Each returns whether an unreachable endpoint's calls still succeed. The app that records calls adds one at startup.
serving_checks: list[Callable[[Endpoint], bool]] = []


class HealthCheckResult(NamedTuple):
    endpoint: Endpoint  # as loaded when the check started
    failure: str | None

    @property
    def matches_stored_health(self) -> bool:
        """Whether the result agrees with the stored health, in which case a journal entry is unlikely."""
        return self.endpoint.health == (Health.UNREACHABLE if self.failure else Health.HEALTHY)


def claim_due_checks() -> list[Endpoint]:
    """Claim and return the endpoints that are due a health check.

    Each is claimed once per interval, however many scheduler runs are queued.
    """
    now = timezone.now()
    interval = timedelta(seconds=Settings.load_current().health_check.interval_seconds)
    # If no relay is running to receive heartbeats, their absence says nothing about an agent.
    has_heartbeats = Q(Exists(RelayInstance.filter_live()), heartbeat_at__isnull=False)
    due_endpoints = Endpoint.objects.filter(
        ~Q(health_check_url="") | has_heartbeats,
        registered=True,
        check_claimed_at__lte=now - interval + EARLY_CLAIM_TOLERANCE,
    )
    if not due_endpoints.exists():
        return []
    with journal.write_transaction():  # hold the lock briefly: thousands may be due
        previous_claim_times = dict(due_endpoints.order_by().values_list("pk", "check_claimed_at"))
        # An early claim keeps its scheduled time. Otherwise, with two schedulers, checks would run too often.
        due_endpoints.update(check_claimed_at=Greatest(F("check_claimed_at") + interval, Value(now)))
    claimed_endpoints = [
        endpoint for endpoint in Endpoint.objects.in_bulk(previous_claim_times).values() if endpoint.is_monitored
    ]
    for endpoint in claimed_endpoints:
        endpoint.check_claimed_at = previous_claim_times[endpoint.pk]
    return claimed_endpoints


@journal.write_transaction()
def record_check_results(results: Sequence[HealthCheckResult]) -> None:
    now = timezone.now()
    unhealthy_after = Settings.load_current().health_check.unhealthy_after
    endpoints_by_id = Endpoint.objects.filter(registered=True).in_bulk([result.endpoint.pk for result in results])
    passed_ids, failed_ids = list[int](), list[int]()  # endpoints whose health is unchanged, updated in bulk
    for checked_endpoint, failure in results:
        endpoint = endpoints_by_id.get(checked_endpoint.pk)
        if endpoint is None or endpoint.registered_at != checked_endpoint.registered_at:
            continue
        before = endpoint.health, endpoint.registered
        endpoint.checked_at = now
        endpoint.failed_checks = endpoint.failed_checks + 1 if failure else 0
        if not failure:
            set_health(endpoint, Health.HEALTHY, "its health check passed")
        elif _should_retire(endpoint, now):
            endpoint.registered = False
            reason = f"unreachable for an hour: {failure}"
            journal.record_entry(Topic.ENDPOINT, endpoint.agent_id, "retired", RELAY_ACTOR, reason)
            incidents.reconcile_incident(endpoint, incidents.RETIRED)
        elif endpoint.failed_checks >= unhealthy_after:
            set_health(endpoint, Health.UNREACHABLE, f"{endpoint.failed_checks} failed checks in a row: {failure}")
        if (endpoint.health, endpoint.registered) == before:
            (failed_ids if failure else passed_ids).append(endpoint.pk)
        else:
            endpoint.save()
    Endpoint.objects.filter(pk__in=passed_ids).update(checked_at=now, failed_checks=0)
    Endpoint.objects.filter(pk__in=failed_ids).update(checked_at=now, failed_checks=F("failed_checks") + 1)


def _should_retire(endpoint: Endpoint, now: datetime) -> bool:
    is_overdue = endpoint.health == Health.UNREACHABLE and now - endpoint.health_since >= RETIRE_AFTER
    return is_overdue and not any(is_serving(endpoint) for is_serving in serving_checks)


def set_health(endpoint: Endpoint, health: str, reason: str) -> None:
    """Set `endpoint.health`, and journal it if it changed. The caller must save the row."""
    if changes := journal.assign_fields(endpoint, {"health": str(health)}):
        endpoint.health_reason, endpoint.health_since = reason, timezone.now()
        journal.record_entry(Topic.ENDPOINT, endpoint.agent_id, str(health), RELAY_ACTOR, reason, changes)
        incidents.reconcile_incident(endpoint, incidents.IncidentEndEvent(reason))


@journal.write_transaction()
def record_breaker_transition(agent_id: str, channel: str, status: BreakerStatus, actor: str = RELAY_ACTOR) -> None:
    """Store `status`, unless a later transition is already stored."""
    endpoint = Endpoint.objects.filter(agent_id=agent_id).first()
    if endpoint is None:
        return
    previous_status = endpoint.breaker_statuses.get(channel, BreakerStatus())
    if status.is_after(previous_status):
        endpoint.set_breaker_status(channel, status)
        endpoint.save()
        reason = status.reason if channel == endpoint.primary_channel else f"on {channel}, {status.reason}"
        changes = {"breaker": [previous_status.state, status.state]}
        journal.record_entry(Topic.ENDPOINT, agent_id, f"breaker_{status.state}", actor, reason, changes)
        incidents.reconcile_incident(endpoint, incidents.IncidentEndEvent(status.reason))


@journal.write_transaction()
def reset_breaker(agent_id: str, actor: str) -> None:
    """Close the breakers of all channels without a probe. Every relay also clears the endpoint's failure history."""
    for channel, status in Endpoint.objects.get(agent_id=agent_id).breaker_statuses.items():
        closed_status = status.with_transition("closed", "an operator reset its breaker", time.time())
        record_breaker_transition(agent_id, channel, closed_status, actor)


@journal.write_transaction()
def record_manual_check(result: HealthCheckResult, actor: str) -> None:
    """Record a health check that an operator requested. It counts like a scheduled one."""
    journal.record_entry(Topic.ENDPOINT, result.endpoint.agent_id, "probed", actor, result.failure or "it passed")
    record_check_results([result])
