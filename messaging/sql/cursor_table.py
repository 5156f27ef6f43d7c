"""Statements on `messaging_orderingkeycursor`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from reach_common.db.raw_sql import execute_in_batches, insert_rows

FIRST_SEQUENCE = 1

_TABLE_NAME = "messaging_orderingkeycursor"
_DELIVERIES_OF_CURSOR = "FROM messaging_delivery WHERE subscription_id = c.subscription_id AND key = c.key"


class CursorRow(NamedTuple):
    ordering_key: str
    head_id: int | None
    next_sequence: int

    @property
    def is_initial(self) -> bool:
        return not self.head_id and self.next_sequence <= FIRST_SEQUENCE


class OrderingKeyState(NamedTuple):
    """An OrderingKeyCursor, joined to its head delivery and to the first delivery in sequence order."""

    ordering_key: str
    head_id: int | None
    next_sequence: int
    head_attempt: int | None  # None if the head delivery no longer exists
    first_id: int | None
    first_sequence: int
    first_arrived_at: float


def get_max_sequences(subscription_id: int, ordering_keys: Collection[str]) -> dict[str, int]:
    """Return the highest sequence number of each of `ordering_keys` that has deliveries."""
    sql = (
        f"SELECT c.key, (SELECT max(sequence) {_DELIVERIES_OF_CURSOR}) FROM {_TABLE_NAME} c "
        "WHERE c.subscription_id = %s AND c.key IN ({})"
    )
    rows = execute_in_batches(sql, ordering_keys, subscription_id)
    return {ordering_key: sequence for ordering_key, sequence in rows if sequence is not None}


def load_ordering_key_states(
    subscription_id: int, ordering_keys: Collection[str], now: float
) -> list[OrderingKeyState]:
    """Return the state of each of `ordering_keys`, after creating any missing cursors."""
    columns = "subscription_id", "key", "next_sequence", "updated_at"
    initial_rows = [(subscription_id, ordering_key, FIRST_SEQUENCE, now) for ordering_key in ordering_keys]
    insert_rows(_TABLE_NAME, columns, initial_rows, "ON CONFLICT DO NOTHING")
    sql = (
        f"SELECT c.key, c.head_id, c.next_sequence, h.attempt, f.id, f.sequence, f.arrived_at FROM {_TABLE_NAME} c "
        "LEFT JOIN messaging_delivery h ON h.id = c.head_id "
        f"LEFT JOIN messaging_delivery f ON f.id = (SELECT id {_DELIVERIES_OF_CURSOR} ORDER BY sequence, id LIMIT 1) "
        "WHERE c.subscription_id = %s AND c.key IN ({})"
    )
    return [OrderingKeyState(*row) for row in execute_in_batches(sql, ordering_keys, subscription_id)]


def save_cursors(subscription_id: int, cursors: Sequence[CursorRow], now: float) -> None:
    """Upsert `cursors`, but delete those that are in their initial state."""
    columns = "subscription_id", "key", "head_id", "next_sequence", "updated_at"
    rows = [(subscription_id, *cursor, now) for cursor in cursors if not cursor.is_initial]
    upsert_sql = (
        "ON CONFLICT (subscription_id, key) DO UPDATE SET "
        "head_id = excluded.head_id, next_sequence = excluded.next_sequence, updated_at = excluded.updated_at"
    )
    insert_rows(_TABLE_NAME, columns, rows, upsert_sql)
    delete_sql = f"DELETE FROM {_TABLE_NAME} WHERE subscription_id = %s AND key IN ({{}})"
    execute_in_batches(delete_sql, [cursor.ordering_key for cursor in cursors if cursor.is_initial], subscription_id)
