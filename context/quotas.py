"""Charges contexts and their size to the quotas of their owner, regardless of which API key writes to them.

An admin API key is exempt from the limits, so its usage is recorded but never summed.
"""

from dataclasses import replace

from django.utils import timezone

from context.models import Context
from registry.auth.key_cache import Caller
from registry.config import Quotas
from registry.quotas import check_quota
from routing.models import UsageCounter
from routing.usage import MIB, ROW_OVERHEAD_BYTES, add_usage, get_daily_usage, get_hour_bucket, get_usage

Resource = UsageCounter.Resource

BUCKET_COUNT = 16  # counter shards, to reduce lock contention between writers to different contexts of one owner


def charge_context(context: Context, caller: Caller, limits: Quotas) -> None:
    add_usage(context.owner, Resource.CONTEXTS, context.pk % BUCKET_COUNT, 1)
    if not caller.is_admin:
        context_count = get_usage(context.owner, Resource.CONTEXTS)
        check_quota(caller, limits, "contexts", context_count, "Delete some contexts")
    charge_change(caller, limits)  # prepays the journal entry of its deletion, which is never rejected


def charge_change(caller: Caller, limits: Quotas) -> None:
    """Charge one change that adds a journal entry. The journal is never pruned, so its growth needs a quota."""
    add_usage(caller.name, Resource.CONTEXT_CHANGES, get_hour_bucket(timezone.now()), 1)
    if not caller.is_admin:
        change_count = get_daily_usage(caller.name, Resource.CONTEXT_CHANGES)
        check_quota(caller, limits, "context_changes_per_day", change_count, "Reuse contexts")


def charge_bytes(context: Context, caller: Caller, limits: Quotas, *, text_bytes: int, row_count: int) -> None:
    """Charge new rows to the owner's quota and to `context.size_bytes`. The calling code must save `context`."""
    size_bytes = text_bytes + row_count * ROW_OVERHEAD_BYTES
    context.size_bytes += size_bytes
    add_usage(context.owner, Resource.CONTEXT_BYTES, context.pk % BUCKET_COUNT, size_bytes)
    if not caller.is_admin:
        owner = caller if caller.name == context.owner else replace(caller, name=context.owner)
        used_mib = get_usage(context.owner, Resource.CONTEXT_BYTES) / MIB
        check_quota(owner, limits, "context_mib", used_mib, "Delete some contexts")


def refund_context(context: Context) -> None:
    add_usage(context.owner, Resource.CONTEXTS, context.pk % BUCKET_COUNT, -1)
    add_usage(context.owner, Resource.CONTEXT_BYTES, context.pk % BUCKET_COUNT, -context.size_bytes)
