"""Models for call statistics, the call log, session affinity, quota usage and idempotency records."""

from datetime import timedelta

import msgspec
from django.db import models

from agent_reach.dispatch.histogram import Histogram

_bucket_decoder = msgspec.msgpack.Decoder(dict[int, int])


class Statistic(models.Model):
    """The count and latency histogram of the calls or attempts with one outcome in one period."""

    class Period(models.TextChoices):
        FLUSH = "flush"  # as written by a relay; Celery rolls these up within seconds
        MINUTE = "minute"
        HOUR = "hour"

    class Kind(models.TextChoices):
        CALL = "call"  # a call's final outcome, attributed to the endpoint that produced it
        ATTEMPT = "attempt"
        RESCUE = "rescue"  # a call that succeeded on a later attempt, or through a fallback
        REFUSAL = "refusal"  # a call for a capability or version with no provider, under the requested name
        # Precomputed totals, so that no page has to sum over every pair of endpoint and caller.
        ENDPOINT = "endpoint"
        CAPABILITY = "capability"
        ROUTE = "route"

    SERIES_FIELDS = ("kind", "capability", "agent_id", "caller", "version", "outcome")
    # For each total: the kind that it sums, and the fields that it leaves blank.
    TOTALS = {
        Kind.ENDPOINT: (Kind.ATTEMPT, ("caller", "version")),
        Kind.CAPABILITY: (Kind.CALL, ("agent_id", "caller", "version")),
        Kind.ROUTE: (Kind.CALL, ("agent_id",)),
    }

    period = models.CharField(max_length=8, choices=Period)
    start = models.DateTimeField()
    kind = models.CharField(max_length=16, choices=Kind)
    capability = models.CharField(max_length=128, blank=True)
    agent_id = models.CharField(max_length=128, blank=True)
    caller = models.CharField(max_length=128, blank=True)
    version = models.CharField(max_length=32, blank=True)
    outcome = models.CharField(max_length=32)
    count = models.BigIntegerField(default=0)
    buckets = models.BinaryField(default=msgspec.msgpack.encode({}))

    class Meta:
        indexes = [
            models.Index(fields=[*prefix_fields, "period", "kind", "start"])
            for prefix_fields in ([], ["agent_id"], ["capability"])
        ]

    def __str__(self) -> str:
        return f"{self.count} {self.outcome} {self.kind}s in the {self.period} from {self.start}"


def encode_histogram(histogram: Histogram) -> bytes:
    return msgspec.msgpack.encode(histogram.buckets)


def decode_histogram(buckets: bytes | memoryview) -> Histogram:
    return Histogram(_bucket_decoder.decode(buckets))


class CallLogEntry(models.Model):
    """A failed call, or a sampled successful one. It stores the payload's hash and size, never the payload."""

    at = models.DateTimeField(db_index=True)
    call_id = models.CharField(max_length=32)
    trace_id = models.CharField(max_length=32, db_index=True)
    parent_span = models.CharField(max_length=16, blank=True)
    hops = models.PositiveIntegerField(default=0)
    caller = models.CharField(max_length=128)
    capability = models.CharField(max_length=128)
    schema_version = models.CharField(max_length=32, blank=True)
    agent_id = models.CharField(max_length=128, blank=True)
    outcome = models.CharField(max_length=32)
    status = models.PositiveSmallIntegerField()
    delivered = models.CharField(max_length=8)
    in_doubt = models.BooleanField(default=False)  # the call may have run, and is not safe to retry
    detail = models.TextField(blank=True)
    latency_ms = models.FloatField()
    payload_sha256 = models.CharField(max_length=64)
    payload_bytes = models.PositiveIntegerField()
    attempts = models.JSONField()
    passed_over = models.JSONField()

    class Meta:
        ordering = ["-id"]
        verbose_name_plural = "call log"
        indexes = [
            *(models.Index(fields=[name, "at"]) for name in ("caller", "capability", "agent_id", "outcome")),
            models.Index(fields=["at"], condition=models.Q(status__gt=200), name="failed_calls"),
            models.Index(fields=["capability", "at"], condition=models.Q(in_doubt=True), name="calls_in_doubt"),
        ]

    def __str__(self) -> str:
        return f"{self.caller} to {self.capability}: {self.outcome}"


class FailedAttempt(models.Model):
    """An attempt that failed because of its endpoint, whatever the outcome of its call."""

    at = models.DateTimeField(db_index=True)
    agent_id = models.CharField(max_length=128)
    capability = models.CharField(max_length=128)
    caller = models.CharField(max_length=128)
    trace_id = models.CharField(max_length=32)
    outcome = models.CharField(max_length=32)
    reason = models.TextField()

    class Meta:
        ordering = ["-at"]
        indexes = [models.Index(fields=["agent_id", "at"]), models.Index(fields=["capability", "at"])]

    def __str__(self) -> str:
        return f"{self.agent_id}: {self.reason}"


class SessionAffinity(models.Model):
    """The endpoint to which a session's calls are routed."""

    RETENTION = timedelta(days=7)  # after the session's last call

    digest = models.CharField(max_length=64, unique=True)  # of the caller's name, capability and session
    agent_id = models.CharField(max_length=128)
    used_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"A session on {self.agent_id}"


class UsageCounter(models.Model):
    """One bucket of an API key name's usage of one resource. Quotas apply to the sum over the buckets."""

    class Resource(models.TextChoices):
        # `bucket` is an hour since the epoch, and the counter expires.
        IDEMPOTENT_RESULT_BYTES = "idempotent_result_bytes"
        NEW_SESSIONS = "new_sessions"
        CONTEXT_CHANGES = "context_changes"
        PUBLISHED_BYTES = "published_bytes"
        # `bucket` is a shard number.
        CONTEXTS = "contexts"
        CONTEXT_BYTES = "context_bytes"

    HOURLY_RESOURCES = (
        Resource.IDEMPOTENT_RESULT_BYTES,
        Resource.NEW_SESSIONS,
        Resource.CONTEXT_CHANGES,
        Resource.PUBLISHED_BYTES,
    )
    HOURLY_WINDOW = timedelta(hours=24)

    owner = models.CharField(max_length=128)
    resource = models.CharField(max_length=32)
    bucket = models.IntegerField()
    amount = models.BigIntegerField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "resource", "bucket"], name="one_counter_per_bucket")]

    def __str__(self) -> str:
        return f"{self.owner}: {self.amount} {self.resource}"


class IdempotencyRecord(models.Model):
    """An Idempotency-Key that is in use, and the stored response once its call has ended."""

    RETENTION = timedelta(hours=24)

    owner = models.CharField(max_length=128)
    key = models.CharField(max_length=255)
    fingerprint = models.CharField(max_length=64)
    call_id = models.CharField(max_length=32)
    trace_id = models.CharField(max_length=32)
    relay_id = models.CharField(max_length=32)
    claimed_at = models.DateTimeField(db_index=True)
    overdue_at = models.DateTimeField()  # the call has certainly ended by this time
    status = models.PositiveSmallIntegerField(null=True)
    body = models.BinaryField(default=b"")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "key"], name="one_claim_per_key")]

    def __str__(self) -> str:
        return f"{self.owner}: {self.key}"

    @property
    def unique_key(self) -> tuple[str, str]:
        return self.owner, self.key
