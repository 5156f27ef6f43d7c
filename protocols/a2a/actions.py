"""A2A database writes: storing agent cards and pruning affinity records."""

from typing import Any

import msgspec
from django.db.models import Count, QuerySet
from django.utils import timezone

from agent_reach.wire.types import Registration, RegistrationStatus
from protocols.a2a.card_parser import ParsedAgentCard
from protocols.a2a.models import Affinity, AgentCard, ContextAffinity, TaskAffinity
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from reach_common.redaction import redact_secrets
from registry import journal
from registry.actions.endpoints import register_endpoint
from registry.auth.key_cache import Caller
from registry.models import ApiKey, Endpoint, Settings
from routing.actions import delete_in_batches


@journal.write_transaction()
def register_agent(registration: Registration, card: ParsedAgentCard, caller: Caller) -> RegistrationStatus:
    """Register an A2A endpoint and store its card. Every interface URL must pass the SSRF check."""
    denied_networks = Settings.load_current().parse_deny_networks()
    for interface in card.interfaces.values():
        if rejection_reason := ssrf.get_url_rejection_reason(interface.url, denied_networks):
            interface_url = redact_secrets(interface.url)
            raise ValidationError(
                "url", f"the agent card's interface URL {interface_url} is not allowed: {rejection_reason}."
            )
    status = register_endpoint(registration, caller)
    _store_card(Endpoint.objects.get(agent_id=registration.agent_id), card, caller.actor)
    return status


def update_card(probed_endpoint: Endpoint, fetched_card: ParsedAgentCard) -> None:
    """Store the card that a health check fetched, unless the endpoint has registered again since."""
    stored_card = AgentCard.objects.filter(endpoint=probed_endpoint).values_list("profile", flat=True).first()
    if stored_card is None or msgspec.to_builtins(_merge_card(stored_card, fetched_card)) == stored_card:
        return
    with journal.write_transaction():
        rows = AgentCard.objects.filter(endpoint=probed_endpoint, endpoint__registered_at=probed_endpoint.registered_at)
        if row := rows.first():
            row.endpoint.url = fetched_card.url
            row.endpoint.save(update_fields=["url"])
            _store_card(row.endpoint, _merge_card(row.profile, fetched_card), journal.RELAY_ACTOR)


def prune_affinities() -> None:
    """Delete the affinity records that have expired or exceed the `a2a_tasks` quota."""
    quota = Settings.load_current().quotas.a2a_tasks
    for model in (ContextAffinity, TaskAffinity):
        delete_in_batches(model.objects.filter(used_at__lt=timezone.now() - Affinity.RETENTION))
        _evict_affinities(model.objects.all(), quota)


def _evict_affinities(affinities: QuerySet[Any], quota: int) -> None:
    """Keep the `quota` most recently used records of each API key name that has no admin API key.

    A2A has no method to delete a task, so rejecting messages at the quota would lock a caller out until its records
    expire.
    """
    admin_names = ApiKey.objects.filter(role=ApiKey.Role.ADMIN, revoked_at=None).values("name")
    owner_counts = affinities.exclude(owner__in=admin_names).values("owner").annotate(record_count=Count("pk"))
    for owner in owner_counts.filter(record_count__gt=quota).values_list("owner", flat=True):
        owner_affinities = affinities.filter(owner=owner)
        for cutoff in owner_affinities.order_by("-used_at").values_list("used_at", flat=True)[quota - 1 : quota]:
            delete_in_batches(owner_affinities.filter(used_at__lt=cutoff))


def _merge_card(stored_card: dict[str, Any], fetched_card: ParsedAgentCard) -> ParsedAgentCard:
    return msgspec.convert(stored_card, ParsedAgentCard).apply_update(fetched_card)


def _store_card(endpoint: Endpoint, card: ParsedAgentCard, actor: str) -> None:
    row = AgentCard.objects.filter(endpoint=endpoint).first() or AgentCard(endpoint=endpoint, profile={})
    previous_card, row.profile = row.profile, msgspec.to_builtins(card)
    if changed_fields := journal.compute_changes(previous_card, row.profile):
        row.save()
        reason = f"agent card fields changed: {', '.join(changed_fields)}" if previous_card else ""
        journal.record_listing_change(endpoint.agent_id, "card_read", actor, reason)
