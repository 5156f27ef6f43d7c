"""Actions on API keys: create, update, rotate and revoke."""

import secrets
from typing import Literal

import msgspec
from django.utils import timezone

from agent_reach.wire.types import Count, Name, Rate
from reach_common import crypto
from reach_common.errors import Problem
from registry import journal, signals
from registry.actions import endpoint_capabilities
from registry.auth.grants import GRANT_KINDS, Grants
from registry.journal import Topic
from registry.models import ApiKey, EndpointCapability


class ApiKeySpec(Grants, frozen=True):
    name: Name
    role: Literal["agent", "admin", "viewer"] = "agent"
    max_concurrency: Count | None = None
    rate_per_second: Rate | None = None


@journal.write_transaction()
def create_api_key(spec: ApiKeySpec, actor: str, secret: str | None = None) -> tuple[ApiKey, str]:
    """Create an API key, and return its row and its secret. The secret cannot be retrieved later."""
    secret = secret or f"reach_{secrets.token_urlsafe(32)}"
    api_key = ApiKey(name=spec.name, digest=crypto.hash_api_key(secret.encode()))
    _apply_spec(api_key, spec, "created", actor)
    return api_key, secret


@journal.write_transaction()
def update_api_key(key_id: int, spec: ApiKeySpec, actor: str) -> ApiKey:
    """Update an API key's role, grants and limits. Its name, which identifies it as an owner, cannot change."""
    api_key = _get_active_api_key(key_id)
    _apply_spec(api_key, spec, "scoped", actor)
    return api_key


@journal.write_transaction()
def rotate_api_key(key_id: int, actor: str) -> tuple[ApiKey, str]:
    """Create a second API key with the same name and permissions. Both work until one is revoked."""
    old_api_key = _get_active_api_key(key_id)
    copied_fields = {
        name: getattr(old_api_key, name) for name in ("name", "role", "max_concurrency", "rate_per_second")
    }
    return create_api_key(msgspec.convert(copied_fields | old_api_key.grants, ApiKeySpec), actor)


@journal.write_transaction()
def revoke_api_key(key_id: int, actor: str) -> None:
    """Revoke an API key. If it is the last of its name, that name's endpoints, requests and subscriptions stop."""
    api_key = _get_active_api_key(key_id)
    api_key.revoked_at = timezone.now()
    api_key.save()
    _record_key_change(api_key, "revoked", actor, {})
    if not ApiKey.objects.filter(name=api_key.name, revoked_at=None).exists():
        signals.last_api_key_revoked.send(ApiKey, name=api_key.name, actor=actor)


def _get_active_api_key(key_id: int) -> ApiKey:
    api_key = ApiKey.objects.filter(pk=key_id, revoked_at=None).first()
    if api_key is None:
        raise Problem("not_found", f"There is no active API key with id {key_id}.")
    return api_key


def _apply_spec(api_key: ApiKey, spec: ApiKeySpec, event: str, actor: str) -> None:
    values = {name: value for name, value in msgspec.structs.asdict(spec).items() if name != "name"}
    values["grants"] = {kind: list(patterns) for kind in GRANT_KINDS if (patterns := values.pop(kind))}
    changes = journal.assign_fields(api_key, values)
    if changes or not api_key.pk:
        api_key.save()
        _record_key_change(api_key, event, actor, changes)


def _record_key_change(api_key: ApiKey, event: str, actor: str, changes: journal.Changes) -> None:
    journal.record_entry(Topic.KEY, api_key.name, event, actor, f"key {api_key.pk}", changes)
    endpoint_capabilities.reconcile_capabilities(EndpointCapability.objects.filter(endpoint__owner=api_key.name), actor)
