"""Database models for tools and their credentials."""

from typing import Any

import msgspec
from django.db import models

from registry.models import Endpoint


class Credential(models.Model):
    """A named credential, which tools refer to in `auth`."""

    name = models.CharField(max_length=64, unique=True)
    values = models.JSONField(default=dict)  # a CredentialSpec, without its secret
    # The column keeps its released name, because the secret key check reads it before migrations run.
    encrypted_secret = models.TextField(blank=True, db_column="sealed_secret")
    set_by_file = models.BooleanField(default=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Tool(models.Model):
    """A tool's stored definition. Its circuit breaker, drain state, limits and statistics belong to `endpoint`."""

    name = models.CharField(max_length=64, unique=True)
    endpoint = models.OneToOneField(Endpoint, models.PROTECT, related_name="+")
    definition = models.TextField()  # JSON text, because PostgreSQL's jsonb does not preserve key order
    auth = models.CharField(max_length=64, blank=True, db_index=True)
    fallback = models.CharField(max_length=64, blank=True, db_index=True)
    set_by_file = models.BooleanField(default=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def values(self) -> dict[str, Any]:
        return msgspec.json.decode(self.definition, type=dict[str, Any])


class ImportBaseline(models.Model):
    """The values that the last OpenAPI import generated for a tool.

    Any difference between the tool and its baseline is an operator's edit.
    """

    tool = models.OneToOneField(Tool, models.CASCADE, primary_key=True, related_name="+")
    definition = models.TextField()  # JSON

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Import baseline of {self.tool}"
