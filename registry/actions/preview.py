"""The effect of an action on routing, found by running it in a transaction that is rolled back."""

from collections.abc import Callable
from typing import NamedTuple

from registry import journal
from registry.models import EndpointCapability, JournalEntry


class PoolMembership(NamedTuple):
    """A registered endpoint in a capability's pool."""

    agent_id: str
    capability: str
    drained: bool


class RoutingChange(NamedTuple):
    gained: list[PoolMembership]
    lost: list[PoolMembership]


@journal.write_transaction()
def preview_routing_change(action: Callable[[], object]) -> RoutingChange:
    """Return the pool memberships that `action` would add and remove. A Problem from `action` propagates."""
    with journal.dry_run_transaction():
        start_id = journal.get_latest_id()
        action()
        # Relays reload only the endpoints that the journal names, so no other endpoint's routing can change.
        entries = JournalEntry.objects.filter(id__gt=start_id, topic=journal.Topic.ENDPOINT)
        agent_ids = set(entries.values_list("subject", flat=True))
        after = _load_memberships(agent_ids)
    before = _load_memberships(agent_ids)
    return RoutingChange(sorted(after - before), sorted(before - after))


def _load_memberships(agent_ids: set[str]) -> set[PoolMembership]:
    served_capabilities = EndpointCapability.objects.filter(
        endpoint__agent_id__in=agent_ids, endpoint__registered=True
    ).exclude(capability=None)
    rows = served_capabilities.values_list("endpoint__agent_id", "capability__name", "endpoint__drained")
    return {PoolMembership(*row) for row in rows}
