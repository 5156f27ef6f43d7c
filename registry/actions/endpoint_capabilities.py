"""Decides which advertised tags each endpoint may serve.

Every action that can affect this ends by calling `reconcile_capabilities` on the EndpointCapability rows involved. A
decision is stored per API key name and tag, and applies only to that name's endpoints. Without a decision, the name's
`provides` grants apply.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.dispatch import receiver

from registry import journal, signals
from registry.auth.grants import is_granted
from registry.journal import Topic
from registry.models import Alias, ApiKey, Capability, CapabilityRequest, Endpoint, EndpointCapability, Settings

Status = CapabilityRequest.Status
RequestsByOwnerAndTag = dict[tuple[str, str], CapabilityRequest]


def load_capabilities_by_name(tags: Collection[str]) -> dict[str, Capability]:
    """Return the capabilities that `tags` refer to, keyed by each of their names and aliases."""
    aliased_ids = Alias.objects.filter(name__in=tags).values("capability")
    capabilities = Capability.objects.filter(Q(name__in=tags) | Q(pk__in=aliased_ids)).prefetch_related("aliases")
    return {name: capability for capability in capabilities for name in capability.all_names}


def find_capability(tag: str) -> Capability | None:
    """Return the capability with the name or alias `tag`, if there is one."""
    return load_capabilities_by_name([tag]).get(tag)


def reconcile_capabilities(rows: QuerySet[EndpointCapability], actor: str) -> int:
    """Link each row to the capability that it may serve, or open a request. Return the number opened."""
    rows = rows.select_related("endpoint", "capability")
    if not rows:
        return 0
    tags, owners = {row.tag for row in rows}, {row.endpoint.owner for row in rows}
    capabilities_by_name, provides_by_owner = load_capabilities_by_name(tags), _load_provides_grants(owners)
    requests = _load_requests(owners, {*tags, *capabilities_by_name})
    changes: defaultdict[tuple[str, str, str], journal.Changes] = defaultdict(dict)  # by agent_id, event and reason
    opened_count = 0

    for row in rows:
        owner, capability, reason = row.endpoint.owner, capabilities_by_name.get(row.tag), ""
        if owner not in provides_by_owner:
            capability, reason = None, f"{owner} has no live API key"
        elif not (capability and _authorize_tag(owner, row.tag, capability, provides_by_owner[owner], requests, actor)):
            capability, request = None, requests.get((owner, row.tag))
            if request and request.status == Status.REJECTED:
                reason = f"{row.tag} was rejected: {request.reason}"
            else:
                reason = "approval is pending"
                if row.endpoint.registered and not (request and request.status == Status.PENDING):
                    requests[owner, row.tag] = _open_request(owner, row.tag)
                    opened_count += 1
        if capability and capability.default_is_provisional and row.endpoint.registered:
            _resolve_provisional_default(capability, row, actor)
        if capability != row.capability:
            event = "serving" if capability else "not_serving"
            change = [target and target.name for target in (row.capability, capability)]
            changes[row.endpoint.agent_id, event, reason][row.tag] = change
            row.capability = capability
            row.save(update_fields=["capability"])
    for (agent_id, event, reason), changed_tags in changes.items():
        journal.record_entry(Topic.ENDPOINT, agent_id, event, actor, reason, changed_tags)
    return opened_count


def handle_alias_added(capability: Capability, alias: str, actor: str) -> None:
    """Update the requests after `alias` was added, so that only endpoints that advertise `alias` are affected.

    A grant that names `alias` exactly now covers the capability's other names, whose requests must stay pending.
    """
    names = capability.all_names
    pending_requests = list(
        CapabilityRequest.objects.filter(tag__in=names, status=Status.PENDING, excluded_by_operator=False)
    )
    owners = {request.owner for request in pending_requests}
    provides_by_owner, requests = _load_provides_grants(owners), _load_requests(owners, names)
    for request in pending_requests:
        if request.tag == alias:
            _inherit_approval(request.owner, alias, capability, requests, actor)
        elif _depends_on_alias(provides_by_owner.get(request.owner, ()), capability, alias):
            request.excluded_by_operator = True
            request.save()


def handle_alias_removed(capability: Capability, alias: str, actor: str) -> None:
    """Approve the capability's other tags where only a grant for `alias` covered them, so that they stay served."""
    owner_tag_pairs = set(capability.endpoint_capabilities.exclude(tag=alias).values_list("endpoint__owner", "tag"))
    owners = {owner for owner, _ in owner_tag_pairs}
    provides_by_owner, requests = _load_provides_grants(owners), _load_requests(owners, capability.all_names)
    for owner, tag in sorted(owner_tag_pairs):
        is_approved = _is_approved(requests.get((owner, tag)), capability)
        if not is_approved and _depends_on_alias(provides_by_owner.get(owner, ()), capability, alias):
            _store_approval(owner, tag, capability, f"its grant names the former alias {alias}", actor)


def withdraw_unused_requests(owner: str, tags: Collection[str], actor: str) -> None:
    """Close the pending requests of `owner` for those of `tags` that none of its endpoints advertises."""
    # A subquery, not a join: SQLite would drive a join from the `owner` index, and scan the owner's whole fleet.
    is_owned = Exists(Endpoint.objects.filter(pk=OuterRef("endpoint"), owner=owner))
    advertised_capabilities = EndpointCapability.objects.filter(is_owned, tag=OuterRef("tag"))
    pending_requests = CapabilityRequest.objects.filter(owner=owner, tag__in=tags, status=Status.PENDING)
    for request in pending_requests.filter(~Exists(advertised_capabilities)):
        _close_request(request, f"{owner} no longer offers it", actor)


@receiver(signals.last_api_key_revoked)
def close_pending_requests(name: str, actor: str, **_: Any) -> None:
    for request in CapabilityRequest.objects.filter(owner=name, status=Status.PENDING):
        _close_request(request, f"the last API key of {name} was revoked", actor)


def _load_provides_grants(owners: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Return the `provides` patterns of each of `owners` that has an active API key."""
    settings, provides_by_owner = Settings.load_current(), dict[str, tuple[str, ...]]()
    for api_key in ApiKey.objects.filter(name__in=owners, revoked_at=None):
        patterns = api_key.get_effective_grants(settings).provides
        provides_by_owner[api_key.name] = provides_by_owner.get(api_key.name, ()) + patterns
    return provides_by_owner


def _load_requests(owners: Collection[str], tags: Collection[str]) -> RequestsByOwnerAndTag:
    rows = CapabilityRequest.objects.filter(owner__in=owners, tag__in=tags)
    return {(request.owner, request.tag): request for request in rows}


def _authorize_tag(
    owner: str, tag: str, capability: Capability, patterns: tuple[str, ...], requests: RequestsByOwnerAndTag, actor: str
) -> bool:
    """Return whether `owner` may serve `capability` as `tag`, and resolve a pending request that `patterns` cover."""
    request = requests.get((owner, tag))
    if _is_approved(request, capability):
        return True
    if request and (request.status == Status.REJECTED or request.excluded_by_operator):
        return False
    is_pending = request and request.status == Status.PENDING
    if is_granted(patterns, capability.name, capability.alias_names):
        if is_pending:
            requests.pop((owner, tag)).delete()
            journal.record_entry(Topic.CAPABILITY, tag, "request_settled", actor, f"{owner} may now provide it")
        return True
    # A request that was already pending is not decided by a later approval of another name.
    return not is_pending and _inherit_approval(owner, tag, capability, requests, actor)


def _resolve_provisional_default(capability: Capability, first_provider: EndpointCapability, actor: str) -> None:
    """Clear a provisional `default_version` if `first_provider` lists another version, and otherwise confirm it.

    Routing is then the same whether the schemas or the providers are deployed first.
    """
    capability.default_is_provisional = False
    if set(first_provider.schema_versions) - {capability.default_version}:
        reason = f"its first provider, {first_provider.endpoint}, lists another version"
        changes = journal.assign_fields(capability, {"default_version": ""})
        journal.record_entry(Topic.CAPABILITY, capability.name, "changed", actor, reason, changes)
    capability.save()


def _inherit_approval(
    owner: str, tag: str, capability: Capability, requests: RequestsByOwnerAndTag, actor: str
) -> bool:
    """Copy the approval that `owner` has under another name of `capability`, if any, to `tag`.

    An agent can therefore switch from a merged tag to the capability's name. The copy is rejected separately.
    """
    for name in capability.all_names:
        if _is_approved(requests.get((owner, name)), capability):
            requests[owner, tag] = _store_approval(owner, tag, capability, f"it is approved for {name}", actor)
            return True
    return False


def _is_approved(request: CapabilityRequest | None, capability: Capability) -> bool:
    return request is not None and request.capability_id == capability.pk


def _depends_on_alias(patterns: tuple[str, ...], capability: Capability, alias: str) -> bool:
    """Return whether `patterns` cover `capability` with `alias` and not without it."""
    return alias in patterns and not is_granted(patterns, capability.name, set(capability.alias_names) - {alias})


def _store_approval(owner: str, tag: str, capability: Capability, reason: str, actor: str) -> CapabilityRequest:
    values = {"status": Status.APPROVED, "capability": capability}
    request, _ = CapabilityRequest.objects.update_or_create(tag=tag, owner=owner, defaults=values)
    journal.record_entry(Topic.CAPABILITY, tag, "request_settled", actor, f"{owner} may provide it: {reason}")
    return request


def _open_request(owner: str, tag: str) -> CapabilityRequest:
    """Create a request, or reopen one that was closed or was approved for a capability that `tag` no longer names."""
    values = {"status": Status.PENDING, "capability": None}
    request, _ = CapabilityRequest.objects.update_or_create(tag=tag, owner=owner, defaults=values)
    journal.record_entry(Topic.CAPABILITY, tag, "requested", f"key {owner}")
    return request


def _close_request(request: CapabilityRequest, reason: str, actor: str) -> None:
    """Delete a pending request. If `excluded_by_operator` records a decision, keep it with the status `closed`."""
    if request.excluded_by_operator:
        request.status = Status.CLOSED
        request.save()
    else:
        request.delete()
    journal.record_entry(Topic.CAPABILITY, request.tag, "request_withdrawn", actor, reason)
