"""Statements on `messaging_subscription`, and the locks that serialize changes to deliveries."""

from collections.abc import Collection, Iterator
from zlib import crc32

from django.db import connection

from reach_common.db.raw_sql import Row, execute_in_batches, execute_many, execute_sql

OWNER_LOCK_CLASS = 0x6D736773  # first argument of the PostgreSQL advisory locks on API key names


def get_revision() -> tuple[Row, int]:
    """Return a value that changes whenever any subscription changes, and the journal position."""
    sql = "SELECT count(*), max(revision), (SELECT max(id) FROM registry_journalentry) FROM messaging_subscription"
    subscription_count, max_revision, journal_position = execute_sql(sql)[0]
    return (subscription_count, max_revision), journal_position or 0


def lock_subscriptions(subscription_ids: Collection[int], *, skip_locked: bool = False) -> list[Row]:
    """Lock the subscriptions and return (id, backlog, backlog_bytes, maintained_at) for each.

    Rows are locked in id order, which prevents deadlocks between relays.
    """
    sql = "SELECT id, backlog, backlog_bytes, maintained_at FROM messaging_subscription WHERE id IN ({}) ORDER BY id"
    if connection.vendor != "sqlite":
        sql += " FOR NO KEY UPDATE SKIP LOCKED" if skip_locked else " FOR NO KEY UPDATE"
    return execute_in_batches(sql, sorted(subscription_ids))


def try_lock_owner(owner: str) -> bool:
    """Try to lock the API key name `owner` until the transaction ends. Single-writer SQLite needs no lock."""
    if connection.vendor == "sqlite":
        return True
    lock_id = crc32(owner.encode()) >> 1
    (is_locked,) = execute_sql("SELECT pg_try_advisory_xact_lock(%s, %s)", OWNER_LOCK_CLASS, lock_id)[0]
    return bool(is_locked)


def save_backlogs(backlogs: dict[int, tuple[int, int]], now: float) -> None:
    """Store `backlogs`, which maps a subscription id to its (message count, byte count)."""
    sql = "UPDATE messaging_subscription SET backlog = %s, backlog_bytes = %s, maintained_at = %s WHERE id = %s"
    execute_many(sql, [(*counts, now, subscription_id) for subscription_id, counts in backlogs.items()])


def find_subscriptions_to_maintain(now: float) -> list[int]:
    """Return the ids of the subscriptions that have a leased delivery or an expired request."""
    deliveries_sql = "SELECT 1 FROM messaging_delivery WHERE subscription_id = s.id"
    sql = (
        "SELECT id FROM messaging_subscription s WHERE backlog > 0 AND "
        f"(EXISTS ({deliveries_sql} AND lease IS NOT NULL) OR EXISTS ({deliveries_sql} AND expires_at <= %s))"
    )
    return [subscription_id for (subscription_id,) in execute_sql(sql, now)]


def iter_referenced_ids(table_name: str) -> Iterator[int]:
    """Yield the distinct values of `subscription_id` in `table_name`, using a loose index scan."""
    sql = f"SELECT min(subscription_id) FROM {table_name} WHERE subscription_id > %s"
    subscription_id = 0
    while subscription_id := execute_sql(sql, subscription_id)[0][0]:
        yield subscription_id
