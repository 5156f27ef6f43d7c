"""The replicas of MCP servers, and the tools that each lists."""

from typing import Any

import msgspec
from django.db import models
from django.utils import timezone

from registry.models import TOOL_PREFIX, ApiKey, Endpoint
from toolbox.models import Tool


class Replica(models.Model):
    """An MCP endpoint. Replicas with the same `server` share the calls to its tools."""

    class Grouping(models.TextChoices):
        EXPLICIT = "explicit"  # by `metadata.server`
        STANDALONE = "standalone"  # no `metadata.server`: the server is this endpoint alone
        INFERRED = "inferred"  # by release 0.1.0, from the reported name; set only by migration

    endpoint = models.OneToOneField(Endpoint, models.CASCADE, related_name="+")
    reported_name = models.CharField(max_length=100)  # the name that the upstream reports
    server = models.CharField(max_length=400, db_index=True)
    fingerprint = models.CharField(max_length=64)  # hash of the last stored tool list
    grouping = models.CharField(max_length=16, choices=Grouping, default=Grouping.STANDALONE)
    quota_error = models.TextField(blank=True)  # why its current tool list is not stored

    def __str__(self) -> str:
        return self.server


class ReplicaTool(models.Model):
    """A tool as one replica lists it. Any change creates a new row, so approval by id applies to what was reviewed."""

    IS_UNAPPROVED = models.Q(tool=None) | models.Q(matches_approved=False)

    replica = models.ForeignKey(Replica, models.CASCADE, related_name="replica_tools")
    remote_name = models.CharField(max_length=128)
    name = models.CharField(max_length=64, db_index=True)  # the local name, actual or proposed
    definition = models.TextField()
    digest = models.CharField(max_length=64, blank=True)  # empty if the definition is invalid
    hints = models.CharField(max_length=64, blank=True)  # only displayed to the operator
    tool = models.ForeignKey(Tool, models.SET_NULL, null=True, related_name="+")  # the tool that it serves
    matches_approved = models.BooleanField(default=False)
    # Listed when an admin API key created the server, and not yet imported: it needs only an unused name.
    is_preapproved = models.BooleanField(default=False)
    refusal = models.TextField(blank=True)  # why it was rejected or is invalid
    asked_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.name

    @classmethod
    def filter_active(cls) -> models.QuerySet["ReplicaTool"]:
        """Return the rows of registered replicas whose owner still has an active API key."""
        owners = ApiKey.objects.filter(revoked_at=None).values("name")
        return cls.objects.filter(
            replica__endpoint__registered=True, replica__endpoint__protocol="mcp", replica__endpoint__owner__in=owners
        )

    @classmethod
    def filter_serving_endpoints(cls, tool_name: str) -> models.QuerySet[Endpoint]:
        serving_rows = cls.filter_active().filter(tool__name=tool_name)
        return Endpoint.objects.filter(pk__in=serving_rows.values("replica__endpoint"))

    @classmethod
    def list_served_pool_names(cls, agent_id: str) -> list[str]:
        """Return the pool names of the tools that `agent_id` serves, under which their calls are counted."""
        serving_rows = cls.objects.filter(replica__endpoint__agent_id=agent_id).exclude(tool=None)
        return [TOOL_PREFIX + name for name in sorted(serving_rows.values_list("name", flat=True))]

    @classmethod
    def filter_unapproved(cls) -> models.QuerySet["ReplicaTool"]:
        return cls.filter_active().filter(cls.IS_UNAPPROVED)

    @classmethod
    def filter_pending(cls) -> models.QuerySet["ReplicaTool"]:
        return cls.filter_unapproved().filter(refusal="")

    @property
    def values(self) -> dict[str, Any]:
        return msgspec.json.decode(self.definition, type=dict[str, Any])
