"""Backlog statistics for many subscriptions in one query, which scans a bounded index range for each."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from django.db.models import IntegerField, OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from messaging.grants import SubscriberGrants
from messaging.models import DeadLetter, Delivery, Subscription
from registry.models import Settings

MAX_DEAD_LETTER_COUNT = 10_000  # per subscription
MAX_SUBSCRIPTIONS = 10_000
MIN_OVERDUE_AGE = timedelta(minutes=5)
NEARLY_FULL_RATIO = 0.8

# With `=`, PostgreSQL may expect an early match and scan the whole table. An ordered range forces an index scan.
_OF_OUTER_SUBSCRIPTION = Q(subscription__gte=OuterRef("pk"), subscription__lte=OuterRef("pk"))


class BacklogStats(NamedTuple):
    subscription: Subscription
    oldest_age: timedelta | None
    dead_letter_count: int
    is_suspended: bool

    @property
    def is_overdue(self) -> bool:
        """Whether the oldest delivery has waited too long, allowing for a full lease and a sequence gap."""
        expected_delay = timedelta(seconds=self.subscription.lease_seconds + self.subscription.gap_seconds)
        return self.oldest_age is not None and self.oldest_age >= max(MIN_OVERDUE_AGE, expected_delay)

    @property
    def is_dead_letter_count_capped(self) -> bool:
        return self.dead_letter_count >= MAX_DEAD_LETTER_COUNT


class RowCount(Subquery):
    template = "(SELECT COUNT(*) FROM (%(subquery)s) counted)"
    output_field = IntegerField()


def annotate_oldest_arrival(subscriptions: QuerySet[Subscription]) -> QuerySet[Any]:
    """Annotate each subscription with `oldest_arrived_at`, the Unix time at which its oldest delivery arrived."""
    oldest_arrival = (
        Delivery.objects.filter(_OF_OUTER_SUBSCRIPTION).order_by("subscription_id", "id").values("arrived_at")[:1]
    )
    return subscriptions.annotate(oldest_arrived_at=Subquery(oldest_arrival))


def get_backlog_stats(subscriptions: QuerySet[Subscription]) -> list[BacklogStats]:
    dead_letters = (
        DeadLetter.objects.filter(_OF_OUTER_SUBSCRIPTION)
        .order_by("subscription_id")
        .values("subscription_id")[:MAX_DEAD_LETTER_COUNT]
    )
    rows = annotate_oldest_arrival(subscriptions).annotate(dead_letter_count=RowCount(dead_letters))[:MAX_SUBSCRIPTIONS]
    now, grants = timezone.now().timestamp(), SubscriberGrants(Settings.load_current())
    return [
        BacklogStats(
            row,
            None if row.oldest_arrived_at is None else timedelta(seconds=max(0, now - row.oldest_arrived_at)),
            row.dead_letter_count,
            grants.is_suspended(row),
        )
        for row in rows
    ]


def sort_by_severity(backlogs: Iterable[BacklogStats]) -> list[BacklogStats]:
    return sorted(
        backlogs, key=lambda stats: (not stats.is_overdue, not stats.dead_letter_count, -stats.subscription.backlog)
    )
