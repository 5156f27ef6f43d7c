"""The capability catalog: capabilities, their aliases and schema versions, and requests to provide them."""

from django.db import models
from django.utils import timezone


class Capability(models.Model):
    """An approved name in the capability catalog."""

    name = models.CharField(max_length=64, unique=True)
    description = models.TextField(blank=True)
    idempotent = models.BooleanField(
        default=False, help_text="A call can safely run twice, so the relay may retry it after a failure."
    )
    fallback = models.ForeignKey("self", models.SET_NULL, null=True, blank=True, related_name="+")
    default_version = models.CharField(max_length=32, blank=True, help_text="Used for calls with no schema_version.")
    # `default_version` came from the first schema, before any provider. The first provider confirms or clears it.
    default_is_provisional = models.BooleanField(default=False, db_default=False)
    set_by_file = models.JSONField(default=list)  # the names of the fields above that relay.yaml sets
    retired_versions = models.JSONField(default=list)  # calls for these are refused
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["name"]
        verbose_name_plural = "capabilities"

    def __str__(self) -> str:
        return self.name

    @property
    def alias_names(self) -> list[str]:
        return [alias.name for alias in self.aliases.all()]

    @property
    def all_names(self) -> list[str]:
        return [self.name, *self.alias_names]


class Alias(models.Model):
    """An alternative name of a capability."""

    name = models.CharField(max_length=64, unique=True)
    capability = models.ForeignKey(Capability, models.CASCADE, related_name="aliases")
    set_by_file = models.BooleanField(default=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class SchemaVersion(models.Model):
    capability = models.ForeignKey(Capability, models.CASCADE, related_name="versions")
    version = models.CharField(max_length=32)
    input_schema = models.JSONField(blank=True)
    output_schema = models.JSONField(null=True, blank=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["created_at"]
        constraints = [models.UniqueConstraint(fields=["capability", "version"], name="one_row_per_version")]

    def __str__(self) -> str:
        return f"{self.capability} {self.version}"


class CapabilityRequest(models.Model):
    """An API key name's request to provide a tag that is not in the catalog, or not in its grants."""

    class Status(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REJECTED = "rejected"
        CLOSED = "closed"  # withdrawn, but kept to preserve `excluded_by_operator`

    tag = models.CharField(max_length=64)
    owner = models.CharField("API key", max_length=128, db_index=True)
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    # An operator approved the tag for other API keys but not this one, so its grants no longer resolve the request.
    excluded_by_operator = models.BooleanField(default=False)
    capability = models.ForeignKey(Capability, models.CASCADE, null=True, related_name="+")  # once approved
    reason = models.TextField(blank=True)
    asked_at = models.DateTimeField("requested at", default=timezone.now)

    class Meta:
        ordering = ["tag", "owner"]
        constraints = [models.UniqueConstraint(fields=["tag", "owner"], name="one_request_per_key")]

    def __str__(self) -> str:
        return f"{self.tag}, requested by {self.owner}"
