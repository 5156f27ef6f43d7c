"""API keys, and the quota counters of their names."""

import msgspec
from django.db import models
from django.utils import timezone

from registry import config
from registry.auth.grants import ALL_GRANTS, Grants, merge_grants


class ApiKey(models.Model):
    class Role(models.TextChoices):
        AGENT = "agent"
        ADMIN = "admin"
        VIEWER = "viewer"  # as AGENT, and may also read metrics and statistics

    name = models.CharField(
        max_length=128,
        db_index=True,
        help_text="To rotate an API key, create a second one with the same name. Both work until revoked.",
    )
    role = models.CharField(max_length=8, choices=Role, default=Role.AGENT)
    digest = models.CharField(max_length=64, unique=True)
    grants = models.JSONField(default=dict)
    max_concurrency = models.PositiveIntegerField(null=True, blank=True)
    rate_per_second = models.FloatField(null=True, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    revoked_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["name", "id"]
        verbose_name = "API key"

    def __str__(self) -> str:
        return f"{self.name} (API key {self.pk})"

    def get_effective_grants(self, settings: config.Settings) -> Grants:
        """Return this API key's own grants, merged with those that relay.yaml gives to its name."""
        file_grants = (agent for agent in settings.agents if agent.name == self.name)
        grants = merge_grants([msgspec.convert(self.grants, Grants), *file_grants])
        if self.role == self.Role.ADMIN:
            # `context_owners` is consent, not a privilege: with `*`, any API key could capture an admin's context ids.
            return msgspec.structs.replace(ALL_GRANTS, context_owners=grants.context_owners)
        return grants


class RegistryUsage(models.Model):
    """The quota counters of one API key name. With them, a registration need not count rows."""

    owner = models.CharField(max_length=128, unique=True)
    endpoint_count = models.IntegerField(default=0)  # stored rows, registered or not
    window_started_at = models.DateTimeField(default=timezone.now)  # of the two hourly counters below
    change_count = models.BigIntegerField(default=0)
    breaker_transition_count = models.BigIntegerField(default=0)

    def __str__(self) -> str:
        return f"Registry usage of {self.owner}"
