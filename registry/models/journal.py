"""The journal of changes."""

from typing import Any

import msgspec
from django.db import models
from django.utils import timezone


class JournalEntry(models.Model):
    """One change, in the audit log that relays also replicate from. Ids increase in commit order."""

    class Topic(models.TextChoices):
        ENDPOINT = "endpoint"
        CAPABILITY = "capability"
        KEY = "key"
        SETTINGS = "settings"
        USER = "user"
        TOOL = "tool"
        CREDENTIAL = "credential"
        SUBSCRIPTION = "subscription"
        MESSAGE = "message"
        CONTEXT = "context"

    at = models.DateTimeField(default=timezone.now, db_index=True)
    topic = models.CharField(max_length=16, choices=Topic)
    subject = models.CharField(max_length=200)
    event = models.CharField(max_length=32)
    actor = models.CharField(max_length=200)
    reason = models.TextField(blank=True)
    changes = models.JSONField(default=dict)  # {field: [before, after]}

    class Meta:
        ordering = ["-id"]
        verbose_name_plural = "journal"
        indexes = [models.Index(fields=["topic", "subject"])]

    def __str__(self) -> str:
        return f"{self.topic} {self.subject}: {self.event.replace('_', ' ')}"

    @property
    def summary(self) -> str:
        def format_value(value: Any) -> str:
            return "(unset)" if value is None else msgspec.json.encode(value).decode()

        return "\n".join(
            f"{name}: {format_value(old)} -> {format_value(new)}" for name, (old, new) in self.changes.items()
        )
