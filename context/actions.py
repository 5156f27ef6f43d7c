"""Write operations on a context: pinning, retention rules, sharing, deletion and expiry."""

from datetime import timedelta

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from context import access, quotas
from context.access import ContextRef
from context.models import AppendIdempotencyRecord, Block, Context, Message, StateVersion, Summary, ToolCall
from context.window.retention_rules import BlockRanker, RetentionRules
from reach_common.errors import Problem, ValidationError
from registry import journal
from registry.auth.grants import is_granted
from registry.auth.key_cache import Caller
from registry.config import Quotas
from registry.journal import Topic
from registry.models import ApiKey, Settings
from routing.actions import delete_in_batches

MAX_INLINE_PURGE_MESSAGES = 10_000  # `prune_contexts` purges a longer history
PRUNE_BATCH_SIZE = 1000


@transaction.atomic
def set_message_pinned(ref: ContextRef, caller: Caller, position: int, pinned: bool) -> Message:
    context = access.lock_context(ref, caller)
    messages = Message.objects.filter(context=context)
    message = messages.filter(position=position).first()
    if message is None:
        raise Problem("not_found", f"Context {context} has no message at position {position}.")
    message.pinned = pinned
    message.save(update_fields=["pinned"])
    block = Block.objects.get(context=context, position=message.block)
    block.pinned = messages.filter(block=block.position, pinned=True).exists()
    block.rank, _ = BlockRanker(context).rank_block(block)
    block.save()
    context.save(update_fields=["used_at"])
    return message


@transaction.atomic
def set_rules(ref: ContextRef, caller: Caller, rules: RetentionRules, limits: Quotas) -> None:
    rules.validate_matchers()
    context = access.lock_or_create_context(ref, caller, limits)
    access.require_owner(context, caller, "set its rules")
    if journal.assign_fields(context, {"rules": msgspec.to_builtins(rules)}):
        rank_expression = BlockRanker(context).build_rank_expression()
        Block.objects.filter(context=context).exclude(rank=rank_expression).update(rank=rank_expression)
    context.save()


@journal.write_transaction()
def share_context(ref: ContextRef, caller: Caller, api_key_names: list[str], limits: Quotas) -> list[str]:
    """Replace the API key names that the context is shared with, and return the stored list."""
    context = access.lock_or_create_context(ref, caller, limits)
    access.require_owner(context, caller, "share it")
    _check_recipients(context, api_key_names)
    recipient_names = sorted(set(api_key_names) - {context.owner})
    if changes := journal.assign_fields(context, {"shared_with": recipient_names}):
        previous_names, _ = changes["shared_with"]
        if set(recipient_names) - set(previous_names):  # revoking a share is never rejected
            quotas.charge_change(caller, limits)
        journal.record_entry(Topic.CONTEXT, ref.name, "shared", caller.actor, changes=changes)
    context.save()
    return recipient_names


def _check_recipients(context: Context, api_key_names: list[str]) -> None:
    """Raise unless each newly added name has an active API key whose `context_owners` covers the owner."""
    settings = Settings.load_current()
    active_api_keys = ApiKey.objects.filter(name__in=api_key_names, revoked_at=None)
    accepting_names = {
        api_key.name
        for api_key in active_api_keys
        if is_granted(api_key.get_effective_grants(settings).context_owners, context.owner)
    }
    for index, api_key_name in enumerate(api_key_names):
        if api_key_name in accepting_names or api_key_name in (context.owner, *context.shared_with):
            continue
        if not any(api_key.name == api_key_name for api_key in active_api_keys):
            raise ValidationError(f"keys[{index}]", f"there is no active API key named {api_key_name}.")
        advice = f"Ask an operator to add {context.owner} to the grant `context_owners` of {api_key_name}."
        raise Problem("forbidden", f"{api_key_name} does not accept this share. {advice}", field=f"keys[{index}]")


def delete_context(ref: ContextRef, caller: Caller) -> None:
    with journal.write_transaction():
        context = access.lock_context_to_delete(ref, caller)
        reason = f"owned by {context.owner}, with {context.length} messages"
        journal.record_entry(Topic.CONTEXT, ref.name, "deleted", caller.actor, reason)
        _mark_deleted(context)
    if context.length <= MAX_INLINE_PURGE_MESSAGES:
        _purge_context(context.pk)


def prune_contexts() -> None:
    """Delete the contexts that have been idle for `context.idle_days`, and purge the rows of deleted contexts."""
    idle_filter = Q(used_at__lt=timezone.now() - timedelta(days=Settings.load_current().context.idle_days))
    prunable_contexts = Context.objects.filter(idle_filter | Q(name=None))
    while context_ids := list(prunable_contexts.values_list("pk", flat=True)[:PRUNE_BATCH_SIZE]):
        for context_id in context_ids:
            with transaction.atomic():
                context = prunable_contexts.select_for_update().filter(pk=context_id).first()
                if context and context.name:
                    _mark_deleted(context)
            if context:  # None if it was used after the first query
                _purge_context(context_id)


def _mark_deleted(context: Context) -> None:
    Context.objects.filter(pk=context.pk).update(name=None)
    quotas.refund_context(context)


def _purge_context(context_id: int) -> None:
    for model in (Message, Block, ToolCall, AppendIdempotencyRecord, Summary, StateVersion):
        delete_in_batches(model.objects.filter(context_id=context_id))
    Context.objects.filter(pk=context_id).delete()
