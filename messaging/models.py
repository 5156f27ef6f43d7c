"""Models for subscriptions, messages, deliveries and dead letters.

The high-traffic tables store Unix timestamps, so that raw SQL can use the same comparisons and arithmetic on SQLite
and PostgreSQL.
"""

from datetime import UTC, datetime

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone

SubscriptionAddress = tuple[str, str]  # (owner, name)


class Subscription(models.Model):
    """A named set of topic patterns. A transaction must lock this row before it changes the deliveries."""

    owner = models.CharField(max_length=128)
    name = models.CharField(max_length=128)
    topics = models.JSONField()
    lease_seconds = models.FloatField()
    max_attempts = models.PositiveIntegerField()
    gap_seconds = models.FloatField()
    revision = models.BigIntegerField(default=0)  # journal position of the last change
    created_at = models.DateTimeField(default=timezone.now)
    backlog = models.BigIntegerField(default=0)  # number of deliveries, including leased ones
    backlog_bytes = models.BigIntegerField(db_default=0)  # total `size` of those deliveries
    maintained_at = models.FloatField(default=0)
    shared_expiry_at = models.FloatField(null=True)  # time of the last shared lease expiry; see delivery/isolation.py
    handler = models.JSONField(null=True)  # HandlerIdentity of the first function that subscribed

    class Meta:
        ordering = ["owner", "name"]
        constraints = [models.UniqueConstraint(fields=["owner", "name"], name="one_subscription_each")]

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}"

    @property
    def address(self) -> SubscriptionAddress:
        return self.owner, self.name


class Message(models.Model):
    """A published message. It is retained while any row references it, and at least 24 hours for deduplication."""

    name = models.CharField(max_length=200)  # `id` in the API
    publisher = models.CharField(max_length=128)
    topic = models.CharField(max_length=200)
    digest = models.CharField(max_length=32)
    key = models.CharField(max_length=200, null=True)  # noqa: DJ001
    sequence = models.BigIntegerField(null=True)
    reply_to = models.CharField(max_length=200, null=True)  # noqa: DJ001
    hops = models.PositiveIntegerField()
    path = models.TextField()  # JSON list of [publisher, topic], from the root ancestor to this message
    trace_id = models.CharField(max_length=32)
    parent_span = models.CharField(max_length=16)
    span = models.CharField(max_length=16)
    at = models.FloatField()
    payload = models.TextField()
    expires_at = models.FloatField(null=True)  # deadline of a request; cleared by a reply before the deadline

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name", "publisher", "topic"], name="one_message_each")]
        indexes = [models.Index(fields=["trace_id"])]

    def __str__(self) -> str:
        return f"{self.topic} {self.name}"

    @property
    def published_at(self) -> datetime:
        return datetime.fromtimestamp(self.at, UTC)

    @property
    def path_entries(self) -> list[tuple[str, str]]:
        """The (publisher, topic) pairs of `path`."""
        return msgspec.json.decode(self.path, type=list[tuple[str, str]])


class Delivery(models.Model):
    """One subscription's copy of a message, stored until it is acknowledged or dead-lettered.

    A pull selects deliveries with `ready_at` <= now. For a leased delivery, `ready_at` is the lease expiry. It is null
    for a delivery that is blocked behind another with the same ordering key, so a pull never scans blocked deliveries.
    """

    subscription = models.ForeignKey(Subscription, models.DO_NOTHING, db_index=False, db_constraint=False)
    message = models.ForeignKey(Message, models.DO_NOTHING, db_constraint=False)
    key = models.CharField(max_length=200, null=True)  # noqa: DJ001
    sequence = models.BigIntegerField()  # -1 if the message has no sequence number
    size = models.PositiveIntegerField()
    arrived_at = models.FloatField()
    ready_at = models.FloatField(null=True)
    attempt = models.PositiveIntegerField()
    lease = models.BigIntegerField(null=True)  # lease id; the receipt is "<delivery id>.<lease id>"
    expires_at = models.FloatField(null=True)
    shared_expiry_count = models.IntegerField(db_default=0)
    isolated_expiry_count = models.IntegerField(db_default=0)

    class Meta:
        indexes = [
            models.Index(fields=["subscription", "id"], name="deliveries_by_age"),
            models.Index(
                fields=["subscription", "ready_at", "id"], condition=Q(ready_at__isnull=False), name="deliveries_ready"
            ),
            models.Index(
                fields=["subscription", "key", "sequence", "id"],
                condition=Q(key__isnull=False),
                name="deliveries_in_line",
            ),
            models.Index(fields=["subscription"], condition=Q(lease__isnull=False), name="deliveries_leased"),
            models.Index(
                fields=["subscription", "expires_at"], condition=Q(expires_at__isnull=False), name="deliveries_expiring"
            ),
        ]

    def __str__(self) -> str:
        return f"Delivery {self.pk}"


class ExpiredDelivery(models.Model):
    """A delivery that was discarded because its request timed out. Resending the request restores it."""

    subscription = models.ForeignKey(Subscription, models.DO_NOTHING, db_index=False, db_constraint=False)
    message = models.ForeignKey(Message, models.DO_NOTHING, db_constraint=False)
    size = models.PositiveIntegerField()

    def __str__(self) -> str:
        return f"Expired delivery {self.pk}"


class OrderingKeyCursor(models.Model):
    """The position of one ordering key in one subscription: its head delivery and next expected sequence number."""

    subscription = models.ForeignKey(Subscription, models.DO_NOTHING, db_index=False, db_constraint=False)
    key = models.CharField(max_length=200)
    head_id = models.BigIntegerField(null=True)  # id of this ordering key's only delivery with a `ready_at`
    next_sequence = models.BigIntegerField()
    updated_at = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["subscription", "key"], name="one_line_each")]

    def __str__(self) -> str:
        return self.key


class DeadLetter(models.Model):
    """An undeliverable message, stored until it is replayed or dropped."""

    class Reason(models.TextChoices):
        NO_SUBSCRIBER = "no_subscriber"
        MAX_ATTEMPTS = "max_attempts"
        HOP_LIMIT = "hop_limit"
        FORBIDDEN = "forbidden"

    message = models.ForeignKey(Message, models.PROTECT)
    # Null if the message reached no subscription.
    subscription = models.ForeignKey(Subscription, models.CASCADE, null=True)
    owner = models.CharField(max_length=128, db_index=True)  # the subscription's owner, or else the publisher
    reason = models.CharField(max_length=16, choices=Reason)
    detail = models.TextField(blank=True)
    at = models.DateTimeField(default=timezone.now)
    size = models.IntegerField(db_default=0)  # payload size in bytes

    class Meta:
        ordering = ["id"]
        indexes = [models.Index(fields=["owner", "size"], name="dead_letter_sizes")]

    def __str__(self) -> str:
        return f"Dead letter {self.pk}"


class PendingRequest(models.Model):
    """A request that awaits its reply. With no reply by `deadline`, it is retained for an operator to acknowledge."""

    message = models.OneToOneField(Message, models.PROTECT, related_name="+")
    deadline = models.FloatField(db_index=True)
    reply = models.ForeignKey(Message, models.PROTECT, null=True, related_name="+")
    is_late = models.BooleanField(default=False)  # the reply arrived after `deadline`

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"Request {self.pk}"

    @classmethod
    def filter_timed_out(cls) -> models.QuerySet["PendingRequest"]:
        return cls.objects.filter(Q(reply=None) | Q(is_late=True), deadline__lt=timezone.now().timestamp())
