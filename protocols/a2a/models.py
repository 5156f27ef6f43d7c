"""Stored agent cards, and the affinity of A2A tasks and contexts to endpoints."""

from datetime import timedelta

from django.db import models

from protocols.a2a.wire import MAX_ID_LENGTH
from registry.models import Endpoint


class AgentCard(models.Model):
    """The most recently fetched card of an A2A endpoint."""

    endpoint = models.OneToOneField(Endpoint, models.CASCADE, related_name="+")
    profile = models.JSONField()  # a ParsedAgentCard

    def __str__(self) -> str:
        return f"Card of {self.endpoint}"


class Affinity(models.Model):
    """Records who owns a context or task, and which endpoint holds it. Stores none of its content."""

    RETENTION = timedelta(days=30)  # since `used_at`

    owner = models.CharField(max_length=128)
    capability = models.CharField(max_length=64)
    context_id = models.CharField(max_length=MAX_ID_LENGTH)  # the owner's id, never the alias
    has_context_alias = models.BooleanField()  # the owner supplied `context_id`, so the agent sees an alias
    agent_id = models.CharField(max_length=128)
    used_at = models.DateTimeField(db_index=True)

    class Meta:
        abstract = True


class ContextAffinity(Affinity):
    class Meta:
        constraints = [models.UniqueConstraint(fields=["context_id", "owner", "capability"], name="one_a2a_context")]

    def __str__(self) -> str:
        return self.context_id


class TaskAffinity(Affinity):
    task_id = models.CharField(max_length=MAX_ID_LENGTH)
    state = models.CharField(max_length=32, blank=True)  # empty if no response has included a status
    changed_at = models.DateTimeField()  # the timestamp of the task's status

    class Meta:
        constraints = [models.UniqueConstraint(fields=["task_id", "owner", "capability"], name="one_a2a_task")]
        indexes = [models.Index(fields=["owner", "capability", "changed_at"])]

    def __str__(self) -> str:
        return self.task_id
