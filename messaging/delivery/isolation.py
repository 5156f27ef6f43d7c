"""Poison message isolation: determines which of several leased messages crashed their consumer.

A crash is visible only as expired leases, and one process may consume several subscriptions of its API key name. An
expiry is *shared* if that name held another lease at the time, and the delivery is then a *suspect*. A suspect's last
attempt is *isolated*: no other suspect of that name is leased until it ends. Other messages are never blocked, so one
of them can still cause the crash. If the first isolated expiry was shared, a second one is therefore required.
"""

from messaging.models import Subscription
from messaging.sql import delivery_table, subscription_table
from messaging.sql.delivery_table import DeliveryRow

MAX_ISOLATED_EXPIRIES = 2


def is_isolated(delivery: DeliveryRow, subscription: Subscription) -> bool:
    """Return whether the current attempt of `delivery`, or its next one if it has no lease, is isolated."""
    return delivery.shared_expiry_count > 0 and delivery.current_attempt >= subscription.max_attempts


def is_poison(delivery: DeliveryRow, subscription: Subscription, *, is_shared: bool) -> bool:
    """Return whether the expiry of its lease makes `delivery` a dead letter."""
    if not is_shared:
        return delivery.attempt >= subscription.max_attempts
    return is_isolated(delivery, subscription) and delivery.isolated_expiry_count + 1 >= MAX_ISOLATED_EXPIRIES


def select_ready_deliveries(subscription: Subscription, now: float, max_count: int) -> list[DeliveryRow]:
    """Return the deliveries that one pull may lease. An isolated delivery is returned alone."""
    deliveries = delivery_table.find_ready_deliveries(subscription.pk, now, max_count)
    if not any(delivery.shared_expiry_count for delivery in deliveries):
        return deliveries
    # Without the lock, another relay may be leasing a suspect of this owner, so all suspects are blocked.
    has_owner_lock = subscription_table.try_lock_owner(subscription.owner)
    attempt_limit = _get_suspect_attempt_limit(subscription) if has_owner_lock else 0
    if attempt_limit is not None:
        return delivery_table.find_ready_deliveries(subscription.pk, now, max_count, attempt_limit)
    if is_isolated(deliveries[0], subscription):
        return deliveries[:1]
    return [delivery for delivery in deliveries if not is_isolated(delivery, subscription)]


def get_next_ready_at(subscription: Subscription) -> float | None:
    """Return when a pull can next succeed. Blocked suspects are ignored, or waiting pulls would busy-loop."""
    ready_at, is_suspect = delivery_table.get_next_ready(subscription.pk)
    if is_suspect and (attempt_limit := _get_suspect_attempt_limit(subscription)) is not None:
        ready_at, _ = delivery_table.get_next_ready(subscription.pk, attempt_limit)
    return ready_at


def _get_suspect_attempt_limit(subscription: Subscription) -> int | None:
    """Return the lowest `attempt` at which a suspect is blocked, or None if none is blocked."""
    lease_counts = delivery_table.count_owner_leases(subscription.owner)
    if lease_counts.isolated_count:
        return 0
    return subscription.max_attempts - 1 if lease_counts.suspect_count else None
