"""An operator's decisions on a capability request: approve, merge or reject."""

from collections.abc import Sequence
from typing import Annotated

from django.db.models import QuerySet
from msgspec import UNSET, Meta, UnsetType

from agent_reach.wire.types import Name, StrictStruct, Tag
from reach_common.errors import Problem, ValidationError
from registry import journal
from registry.actions import endpoint_capabilities
from registry.actions.capabilities import get_capability, get_or_create_capability, update_capability
from registry.config import CapabilitySpec, Description
from registry.journal import Topic
from registry.models import Capability, CapabilityRequest, EndpointCapability

Status = CapabilityRequest.Status
ApiKeyNames = Annotated[list[Name], Meta(min_length=1, max_length=1000)]


class ApproveRequest(StrictStruct, frozen=True):
    """`keys` names the requesting API keys that may provide the tag. It is optional if only one requested it."""

    keys: ApiKeyNames | None = None
    description: Description | UnsetType = UNSET
    idempotent: bool | UnsetType = UNSET


class MergeRequest(StrictStruct, frozen=True):
    into: Tag
    keys: ApiKeyNames | None = None


class RejectRequest(StrictStruct, frozen=True):
    """If `keys` is omitted, every pending request for the tag is rejected."""

    reason: Annotated[str, Meta(min_length=1, max_length=2000)]
    keys: ApiKeyNames | None = None


@journal.write_transaction()
def approve_request(tag: str, approval: ApproveRequest, actor: str) -> Capability:
    capability = endpoint_capabilities.find_capability(tag)
    # Approval is idempotent, so that a script can be rerun.
    is_already_approved = capability and not approval.keys and not _list_pending_requests(tag)
    selected_requests = [] if is_already_approved else _select_requests(tag, approval.keys)
    capability = capability or get_or_create_capability(tag, actor)
    update_capability(capability, CapabilitySpec(capability.name, approval.description, approval.idempotent), actor)
    _approve_selected(tag, capability, selected_requests, actor)
    return capability


@journal.write_transaction()
def merge_request(tag: str, merge: MergeRequest, actor: str) -> Capability:
    """Make `tag` an alias of an existing capability, and approve it for the selected API keys."""
    selected_requests = _select_requests(tag, merge.keys)
    capability = get_capability(merge.into)
    if endpoint_capabilities.find_capability(tag):
        raise ValidationError("into", f"{tag} is already in the capability catalog, so approve or reject it instead.")
    _exclude_pending_requests(tag)  # first, or adding the alias could approve unselected API keys
    update_capability(capability, CapabilitySpec(capability.name, aliases=[*capability.alias_names, tag]), actor)
    _approve_selected(tag, capability, selected_requests, actor)
    return Capability.objects.get(pk=capability.pk)


@journal.write_transaction()
def reject_request(tag: str, rejection: RejectRequest, actor: str) -> None:
    """Reject `tag` with a reason that the agent receives. Rejecting an approved API key revokes its approval."""
    key_names = rejection.keys or [request.owner for request in _list_pending_requests(tag)]
    for request in _select_requests(tag, key_names):
        _record_decision(request, Status.REJECTED, None, rejection.reason, actor)
    _reconcile_tag(tag, actor)


def list_requests(tag: str) -> QuerySet[CapabilityRequest]:
    """Return the requests for `tag` that an operator can decide."""
    return CapabilityRequest.objects.filter(tag=tag).exclude(status=Status.CLOSED)


def _list_pending_requests(tag: str) -> list[CapabilityRequest]:
    return list(CapabilityRequest.objects.filter(tag=tag, status=Status.PENDING))


def _select_requests(tag: str, key_names: Sequence[str] | None) -> list[CapabilityRequest]:
    """Return the requests of `key_names` for `tag`. `key_names` may be omitted only if there is one candidate."""
    requests_by_owner = {request.owner: request for request in list_requests(tag)}
    if not requests_by_owner:
        raise Problem("not_found", f"No API key has requested to provide {tag}.")
    if not key_names:
        key_names = [request.owner for request in _list_pending_requests(tag)] or list(requests_by_owner)
        if len(key_names) > 1:
            raise ValidationError(
                "keys", f"is required, since several API keys requested {tag}: {', '.join(key_names)}."
            )
    if unknown_names := [key_name for key_name in key_names if key_name not in requests_by_owner]:
        raise ValidationError(
            "keys", f"{', '.join(unknown_names)} did not request {tag}. Requested by: {', '.join(requests_by_owner)}."
        )
    return [requests_by_owner[key_name] for key_name in dict.fromkeys(key_names)]


def _approve_selected(tag: str, capability: Capability, selected_requests: list[CapabilityRequest], actor: str) -> None:
    for request in selected_requests:
        _record_decision(request, Status.APPROVED, capability, "", actor)
    _exclude_pending_requests(tag)
    _reconcile_tag(tag, actor)


def _exclude_pending_requests(tag: str) -> None:
    CapabilityRequest.objects.filter(tag=tag, status=Status.PENDING).update(excluded_by_operator=True)


def _record_decision(
    request: CapabilityRequest, status: str, capability: Capability | None, reason: str, actor: str
) -> None:
    changes = {request.owner: [request.status, status]}
    request.status, request.capability, request.reason = status, capability, reason
    request.excluded_by_operator = False
    request.save()
    journal.record_entry(Topic.CAPABILITY, request.tag, str(status), actor, reason, changes)


def _reconcile_tag(tag: str, actor: str) -> None:
    endpoint_capabilities.reconcile_capabilities(EndpointCapability.objects.filter(tag=tag), actor)
