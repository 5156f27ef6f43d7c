"""Actions on endpoints: registration, operator settings, deregistration and deletion."""

import time
from collections.abc import Sequence
from datetime import timedelta
from hashlib import sha256
from typing import Any

import msgspec
from django.db.models import F
from django.utils import timezone
from msgspec import UNSET, UnsetType
from yarl import URL

from agent_reach.wire.types import Registration, RegistrationStatus, StrictStruct, Weight
from reach_common import crypto
from reach_common.errors import Problem, ValidationError
from reach_common.http import ssrf
from reach_common.redaction import HIDDEN
from registry import config, journal
from registry.actions import endpoint_capabilities, incidents, usage
from registry.auth.key_cache import Caller
from registry.journal import Topic
from registry.models import (
    TOOL_PREFIX,
    CapabilityRequest,
    Endpoint,
    EndpointCapability,
    EndpointTombstone,
    RegistryUsage,
    Settings,
)
from registry.quotas import check_quota

MAX_METADATA_BYTES = 16 * 1024
MAX_VERSIONS_PER_TAG = 100
MAX_JOURNAL_VALUE_BYTES = 512
REPLICA_RETENTION = timedelta(days=7)


class EndpointUpdate(StrictStruct, frozen=True):
    """Operator settings of an endpoint. A null `weight` restores the weight that the agent reports."""

    drained: bool | UnsetType = UNSET
    weight: Weight | UnsetType | None = UNSET


def get_owned_endpoint(agent_id: str, caller: Caller) -> Endpoint:
    return check_ownership(Endpoint.objects.filter(agent_id=agent_id, registered=True).first(), agent_id, caller)


def check_ownership(endpoint: Endpoint | None, agent_id: str, caller: Caller) -> Endpoint:
    """Return `endpoint` if `caller` owns it or is an admin. Otherwise raise `not_found` or `forbidden`."""
    if endpoint is None:
        raise Problem("not_found", f"No endpoint with agent_id {agent_id} is registered.")
    if endpoint.owner != caller.name and not caller.is_admin:
        raise Problem("forbidden", f"Endpoint {agent_id} belongs to another API key name.")
    return endpoint


@journal.write_transaction()
def register_endpoint(registration: Registration, caller: Caller) -> RegistrationStatus:
    if registration.agent_id.startswith(TOOL_PREFIX):
        raise ValidationError("agent_id", f"must not begin with {TOOL_PREFIX}, which is reserved for tools.")
    settings = Settings.load_current()
    reported_fields = _validate_reported_fields(registration, settings)
    endpoint = Endpoint.objects.filter(agent_id=registration.agent_id).first()
    endpoint = endpoint or _allocate_endpoint(registration.agent_id, caller, settings.quotas)
    if endpoint.owner != caller.name:
        detail = (
            f"The agent_id {endpoint} belongs to another API key name. "
            "Choose another agent_id, or have an operator delete the endpoint in admin."
        )
        raise Problem("forbidden", detail, field="agent_id")
    if endpoint.removed:
        detail = f"An operator removed the endpoint {endpoint}. It cannot register until an operator restores it."
        raise Problem("forbidden", detail, field="agent_id")

    registration_fields = {"registered": True, "leaving": False, "key_id": caller.key_id}
    changes = journal.assign_fields(endpoint, reported_fields | registration_fields)
    changes |= _assign_auth_token(endpoint, registration.auth_token)
    if changes.keys() & {"registered", "url", "health_check_url"}:
        # The recorded health applies to another address, or to a registration that has ended.
        _reset_health(endpoint)
    if "url" in changes:
        _expedite_breaker_probe(endpoint)
    endpoint.save()
    previous_versions_by_tag = dict(endpoint.advertised_capabilities.values_list("tag", "schema_versions"))
    changes |= _replace_advertised_capabilities(endpoint, registration, previous_versions_by_tag)
    if changes:
        for field in changes.keys() & {"metadata", "capabilities"}:
            changes[field] = _compact_change(*changes[field])
        journal.record_entry(Topic.ENDPOINT, endpoint.agent_id, "registered", caller.actor, changes=changes)
    opened_count = endpoint_capabilities.reconcile_capabilities(endpoint.advertised_capabilities.all(), caller.actor)
    dropped_tags = previous_versions_by_tag.keys() - registration.capabilities
    endpoint_capabilities.withdraw_unused_requests(caller.name, dropped_tags, caller.actor)
    if changes:
        if opened_count:
            usage.check_pending_requests(caller, settings.quotas)
        usage.charge_changes(caller, 1 + opened_count)
    incidents.reconcile_incident(endpoint, incidents.REGISTERED)
    return get_registration_statuses([endpoint], settings.health_check)[endpoint.agent_id]


@journal.write_transaction()
def update_endpoint(agent_id: str, update: EndpointUpdate, actor: str) -> Endpoint:
    endpoint = Endpoint.objects.get(agent_id=agent_id)
    values = {"drained": update.drained, "operator_weight": update.weight}
    given_values = {name: value for name, value in values.items() if value is not UNSET}
    if changes := journal.assign_fields(endpoint, given_values):
        endpoint.save()
        journal.record_entry(Topic.ENDPOINT, agent_id, "adjusted", actor, changes=changes)
        incidents.reconcile_incident(endpoint, incidents.DRAINED)
    return endpoint


@journal.write_transaction()
def deregister_endpoint(agent_id: str, instance_id: str | None, caller: Caller) -> None:
    """End a registration. This is exempt from quotas: it happens at most once for each charged registration."""
    endpoint = check_instance(get_owned_endpoint(agent_id, caller), instance_id)
    endpoint.registered = False
    endpoint.save()
    journal.record_entry(Topic.ENDPOINT, agent_id, "deregistered", caller.actor)
    incidents.reconcile_incident(endpoint, incidents.DEREGISTERED)


@journal.write_transaction()
def remove_endpoint(agent_id: str, actor: str) -> None:
    """Deregister an endpoint, and refuse its registrations until `restore_endpoint`."""
    _reject_tool_id(agent_id)
    for endpoint in Endpoint.objects.filter(agent_id=agent_id, removed=False):
        endpoint.register_on_restore = endpoint.registered and not endpoint.heartbeat_at
        endpoint.removed, endpoint.registered = True, False
        endpoint.save()
        journal.record_entry(Topic.ENDPOINT, agent_id, "removed", actor)
        incidents.reconcile_incident(endpoint, incidents.REMOVED)


@journal.write_transaction()
def restore_endpoint(agent_id: str, actor: str) -> None:
    """Undo `remove_endpoint`. An agent that sends heartbeats registers again by itself; any other is registered now."""
    for endpoint in Endpoint.objects.filter(agent_id=agent_id, removed=True):
        endpoint.removed, endpoint.registered = False, endpoint.register_on_restore
        _reset_health(endpoint)
        endpoint.save()
        journal.record_entry(Topic.ENDPOINT, agent_id, "restored", actor)
        endpoint_capabilities.reconcile_capabilities(endpoint.advertised_capabilities.all(), actor)
        incidents.reconcile_incident(endpoint, incidents.RESTORED)


@journal.write_transaction()
def purge_endpoint(agent_id: str, actor: str) -> None:
    """Delete an endpoint, which frees its agent_id for any API key. A drained or removed one leaves a tombstone."""
    _reject_tool_id(agent_id)
    for endpoint in Endpoint.objects.filter(agent_id=agent_id):
        endpoint.registered = False
        incidents.reconcile_incident(endpoint, incidents.DELETED)
        if endpoint.drained or endpoint.removed:
            EndpointTombstone.objects.get_or_create(agent_id=agent_id, owner=endpoint.owner)
        tags = list(endpoint.advertised_capabilities.values_list("tag", flat=True))
        endpoint.delete()
        RegistryUsage.objects.filter(owner=endpoint.owner).update(endpoint_count=F("endpoint_count") - 1)
        journal.record_entry(Topic.ENDPOINT, agent_id, "purged", actor)
        endpoint_capabilities.withdraw_unused_requests(endpoint.owner, tags, actor)


def purge_expired_replicas() -> None:
    """Purge deregistered replicas with no heartbeat within REPLICA_RETENTION.

    A replica's agent_id was generated for one process, so it will never register again.
    """
    cutoff = timezone.now() - REPLICA_RETENTION
    expired_endpoints = Endpoint.objects.filter(registered=False, removed=False, heartbeat_at__lt=cutoff)
    candidates = expired_endpoints.filter(agent_id__contains="@").exclude(instance_id="")
    for agent_id, instance_id in candidates.values_list("agent_id", "instance_id"):
        if agent_id.endswith(f"@{instance_id}"):
            purge_endpoint(agent_id, journal.RELAY_ACTOR)


def is_replaced(endpoint: Endpoint, instance_id: str | None) -> bool:
    """Return whether `instance_id` is an old process whose agent_id a newer process has registered."""
    return bool(instance_id and endpoint.instance_id and instance_id != endpoint.instance_id)


def check_instance(endpoint: Endpoint, instance_id: str | None) -> Endpoint:
    _reject_tool_id(endpoint.agent_id)
    if is_replaced(endpoint, instance_id):
        detail = f"Another process has since registered as {endpoint}, so instance_id {instance_id} is out of date."
        raise Problem("forbidden", detail, field="instance_id")
    return endpoint


def get_registration_statuses(
    endpoints: Sequence[Endpoint], health_config: config.HealthCheckConfig
) -> dict[str, RegistrationStatus]:
    """Return the pending and rejected capabilities of each endpoint, by agent_id."""
    statuses = {
        endpoint.agent_id: RegistrationStatus(endpoint.agent_id, [], {}, health_config.interval_seconds / 2)
        for endpoint in endpoints
    }
    unserved_capabilities = EndpointCapability.objects.filter(endpoint__in=endpoints, capability=None)
    if unserved_rows := list(unserved_capabilities.values_list("endpoint__agent_id", "endpoint__owner", "tag")):
        rejected_requests = CapabilityRequest.objects.filter(
            tag__in={tag for _, _, tag in unserved_rows}, status=CapabilityRequest.Status.REJECTED
        )
        rejection_reasons = {
            (owner, tag): reason for owner, tag, reason in rejected_requests.values_list("owner", "tag", "reason")
        }
        for agent_id, owner, tag in unserved_rows:
            if (owner, tag) in rejection_reasons:
                statuses[agent_id].rejected_capabilities[tag] = rejection_reasons[owner, tag]
            else:
                statuses[agent_id].pending_capabilities.append(tag)
    return statuses


def _allocate_endpoint(agent_id: str, caller: Caller, quotas: config.Quotas) -> Endpoint:
    """Return a new, unsaved endpoint, counted against `quotas.endpoints`.

    At the quota, the oldest deregistered endpoint with no operator settings is evicted. Rolling restarts with
    generated agent_ids therefore never exhaust it.
    """
    if usage.load_usage(caller.name).endpoint_count >= quotas.endpoints and not caller.is_admin:
        owned_endpoints = Endpoint.objects.filter(owner=caller.name)
        evictable_endpoints = owned_endpoints.filter(
            registered=False, removed=False, drained=False, operator_weight=None
        )
        if oldest_endpoint := evictable_endpoints.order_by("registered_at").first():
            purge_endpoint(oldest_endpoint.agent_id, journal.RELAY_ACTOR)
        else:
            check_quota(caller, quotas, "endpoints", owned_endpoints.count() + 1, "Deregister an endpoint")
    RegistryUsage.objects.filter(owner=caller.name).update(endpoint_count=F("endpoint_count") + 1)
    tombstone_count, _ = EndpointTombstone.objects.filter(agent_id=agent_id, owner=caller.name).delete()
    return Endpoint(agent_id=agent_id, owner=caller.name, registered=False, drained=bool(tombstone_count))


def _assign_auth_token(endpoint: Endpoint, auth_token: str | None) -> journal.Changes:
    """Encrypt `auth_token` into `endpoint` if it differs from the stored one, and return the change without it."""
    previous_ciphertext = endpoint.encrypted_token
    is_unchanged = auth_token == crypto.decrypt_secret(previous_ciphertext) if auth_token else not previous_ciphertext
    if is_unchanged:
        return {}
    endpoint.encrypted_token = crypto.encrypt_secret(auth_token) if auth_token else ""
    return {"auth_token": [HIDDEN if previous_ciphertext else None, HIDDEN if auth_token else None]}


def _reset_health(endpoint: Endpoint) -> None:
    endpoint.health, endpoint.health_reason, endpoint.failed_checks = Endpoint.Health.UNKNOWN, "", 0
    endpoint.checked_at = endpoint.heartbeat_at = None
    endpoint.registered_at = endpoint.health_since = endpoint.check_claimed_at = timezone.now()


def _compact_change(before: dict[str, Any], after: dict[str, Any]) -> list[Any]:
    """Return the entries that differ, for the journal. A side over MAX_JOURNAL_VALUE_BYTES becomes a size and hash."""
    sides: list[Any] = []
    for side, other_side in ((before, after), (after, before)):
        changed_entries = {name: value for name, value in side.items() if (name, value) not in other_side.items()}
        encoded_entries = msgspec.json.encode(changed_entries)
        if len(encoded_entries) <= MAX_JOURNAL_VALUE_BYTES:
            sides.append(changed_entries)
        else:
            sides.append(f"({len(encoded_entries)} bytes, SHA-256 {sha256(encoded_entries).hexdigest()[:12]})")
    return sides


def _expedite_breaker_probe(endpoint: Endpoint) -> None:
    """Make an open breaker's probe due now, since its failures were at another address.

    The breaker stays open, so only a successful call closes it.
    """
    status, now = endpoint.breaker_statuses[endpoint.primary_channel], time.time()
    if status.state == "open" and status.probe_at > now:
        due_status = status.with_transition("open", status.reason, now, probe_at=now)
        endpoint.set_breaker_status(endpoint.primary_channel, due_status)


def _reject_tool_id(agent_id: str) -> None:
    if agent_id.startswith(TOOL_PREFIX):
        raise Problem("invalid_request", f"{agent_id} is a tool. Change or delete it through /api/tools or in admin.")


def _validate_reported_fields(registration: Registration, settings: config.Settings) -> dict[str, Any]:
    """Validate `registration`, and return the values of the Endpoint fields that it sets."""
    denied_networks = settings.parse_deny_networks()
    url, health_check_url = registration.url, registration.health_check_url
    for field, field_url in (("url", url), ("health_check_url", health_check_url)):
        if field_url is not None and (rejection_reason := ssrf.get_url_rejection_reason(field_url, denied_networks)):
            raise ValidationError(field, f"{rejection_reason}.")
    if not url and health_check_url:
        url = str(URL(health_check_url).origin() / "reach")
    if not url and "http" in registration.supported_channels:
        raise ValidationError("url", "is required for the http channel, unless health_check_url is given.")
    if len(msgspec.json.encode(registration.metadata)) > MAX_METADATA_BYTES:
        raise ValidationError("metadata", f"is larger than {MAX_METADATA_BYTES // 1024} KiB.")
    return {
        "url": url or "",
        "health_check_url": health_check_url or "",
        "protocol": registration.protocol,
        "supported_channels": list(registration.supported_channels),
        "reported_weight": registration.weight,
        "metadata": registration.metadata,
        "max_concurrency": registration.max_concurrency,
        "rate_per_second": registration.rate_per_second,
        "instance_id": registration.instance_id or "",
    }


def _replace_advertised_capabilities(
    endpoint: Endpoint, registration: Registration, before: dict[str, list[str]]
) -> journal.Changes:
    tags, versions = registration.capabilities, registration.schema_versions
    if isinstance(versions, list):
        versions = dict.fromkeys(tags, versions)
    if unknown_tags := versions.keys() - tags:
        raise ValidationError(f"schema_versions.{min(unknown_tags)}", "is not one of the tags in capabilities.")
    if any(len(tag_versions) > MAX_VERSIONS_PER_TAG for tag_versions in versions.values()):
        raise ValidationError(
            "schema_versions", f"must list at most {MAX_VERSIONS_PER_TAG} versions for each capability."
        )
    after = {tag: sorted(set(versions.get(tag, []))) for tag in tags}
    if before == after:
        return {}
    endpoint.advertised_capabilities.exclude(tag__in=tags).delete()
    EndpointCapability.objects.bulk_create(
        [
            EndpointCapability(endpoint=endpoint, tag=tag, schema_versions=tag_versions)
            for tag, tag_versions in after.items()
        ],
        update_conflicts=True,
        unique_fields=["endpoint", "tag"],
        update_fields=["schema_versions"],
    )
    return {"capabilities": [before, after]}
