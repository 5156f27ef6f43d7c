"""Records agent heartbeats. A fleet sends hundreds per second and most change nothing, so they are batched."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from django.utils import timezone

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.wire.heartbeat import Heartbeat
from agent_reach.wire.types import RegistrationStatus
from reach_common.db.group_commit import Batcher
from reach_common.errors import Problem
from registry import config, journal
from registry.actions import endpoints, incidents, usage
from registry.actions.health import record_breaker_transition, set_health
from registry.auth.key_cache import Caller
from registry.journal import Topic
from registry.models import Endpoint, Settings
from registry.replication.relay_heartbeat import RelayHeartbeat

BATCH_INTERVAL_SECONDS = 0.05


class HeartbeatRecord(NamedTuple):
    agent_id: str
    heartbeat: Heartbeat
    caller: Caller


class HeartbeatWriter(Batcher[HeartbeatRecord, RegistrationStatus | Problem]):
    def __init__(self, relay_heartbeat: RelayHeartbeat) -> None:
        super().__init__(
            "heartbeats", partial(record_heartbeats, relay_heartbeat=relay_heartbeat), BATCH_INTERVAL_SECONDS
        )


@journal.write_transaction()
def record_heartbeats(
    records: Sequence[HeartbeatRecord], relay_heartbeat: RelayHeartbeat
) -> list[RegistrationStatus | Problem]:
    """Store `records`, and return a registration status or a Problem for each, in order."""
    settings = Settings.load_current()
    health_config = settings.health_check
    endpoints_by_agent_id = Endpoint.objects.filter(registered=True).in_bulk(
        {record.agent_id for record in records}, field_name="agent_id"
    )
    statuses = endpoints.get_registration_statuses(list(endpoints_by_agent_id.values()), health_config)
    results: list[RegistrationStatus | Problem] = []
    live_endpoints: list[Endpoint] = []
    for record in records:
        try:
            stored_endpoint = endpoints_by_agent_id.get(record.agent_id)
            endpoint = _validate_sender(stored_endpoint, record, health_config, relay_heartbeat.connected_seconds)
            # Only the change back from `leaving` is charged: leaving again needs it, or a charged registration.
            if endpoint.leaving and not (record.heartbeat.leaving or record.heartbeat.only_reports):
                usage.charge_changes(record.caller)
        except Problem as problem:
            results.append(problem)
            continue
        if not record.heartbeat.only_reports:
            _apply_heartbeat(endpoint, record)
            live_endpoints.append(endpoint)
        if record.heartbeat.moves:
            _record_breaker_transitions(endpoint, record, settings.quotas)
        results.append(statuses[record.agent_id])
    now = timezone.now()
    Endpoint.objects.filter(pk__in=[endpoint.pk for endpoint in live_endpoints]).update(heartbeat_at=now)
    heartbeat_only_ids = [endpoint.pk for endpoint in live_endpoints if not endpoint.health_check_url]
    Endpoint.objects.filter(pk__in=heartbeat_only_ids).update(checked_at=now, failed_checks=0)
    return results


def _validate_sender(
    stored_endpoint: Endpoint | None,
    record: HeartbeatRecord,
    health_config: config.HealthCheckConfig,
    listening_seconds: float,
) -> Endpoint:
    endpoint, heartbeat = endpoints.check_ownership(stored_endpoint, record.agent_id, record.caller), record.heartbeat
    instance_id = None if heartbeat.only_reports else heartbeat.instance_id
    if endpoints.is_replaced(endpoint, instance_id) and _is_registered_process_dead(
        endpoint, health_config, listening_seconds
    ):
        raise Problem("not_found", f"The process that last registered as {endpoint} has stopped. Register again.")
    return endpoints.check_instance(endpoint, instance_id)


def _is_registered_process_dead(
    endpoint: Endpoint, health_config: config.HealthCheckConfig, listening_seconds: float
) -> bool:
    """Return whether the registered process is dead, as one from a restored backup may be.

    Missing heartbeats alone prove that only if this relay was running to receive them, as it has been for
    `listening_seconds`.
    """
    is_overdue = (endpoint.heartbeat_at or endpoint.registered_at) < timezone.now() - health_config.stale_after
    was_relay_listening = endpoint.heartbeat_at and listening_seconds > health_config.stale_after.total_seconds()
    return is_overdue and bool(endpoint.down_reason or was_relay_listening)


def _apply_heartbeat(endpoint: Endpoint, record: HeartbeatRecord) -> None:
    before = endpoint.backlog, endpoint.leaving, endpoint.health
    endpoint.backlog, is_leaving = record.heartbeat.backlog, record.heartbeat.leaving
    if journal.assign_fields(endpoint, {"leaving": is_leaving}):
        event = "leaving" if is_leaving else "staying"
        journal.record_entry(Topic.ENDPOINT, endpoint.agent_id, event, record.caller.actor)
        incidents.reconcile_incident(endpoint, incidents.LEAVING)
    if not endpoint.health_check_url:
        set_health(endpoint, Endpoint.Health.HEALTHY, "it sent a heartbeat")
    if (endpoint.backlog, endpoint.leaving, endpoint.health) != before:
        endpoint.save()


def _record_breaker_transitions(endpoint: Endpoint, record: HeartbeatRecord, quotas: config.Quotas) -> None:
    """Store the in-process breaker's transitions. Past the quota, only one that closes the breaker is stored.

    The heartbeat is not refused: the client would resend the same transitions, and appear to be down.
    """
    for transition in record.heartbeat.moves:
        since = min(transition.since, time.time())  # a future timestamp would supersede every later transition
        status = BreakerStatus(transition.state, transition.reason, since, transition.trial_at)
        stored_status = endpoint.breaker_statuses.get("in_process", BreakerStatus())
        is_closing = status.state == "closed" and stored_status.state != "closed"
        if not status.is_after(stored_status):
            continue
        if is_closing or usage.try_charge_breaker_transition(record.caller, quotas):
            record_breaker_transition(record.agent_id, "in_process", status, record.caller.actor)
            endpoint.refresh_from_db()
