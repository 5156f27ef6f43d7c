"""Relay settings and routing policies."""

from typing import Any, Self

import msgspec
from django.db import models

from agent_reach.wire import policy
from registry import config
from registry.models.capabilities import Capability


class LayeredSettings(models.Model):
    """Values by dotted name, in two layers. `set_by_file` overrides `set_by_operator`, and is read-only in admin."""

    set_by_operator = models.JSONField(default=dict)
    set_by_file = models.JSONField(default=dict)

    class Meta:
        abstract = True

    @property
    def effective_values(self) -> dict[str, Any]:
        return {**self.set_by_operator, **self.set_by_file}


class Settings(LayeredSettings):
    """The relay's settings, in a single row. Its row lock also serializes journal writes."""

    # Every call is logged until then; afterwards `log_sample_rate` applies.
    log_all_until = models.DateTimeField(null=True)

    class Meta:
        verbose_name_plural = "settings"

    def __str__(self) -> str:
        return "Relay settings"

    @classmethod
    def load_current(cls) -> config.Settings:
        return msgspec.convert(config.unflatten_mapping(cls.objects.get().effective_values), config.Settings)


class Policy(LayeredSettings):
    """A capability's overrides of the routing policy. The row with no capability is the relay-wide one."""

    capability = models.OneToOneField(Capability, models.CASCADE, null=True, related_name="policy")

    class Meta:
        verbose_name_plural = "policies"

    def __str__(self) -> str:
        return f"Policy of {self.capability}" if self.capability else "Relay-wide policy"

    @classmethod
    def load_relay_wide(cls) -> Self:
        return cls.objects.get(capability=None)

    def merge_over(self, base: "Policy") -> policy.Policy:
        """Return the effective policy: these values, then those of `base`, then the defaults."""
        return msgspec.convert(config.unflatten_mapping(base.effective_values | self.effective_values), policy.Policy)
