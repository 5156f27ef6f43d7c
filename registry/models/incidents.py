"""Outages of endpoints."""

from datetime import datetime, timedelta

from django.db import models
from django.utils import timezone


class Incident(models.Model):
    """An outage of an endpoint. A recurrence within MERGE_WINDOW of its end is another interval of this incident."""

    class Resolution(models.TextChoices):
        RECOVERED = "recovered"
        RETIRED = "retired"  # the relay deregistered the endpoint, which stayed unreachable
        WITHDRAWN = "withdrawn"  # its agent or an operator took it out of service while it was down

    MERGE_WINDOW = timedelta(hours=1)

    agent_id = models.CharField(max_length=128)
    capabilities = models.JSONField(default=list)
    cause = models.TextField()
    began_at = models.DateTimeField(db_index=True)
    down_since = models.DateTimeField()  # the start of the latest outage interval
    ended_at = models.DateTimeField(null=True, db_index=True)
    # Empty while the incident is open.
    resolution = models.CharField(max_length=16, choices=Resolution, blank=True, default="", db_default="")
    ending = models.TextField(blank=True)  # describes the event that ended it; for display only
    times = models.PositiveIntegerField(default=1)  # the number of outage intervals
    ended_intervals = models.JSONField(default=list)  # the most recent ones, as [start, end] in Unix time
    ended_downtime_seconds = models.FloatField(default=0)  # the total duration of all ended intervals

    # Computed from the statistics, with a lag of a few seconds
    failed_attempts = models.BigIntegerField(default=0)
    failed_calls = models.BigIntegerField(default=0)
    counted_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-began_at"]
        indexes = [models.Index(fields=["agent_id", "began_at"])]

    def __str__(self) -> str:
        return f"{self.agent_id}: {self.cause}"

    def get_outage_intervals(self, now: datetime) -> list[tuple[float, float]]:
        ongoing_intervals = [] if self.ended_at else [(self.down_since.timestamp(), now.timestamp())]
        return [*map(tuple, self.ended_intervals), *ongoing_intervals]

    @property
    def downtime(self) -> timedelta:
        """The total duration of the outage intervals, excluding the gaps between them."""
        ongoing_downtime = timedelta() if self.ended_at else timezone.now() - self.down_since
        return timedelta(seconds=self.ended_downtime_seconds) + ongoing_downtime
