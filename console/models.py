"""Models for findings, alerts, form submissions and the console's own bookkeeping."""

from datetime import timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

from console.severity import Severity
from registry.models import TOOL_PREFIX


class Finding(models.Model):
    """A detected problem and its evidence. The row is reused if the problem recurs."""

    class Kind(models.TextChoices):  # in descending order of severity
        NO_PROVIDER = "no_provider"
        BACKLOG_FULL = "full"
        FAILED_CALLS = "losing"
        FAILED_ATTEMPTS = "failing"
        DEAD_LETTERS = "dead_letters"
        SLOW_TOOL = "too_slow"
        LATENCY_DRIFT = "drift"
        LAST_PROVIDER = "last_provider"
        UNKNOWN_OUTCOME = "in_doubt"
        REQUEST_TIMEOUTS = "timed_out"
        CONSUMER_LAG = "behind"
        THROTTLED = "throttled"
        UNSUPPORTED_VERSION = "old_version"
        UNROUTABLE = "unprovided"
        LOAD_SKEW = "skew"

    FLAP_WINDOW = timedelta(hours=1)  # a finding that recurs this soon after clearing is the same occurrence
    # A dismissal covers one outage only.
    OUTAGE_KINDS = (Kind.NO_PROVIDER, Kind.LAST_PROVIDER, Kind.FAILED_CALLS, Kind.FAILED_ATTEMPTS)

    kind = models.CharField(max_length=16, choices=Kind)
    capability = models.CharField(max_length=128, blank=True)
    agent_id = models.CharField(max_length=128, blank=True)
    version = models.CharField(max_length=32, blank=True)
    subject = models.CharField(max_length=257, blank=True)  # a subscription, as owner/name, or a topic
    reason = models.CharField(max_length=16, blank=True)  # the DeadLetter.Reason, for dead letter findings
    title = models.TextField()
    evidence = models.TextField()
    p99_history = models.JSONField(default=list)  # p99 in seconds (or null) per time bucket, oldest first
    history_bucket_minutes = models.PositiveIntegerField(default=0)  # the width of a time bucket
    # For latency drift, in seconds: the current p99, and the baseline p99 before the drift.
    p99 = models.FloatField(default=0)
    baseline_p99 = models.FloatField(default=0)
    # For findings that count rows (calls with an unknown outcome, dead letters, timed-out requests): the id of the last
    # row counted, and of the last row that an operator acknowledged.
    last_row_id = models.BigIntegerField(default=0)
    last_acknowledged_id = models.BigIntegerField(default=0)
    raised_at = models.DateTimeField(default=timezone.now)
    cleared_at = models.DateTimeField(null=True, db_index=True)
    dismissed_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["kind", "capability", "agent_id", "version", "subject", "reason"], name="one_finding_each"
            )
        ]
        permissions = [("operate", "Can act in the console")]

    def __str__(self) -> str:
        return self.title

    @classmethod
    def filter_active(cls) -> models.QuerySet["Finding"]:
        """Return the findings that are neither cleared nor dismissed."""
        return cls.objects.filter(cleared_at=None, dismissed_at=None)

    def is_about(self, agent_id: str) -> bool:
        """Return whether this finding concerns the endpoint `agent_id`, which for a tool is also a capability."""
        return agent_id == self.agent_id or (agent_id.startswith(TOOL_PREFIX) and agent_id == self.capability)

    @property
    def severity(self) -> Severity:
        return Severity.CRITICAL if self.kind in (self.Kind.NO_PROVIDER, self.Kind.BACKLOG_FULL) else Severity.WARNING

    @property
    def identity(self) -> tuple[str, ...]:
        return self.kind, self.capability, self.agent_id, self.version, self.subject, self.reason

    @property
    def sort_key(self) -> tuple[int, float]:
        """Most severe first, then by slowdown factor, which is smaller for an agent that only waits for a slow one."""
        slowdown_factor = self.p99 / self.baseline_p99 if self.baseline_p99 else 0
        return self.Kind.values.index(self.kind), -slowdown_factor


class LastViewed(models.Model):
    """When a user last opened the overview, and the time after which activity is new to them."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    viewed_at = models.DateTimeField()
    new_since = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.user} at {self.viewed_at}"


class WorkerHeartbeat(models.Model):
    """A single row with the time at which Celery last updated the findings."""

    completed_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Celery ran at {self.completed_at}"


class Alert(models.Model):
    """One alert for one destination. The row is kept after delivery, to prevent a duplicate."""

    deduplication_key = models.CharField(max_length=100)
    destination = models.CharField(max_length=64)  # a digest, because an Apprise URL contains secrets
    kind = models.CharField(max_length=16)  # one of Apprise's notification types
    title = models.TextField()
    body = models.TextField()
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    due_at = models.DateTimeField(null=True, default=timezone.now, db_index=True)  # null once delivered
    claimed_until = models.DateTimeField(null=True)  # the lease of the worker that is sending it
    attempt_count = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["deduplication_key", "destination"], name="one_alert_each")]

    def __str__(self) -> str:
        return self.title


class FormSubmission(models.Model):
    """A POST that has run or is running. The row outlives its response, so that a late reload does not run it again."""

    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    leased_until = models.DateTimeField()  # renewed by the relay that runs the view
    completed_at = models.DateTimeField(null=True)
    encrypted_response = models.TextField(blank=True)
    response_expires_at = models.DateTimeField(null=True, db_index=True)  # null while there is no response

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest

    def is_running(self) -> bool:
        return self.completed_at is None and self.leased_until > timezone.now()
