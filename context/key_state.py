"""Key state: named values that every window includes. Each write adds a version, and old versions are retained."""

import re

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from context import access, quotas
from context.access import ContextRef
from context.formats.openai import ChatMessage
from context.models import Context, StateVersion
from reach_common.errors import Problem
from registry.auth.key_cache import Caller
from registry.config import Quotas

MAX_VALUES = 100
MAX_VALUE_BYTES = 16 * 1024
HEADING = "Key state. These values are current, and hold over anything said in the conversation."

_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*"')


def get_current_values(context: Context) -> QuerySet[StateVersion]:
    return StateVersion.objects.filter(context=context, is_current=True)


def get_versions(context: Context, key: str) -> QuerySet[StateVersion]:
    return StateVersion.objects.filter(context=context, key=key).order_by("-version")


@transaction.atomic
def set_value(
    ref: ContextRef, caller: Caller, key: str, value_json: bytes, if_version: int | None, limits: Quotas
) -> StateVersion:
    if len(value_json) > MAX_VALUE_BYTES:
        raise Problem(
            "too_large",
            f"The key state value {key} has {len(value_json):,} bytes, and the limit is {MAX_VALUE_BYTES:,}. "
            "Append longer text as a pinned message.",
        )
    context = access.lock_or_create_context(ref, caller, limits)
    latest_version = _check_version(context, key, if_version)
    if not (latest_version and latest_version.is_current) and get_current_values(context).count() >= MAX_VALUES:
        raise Problem(
            "too_large", f"The context has reached the limit of {MAX_VALUES} key state values. Delete one first."
        )
    quotas.charge_bytes(context, caller, limits, text_bytes=len(value_json), row_count=1)
    context.save(update_fields=["used_at", "size_bytes"])
    get_current_values(context).filter(key=key).update(is_current=False)
    version = latest_version.version + 1 if latest_version else 1  # continues after a deletion, so no version is reused
    return StateVersion.objects.create(
        context=context, key=key, version=version, author=caller.name, text=value_json.decode()
    )


@transaction.atomic
def delete_value(ref: ContextRef, caller: Caller, key: str, if_version: int | None) -> None:
    context = access.lock_context(ref, caller)
    _check_version(context, key, if_version)
    if not get_current_values(context).filter(key=key).update(is_current=False):
        raise build_not_found_error(key)
    context.save(update_fields=["used_at"])


def build_not_found_error(key: str) -> Problem:
    return Problem("not_found", f"This context has no key state value {key}.")


def build_state_message(context: Context) -> ChatMessage | None:
    values = sorted(get_current_values(context).values_list("key", "text"))
    lines = [f"{key}: {_format_value(value_json)}" for key, value_json in values]
    return ChatMessage("system", "\n".join([HEADING, *lines])) if lines else None


def _format_value(value_json: str) -> str:
    """Return a string value unquoted, and any other value as the JSON that was sent, without unnecessary escapes.

    Many JSON encoders escape non-ASCII letters, such as the one in "Müller", and a model should read the letter itself.
    """
    if value_json.startswith('"'):
        return msgspec.json.decode(value_json, type=str)
    if "\\" not in value_json:
        return value_json
    return _JSON_STRING_PATTERN.sub(
        lambda match: msgspec.json.encode(msgspec.json.decode(match[0])).decode(), value_json
    )


def _check_version(context: Context, key: str, if_version: int | None) -> StateVersion | None:
    """Return the latest version of `key`, if any. Raise `version_conflict` if `if_version` does not match."""
    latest_version = get_versions(context, key).first()
    version = latest_version.version if latest_version and latest_version.is_current else 0
    if if_version not in (None, version):
        state_description = f"is at version {version}" if version else "is not set"
        detail = f"The key state value {key} {state_description}, but if_version={if_version}. Read it and retry."
        raise Problem("version_conflict", detail, version=version)
    return latest_version
