"""Statements on `messaging_delivery`. delivery/isolation.py defines the terms suspect and isolated."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from reach_common.db.raw_sql import execute_in_batches, execute_sql, insert_rows

MAX_EXPIRED_REQUESTS = 1000  # per query


class NewDeliveryRow(NamedTuple):
    """A delivery to insert. The field names are the column names."""

    subscription_id: int
    message_id: int
    key: str | None
    sequence: int
    size: int
    arrived_at: float
    ready_at: float | None
    expires_at: float | None
    attempt: int = 0


class DeliveryRow(NamedTuple):
    """A stored delivery, as selected by _SELECT_DELIVERY."""

    id: int
    message_id: int
    ordering_key: str | None
    sequence: int
    size_bytes: int
    attempt: int
    lease_id: int | None
    ready_at: float  # the lease expiry if it is leased; NULL while it is blocked behind its ordering key's head
    expires_at: float | None
    shared_expiry_count: int
    isolated_expiry_count: int

    @property
    def current_attempt(self) -> int:
        """The number of the attempt in progress, or of the next one if there is no lease."""
        return self.attempt if self.lease_id else self.attempt + 1


class OwnerLeaseCounts(NamedTuple):
    """Lease counts over all subscriptions of one API key name."""

    total_count: int
    suspect_count: int
    isolated_count: int


_SELECT_DELIVERY = (
    "SELECT id, message_id, key, sequence, size, attempt, lease, ready_at, expires_at, shared_expiry_count, "
    "isolated_expiry_count FROM messaging_delivery"
)


def insert_deliveries(rows: Sequence[NewDeliveryRow]) -> None:
    insert_rows("messaging_delivery", NewDeliveryRow._fields, rows)


def get_deliveries(subscription_id: int, delivery_ids: Collection[int]) -> list[DeliveryRow]:
    """Return those of `delivery_ids` that belong to the subscription.

    `+ 0` stops the query planner from using a subscription index, where it could scan a million rows.
    """
    sql = f"{_SELECT_DELIVERY} WHERE subscription_id + 0 = %s AND id IN ({{}})"
    return [DeliveryRow(*row) for row in execute_in_batches(sql, delivery_ids, subscription_id)]


def find_ready_deliveries(
    subscription_id: int, now: float, max_count: int, suspect_attempt_limit: int | None = None
) -> list[DeliveryRow]:
    sql = (
        f"{_SELECT_DELIVERY} WHERE subscription_id = %s AND ready_at <= %s "
        f"{_build_suspect_filter(suspect_attempt_limit)} ORDER BY ready_at, id LIMIT %s"
    )
    return [DeliveryRow(*row) for row in execute_sql(sql, subscription_id, now, max_count)]


def find_leased_deliveries(subscription_id: int) -> list[DeliveryRow]:
    sql = f"{_SELECT_DELIVERY} WHERE subscription_id = %s AND lease IS NOT NULL"
    return [DeliveryRow(*row) for row in execute_sql(sql, subscription_id)]


def find_expired_requests(subscription_id: int, now: float) -> list[DeliveryRow]:
    sql = (
        f"{_SELECT_DELIVERY} WHERE subscription_id = %s AND expires_at <= %s AND lease IS NULL "
        "ORDER BY expires_at LIMIT %s"
    )
    return [DeliveryRow(*row) for row in execute_sql(sql, subscription_id, now, MAX_EXPIRED_REQUESTS)]


def get_next_ready(subscription_id: int, suspect_attempt_limit: int | None = None) -> tuple[float | None, bool]:
    """Return the earliest `ready_at`, and whether its delivery is a suspect."""
    sql = (
        "SELECT ready_at, shared_expiry_count FROM messaging_delivery WHERE subscription_id = %s "
        f"AND ready_at IS NOT NULL {_build_suspect_filter(suspect_attempt_limit)} ORDER BY ready_at LIMIT 1"
    )
    if not (rows := execute_sql(sql, subscription_id)):
        return None, False
    ready_at, shared_expiry_count = rows[0]
    return ready_at, shared_expiry_count > 0


def count_owner_leases(owner: str) -> OwnerLeaseCounts:
    suspect_condition = "d.shared_expiry_count > 0"
    sql = (
        f"SELECT count(*), count(*) FILTER (WHERE {suspect_condition}), "
        f"count(*) FILTER (WHERE {suspect_condition} AND d.attempt >= s.max_attempts) FROM messaging_subscription s "
        "JOIN messaging_delivery d ON d.subscription_id = s.id WHERE s.owner = %s AND d.lease IS NOT NULL"
    )
    return OwnerLeaseCounts(*execute_sql(sql, owner)[0])


def reschedule_deliveries(
    delivery_ids: Collection[int], ready_at: float | None, *, lease_id: int | None = None, attempt_delta: int = 0
) -> None:
    """Set `ready_at` and the lease of the deliveries. By default, this ends any lease."""
    sql = "UPDATE messaging_delivery SET ready_at = %s, lease = %s, attempt = attempt + %s WHERE id IN ({})"
    execute_in_batches(sql, delivery_ids, ready_at, lease_id, attempt_delta)


def extend_leases(delivery_ids: Collection[int], lease_expires_at: float) -> None:
    execute_in_batches("UPDATE messaging_delivery SET ready_at = %s WHERE id IN ({})", delivery_ids, lease_expires_at)


def set_expires_at(delivery_ids: Collection[int], expires_at: float | None) -> None:
    execute_in_batches("UPDATE messaging_delivery SET expires_at = %s WHERE id IN ({})", delivery_ids, expires_at)


def record_shared_expiry(delivery_ids: Collection[int], *, is_isolated: bool) -> None:
    sql = (
        "UPDATE messaging_delivery SET shared_expiry_count = shared_expiry_count + 1, "
        "isolated_expiry_count = isolated_expiry_count + %s WHERE id IN ({})"
    )
    execute_in_batches(sql, delivery_ids, int(is_isolated))


def delete_deliveries(delivery_ids: Collection[int]) -> None:
    execute_in_batches("DELETE FROM messaging_delivery WHERE id IN ({})", delivery_ids)


def _build_suspect_filter(attempt_limit: int | None) -> str:
    """Return a condition that excludes the waiting suspects with `attempt_limit` attempts or more."""
    if attempt_limit is None:
        return ""
    return f"AND (shared_expiry_count = 0 OR lease IS NOT NULL OR attempt < {attempt_limit:d})"
