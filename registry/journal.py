"""Writes to the journal, which is both the audit log and the replication log.

The `actor` of an entry has the form `user alice`, `key deploy`, `relay.yaml` or `relay`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.db import models, transaction
from django.utils import timezone

from reach_common.redaction import redact_changes, redact_secrets
from registry.models import JournalEntry, Settings

Topic = JournalEntry.Topic
Changes = dict[str, list[Any]]  # {field: [before, after]}

FILE_ACTOR = "relay.yaml"
RELAY_ACTOR = "relay"
MAX_LISTING_ENTRIES = 20
LISTING_WINDOW = timedelta(hours=24)
OVERFLOW_FIELD = "changes_over_limit"  # in `changes`: the number of listing changes that the row represents


@contextmanager
def write_transaction() -> Iterator[None]:
    """Open the transaction of an action, holding the lock on the Settings row.

    The lock serializes actions, so they cannot race and journal ids increase in commit order. A relay that has read up
    to an id therefore cannot miss a slower transaction with a lower id.
    """
    with transaction.atomic():
        Settings.objects.select_for_update().values("pk").get()
        yield


@contextmanager
def dry_run_transaction() -> Iterator[None]:
    """Open a `write_transaction` that is always rolled back, to validate or preview actions."""
    with write_transaction():
        yield
        transaction.set_rollback(True)


def record_entry(
    topic: str, subject: str, event: str, actor: str, reason: str = "", changes: Changes | None = None
) -> None:
    build_entry(topic, subject, event, actor, reason, changes).save()


def build_entry(
    topic: str, subject: str, event: str, actor: str, reason: str = "", changes: Changes | None = None
) -> JournalEntry:
    """Return an unsaved row with `reason` and `changes` redacted. Every row must be created here."""
    reason, changes = redact_secrets(reason), redact_changes(changes or {})
    return JournalEntry(topic=topic, subject=subject, event=event, actor=actor, reason=reason, changes=changes)


def record_listing_change(
    agent_id: str, event: str, actor: str, reason: str = "", changes: Changes | None = None
) -> None:
    """Record a change in what an upstream lists, which can happen at every health check.

    Past MAX_LISTING_ENTRIES rows in LISTING_WINDOW, a row is an overflow row: it has OVERFLOW_FIELD, and replaces the
    previous row if that is one too. No other row is deleted. Relays need only the newest row to reload the endpoint.
    """
    since, changes = timezone.now() - LISTING_WINDOW, dict(changes or {})
    entries = JournalEntry.objects.filter(topic=Topic.ENDPOINT, subject=agent_id, event=event, at__gt=since)
    if len(recent_entries := list(entries[:MAX_LISTING_ENTRIES])) == MAX_LISTING_ENTRIES:
        _, previous_count = recent_entries[0].changes.get(OVERFLOW_FIELD, [None, 0])
        changes[OVERFLOW_FIELD] = [previous_count, previous_count + 1]
        if previous_count:
            recent_entries[0].delete()
    record_entry(Topic.ENDPOINT, agent_id, event, actor, reason, changes)


def compute_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    names = sorted({*before, *after})
    return {name: [before.get(name), after.get(name)] for name in names if before.get(name) != after.get(name)}


def assign_fields(row: models.Model, values: Mapping[str, Any]) -> Changes:
    """Set `values` on `row` without saving it, and return the changes."""
    changes = compute_changes({name: getattr(row, name) for name in values}, values)
    for name, value in values.items():
        setattr(row, name, value)
    return changes


def get_latest_id() -> int:
    """Return the id of the newest journal entry, or 0 if there is none."""
    return JournalEntry.objects.values_list("id", flat=True).first() or 0
