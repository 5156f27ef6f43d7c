"""Storage quotas for messaging.

Checks use cached usage, and the published volume is saved by write-behind, so a publish normally adds no query. These
classes are not thread-safe: only the group commit thread may use them.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from django.db import transaction
from django.db.models import Count, Sum
from django.utils import timezone

from messaging.models import DeadLetter, Subscription
from messaging.subscription_cache import SubscriptionSnapshot
from reach_common.db.raw_sql import set_lock_timeout
from reach_common.errors import Problem
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.models import ApiKey
from registry.quotas import check_quota
from routing.models import UsageCounter
from routing.usage import MIB, add_usage, get_daily_usage, get_hour_bucket

# Charged for a message's id, ordering key and index entries. It bounds the count of empty messages.
MESSAGE_OVERHEAD_BYTES = 1024
CACHE_TTL_SECONDS = 10
OVER_QUOTA_CACHE_TTL_SECONDS = 1
SAVE_INTERVAL_SECONDS = 5


@dataclass(slots=True)
class CachedUsage:
    byte_count: int
    queried_at: float


class UsageCache:
    """Bytes in use by API key name: the result of `query_usage`, plus what this relay has added since."""

    def __init__(self, query_usage: Callable[[str], int], limit_mib: int, exempt_names: Collection[str]) -> None:
        self._query_usage = query_usage
        self._limit_bytes = limit_mib * MIB
        self._exempt_names = exempt_names
        self._entries: dict[str, CachedUsage] = {}

    def get_projected_mib(self, name: str, added_bytes: int) -> float:
        """Return the usage of `name` in MiB after adding `added_bytes`, or 0 if `name` is exempt."""
        if name in self._exempt_names:
            return 0
        entry, now = self._entries.get(name), time.monotonic()
        is_over_quota = entry and entry.byte_count + added_bytes > self._limit_bytes
        ttl_seconds = OVER_QUOTA_CACHE_TTL_SECONDS if is_over_quota else CACHE_TTL_SECONDS
        if entry is None or now - entry.queried_at > ttl_seconds:
            entry = self._entries[name] = CachedUsage(self._query_usage(name), now)
        return (entry.byte_count + added_bytes) / MIB

    def add_bytes(self, name: str, byte_count: int) -> None:
        if entry := self._entries.get(name):
            entry.byte_count += byte_count


class PublishedVolume:
    """The bytes that each API key name has published. They are counted in memory, and saved periodically."""

    def __init__(self) -> None:
        self._unsaved_bytes: Counter[str] = Counter()  # by publisher; committed, but not yet in a UsageCounter
        self._next_save_at = 0.0

    def add_bytes(self, publisher: str, byte_count: int) -> None:
        self._unsaved_bytes[publisher] += byte_count

    def query_daily_bytes(self, publisher: str) -> int:
        return get_daily_usage(publisher, UsageCounter.Resource.PUBLISHED_BYTES) + self._unsaved_bytes[publisher]

    def save_if_due(self) -> None:
        if not self._unsaved_bytes or time.monotonic() < self._next_save_at:
            return
        self._next_save_at = time.monotonic() + SAVE_INTERVAL_SECONDS
        hour_bucket = get_hour_bucket(timezone.now())
        with transaction.atomic():
            set_lock_timeout()
            for publisher, byte_count in sorted(self._unsaved_bytes.items()):  # one lock order for all relays
                add_usage(publisher, UsageCounter.Resource.PUBLISHED_BYTES, hour_bucket, byte_count)
        self._unsaved_bytes.clear()


class StorageQuotas:
    """Charges storage to the API key name that can free it, so a stalled subscriber uses no publisher's quota."""

    def __init__(self, snapshot: SubscriptionSnapshot, volume: PublishedVolume) -> None:
        self.snapshot = snapshot
        self._limits = limits = snapshot.settings.quotas
        self._published_volume = volume
        admin_api_keys = ApiKey.objects.filter(role=ApiKey.Role.ADMIN, revoked_at=None)
        admin_names = set(admin_api_keys.values_list("name", flat=True))
        self._published_usage = UsageCache(volume.query_daily_bytes, limits.published_mib_per_day, admin_names)
        self._backlog_usage = UsageCache(self._query_backlog_bytes, limits.backlog_mib, admin_names)
        self._dead_letter_usage = UsageCache(_query_dead_letter_bytes, limits.dead_letter_mib, admin_names)

    def charge_publish(
        self, publisher: str, published_bytes: int, dead_letter_bytes: int, backlog_bytes_by_owner: Counter[str]
    ) -> None:
        """Charge the messages of one request, or raise a Problem and charge none of them."""
        usage_mib = self._published_usage.get_projected_mib(publisher, published_bytes)
        self._check_usage(publisher, "published_mib_per_day", usage_mib, "Wait for the 24-hour window to advance")
        if dead_letter_bytes:
            usage_mib = self._dead_letter_usage.get_projected_mib(publisher, dead_letter_bytes)
            remedy = "The message would be a dead letter. Have its dead letters replayed or dropped"
            self._check_usage(publisher, "dead_letter_mib", usage_mib, remedy)
        for owner, byte_count in backlog_bytes_by_owner.items():
            if self._backlog_usage.get_projected_mib(owner, byte_count) > self._limits.backlog_mib:
                detail = (
                    f"A subscriber to this topic has reached quotas.backlog_mib={self._limits.backlog_mib}, which "
                    "counts its backlog and its dead letters in excess of quotas.dead_letter_mib. Retry later."
                )
                raise Problem("overloaded", detail, retry_after_seconds=1)
        for owner, byte_count in backlog_bytes_by_owner.items():
            self._backlog_usage.add_bytes(owner, byte_count)
        self._dead_letter_usage.add_bytes(publisher, dead_letter_bytes)
        self._published_usage.add_bytes(publisher, published_bytes)
        transaction.on_commit(partial(self._published_volume.add_bytes, publisher, published_bytes))

    def _check_usage(self, name: str, quota_name: str, usage_mib: float, remedy: str) -> None:
        check_quota(Caller(name, ApiKey.Role.AGENT, Grants()), self._limits, quota_name, usage_mib, remedy)

    def _query_backlog_bytes(self, owner: str) -> int:
        """Return the backlog size of `owner`, plus its dead letters in excess of `dead_letter_mib`.

        The excess counts here because rejecting a failed message would lose it.
        """
        excess_bytes = max(0, _query_dead_letter_bytes(owner) - self._limits.dead_letter_mib * MIB)
        rows = Subscription.objects.filter(owner=owner).values_list("pk", "backlog", "backlog_bytes")
        backlog_bytes = sum(
            payload_bytes + message_count * MESSAGE_OVERHEAD_BYTES
            for subscription_id, message_count, payload_bytes in rows
            if subscription_id in self.snapshot.active_by_id
        )
        return backlog_bytes + excess_bytes


def _query_dead_letter_bytes(owner: str) -> int:
    totals = DeadLetter.objects.filter(owner=owner).aggregate(row_count=Count("*"), size=Sum("size", default=0))
    return int(totals["size"] + totals["row_count"] * MESSAGE_OVERHEAD_BYTES)
