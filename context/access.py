"""Resolves a context id for an API key.

Ids are scoped to their owner. Access to another owner's context requires both a share and a grant.
"""

from typing import NamedTuple

from django.utils import timezone

from context import quotas
from context.models import Context
from reach_common.errors import Problem, ValidationError
from registry.auth.grants import is_granted
from registry.auth.key_cache import Caller
from registry.config import Quotas


class ContextRef(NamedTuple):
    """A context id. If `owner` is None, it refers to the caller's context, or else to one shared with the caller."""

    name: str
    owner: str | None = None


def get_context(ref: ContextRef, caller: Caller) -> Context:
    if context := _find_context(ref, caller):
        return context
    raise _build_missing_error(ref, caller)


def lock_context(ref: ContextRef, caller: Caller) -> Context:
    """Return the context, with its row locked until the transaction ends. The calling code must save it."""
    context = _find_context(ref, caller, lock=True)
    if context is None:
        raise _build_missing_error(ref, caller)
    context.used_at = timezone.now()
    return context


def lock_or_create_context(ref: ContextRef, caller: Caller, limits: Quotas) -> Context:
    """Like `lock_context`, but create a missing context, unless `ref` names another owner."""
    context = _find_context(ref, caller, lock=True)
    if context is None:
        if ref.owner not in (None, caller.name):
            raise _build_missing_error(ref, caller)
        context, is_new = Context.objects.select_for_update().get_or_create(name=ref.name, owner=caller.name)
        if is_new:
            quotas.charge_context(context, caller, limits)
    context.used_at = timezone.now()
    return context


def lock_context_to_delete(ref: ContextRef, caller: Caller) -> Context:
    """Lock and return a context that `caller` may delete. An admin API key needs no read access."""
    if not caller.is_admin:
        context = lock_context(ref, caller)
        require_owner(context, caller, "delete it")
        return context
    contexts = Context.objects.select_for_update().filter(name=ref.name)
    target_context = contexts.filter(owner=ref.owner or caller.name).first()
    if not (target_context or ref.owner):
        target_context = _get_single_context(ref, list(contexts))
    if target_context is None:
        raise build_not_found_error(ref.name)
    return target_context


def require_owner(context: Context, caller: Caller, action_description: str) -> None:
    if context.owner != caller.name:
        raise Problem("forbidden", f"Only the owner of context {context} ({context.owner}) may {action_description}.")


def build_not_found_error(name: str | None) -> Problem:
    return Problem("not_found", f"Context {name} does not exist. Append a message or set key state to create it.")


def _find_context(ref: ContextRef, caller: Caller, *, lock: bool = False) -> Context | None:
    """Return the context that `ref` refers to, if `caller` may use it."""
    contexts = Context.objects.select_for_update() if lock else Context.objects.all()
    context = contexts.filter(name=ref.name, owner=ref.owner or caller.name).first()
    if context or ref.owner:
        return _select_accessible_context(ref, caller, [context] if context else [])
    # Lock only the match: other owners' contexts with this name are unrelated to the caller.
    context = _select_accessible_context(ref, caller, list(Context.objects.filter(name=ref.name)))
    if context and lock:
        return _select_accessible_context(ref, caller, list(contexts.filter(pk=context.pk, name=ref.name)))
    return context


def _select_accessible_context(ref: ContextRef, caller: Caller, candidates: list[Context]) -> Context | None:
    """Return the one of `candidates` that `caller` may use, if any.

    Raise `forbidden` if `caller` lacks only the grant. Returning None would let a write fork the shared conversation.
    """
    if accessible_contexts := [candidate for candidate in candidates if _is_accessible(candidate, caller)]:
        return _get_single_context(ref, accessible_contexts)
    for candidate in candidates:
        if caller.name in candidate.shared_with:
            raise Problem(
                "forbidden",
                f"This API key does not accept contexts shared by {candidate.owner}. Ask an operator to add "
                f"{candidate.owner} to its `context_owners`, or pass owner={caller.name} for a separate context.",
            )
    return None


def _get_single_context(ref: ContextRef, candidates: list[Context]) -> Context | None:
    if len(candidates) > 1:
        owners = ", ".join(sorted(candidate.owner for candidate in candidates))
        raise ValidationError("owner", f"is required, since several owners have a context {ref.name}: {owners}.")
    return candidates[0] if candidates else None


def _is_accessible(context: Context, caller: Caller) -> bool:
    return context.owner == caller.name or (
        caller.name in context.shared_with and is_granted(caller.grants.context_owners, context.owner)
    )


def _build_missing_error(ref: ContextRef, caller: Caller) -> Problem:
    """Return an error that does not reveal whether a context exists that is not shared with `caller`."""
    if ref.owner in (None, caller.name):
        return build_not_found_error(ref.name)
    return Problem("forbidden", f"No context {ref.name} of owner {ref.owner} is shared with this API key.")
