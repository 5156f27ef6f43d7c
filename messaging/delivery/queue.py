"""Operations on the deliveries of a locked subscription: enqueuing, leases, retries and dead letters."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from typing import Literal, NamedTuple

from django.db.models import Max
from msgspec.structs import replace

from agent_reach.wire.messages import DeliveredMessage
from agent_reach.wire.types import MAX_BODY_BYTES
from messaging.delivery import isolation, ordering
from messaging.delivery.ordering import NO_SEQUENCE
from messaging.models import DeadLetter, ExpiredDelivery, Message, Subscription
from messaging.sql import cursor_table, delivery_table, message_table, subscription_table
from messaging.sql.delivery_table import DeliveryRow, NewDeliveryRow
from registry.auth.grants import ALL_GRANTS, is_granted

AckAction = Literal["ack", "nack", "extend"]

# While a subscription has leases, a relay maintains it twice a second. A gap longer than this indicates an outage,
# during which consumers could not renew their leases.
OUTAGE_THRESHOLD_SECONDS = 2
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 300
TIME_EPSILON_SECONDS = 0.001  # greater than the floating-point error of a Unix timestamp


class _UnsavedDelivery(NamedTuple):
    message_id: int
    ordering_key: str | None
    sequence: int | None
    size_bytes: int
    expires_at: float | None


class DeliveryQueue:
    """The deliveries of one subscription. An instance is valid only in the transaction that locked its row."""

    def __init__(
        self, subscription: Subscription, backlog: int, backlog_bytes: int, maintained_at: float, now: float
    ) -> None:
        self.subscription = subscription
        self.subscription_id: int = subscription.pk
        self.backlog = backlog
        self.backlog_bytes = backlog_bytes
        self.was_empty = not backlog
        self._now = now
        self._unsaved_deliveries: list[_UnsavedDelivery] = []
        self._dirty_ordering_keys: dict[str, int] = {}  # those whose head may change -> highest removed sequence
        if backlog and now - maintained_at > OUTAGE_THRESHOLD_SECONDS:
            self._extend_leases(delivery_table.find_leased_deliveries(self.subscription_id))

    def enqueue_message(
        self, message_id: int, ordering_key: str | None, sequence: int | None, size_bytes: int, expires_at: float | None
    ) -> None:
        """Buffer a new delivery until the next call of `flush_changes`."""
        self._unsaved_deliveries.append(_UnsavedDelivery(message_id, ordering_key, sequence, size_bytes, expires_at))
        self.backlog += 1
        self.backlog_bytes += size_bytes
        if ordering_key:
            self._dirty_ordering_keys.setdefault(ordering_key, NO_SEQUENCE)

    def lease_messages(
        self, max_count: int, lease_id: int, subscribes_grant: tuple[str, ...] = ALL_GRANTS.subscribes
    ) -> list[DeliveredMessage]:
        """Lease up to `max_count` messages, and dead-letter those whose topic is not in `subscribes_grant`.

        Each message is checked because the backlog may predate a change of the subscription's topics.
        """
        while True:
            deliveries = self._select_batch(max_count)
            messages = message_table.load_messages({delivery.message_id for delivery in deliveries})
            topics = {message.topic for message in messages.values()}
            forbidden_topics = {topic for topic in topics if not is_granted(subscribes_grant, topic)}
            if not forbidden_topics:
                break
            self._move_to_dead_letters(
                [delivery for delivery in deliveries if messages[delivery.message_id].topic in forbidden_topics],
                DeadLetter.Reason.FORBIDDEN,
                "the topic was not in the consumer's `subscribes` grant",
            )
        lease_expires_at = self._now + self.subscription.lease_seconds
        delivery_table.reschedule_deliveries(_get_ids(deliveries), lease_expires_at, lease_id=lease_id, attempt_delta=1)
        return [
            replace(messages[delivery.message_id], attempt=delivery.attempt + 1, receipt=f"{delivery.id}.{lease_id}")
            for delivery in deliveries
        ]

    def apply_ack_action(self, action: AckAction, receipts: Collection[str], reason: str) -> list[str]:
        """Apply `action` to the deliveries that `receipts` identify. Return the receipts that are no longer valid."""
        unmatched_receipts = {tuple(map(int, receipt.split("."))): receipt for receipt in receipts}
        delivery_ids = {delivery_id for delivery_id, _ in unmatched_receipts}
        deliveries = [
            delivery
            for delivery in delivery_table.get_deliveries(self.subscription_id, delivery_ids)
            if delivery.lease_id and unmatched_receipts.pop((delivery.id, delivery.lease_id), None)
        ]
        if action == "ack":
            self._remove_deliveries(deliveries)
        elif action == "extend":
            self._extend_leases(deliveries)
        else:
            self._retry_or_dead_letter(deliveries, reason or "the handler failed")
        return list(unmatched_receipts.values())

    def release_lease(self, lease_id: int) -> None:
        """Requeue the deliveries of `lease_id`. No attempt is counted, because the consumer never received them."""
        leased_deliveries = delivery_table.find_leased_deliveries(self.subscription_id)
        delivery_ids = [delivery.id for delivery in leased_deliveries if delivery.lease_id == lease_id]
        delivery_table.reschedule_deliveries(delivery_ids, self._now, attempt_delta=-1)

    def expire_leases(self) -> None:
        """Retry or dead-letter each delivery whose lease has expired."""
        subscription = self.subscription
        leased_deliveries = delivery_table.find_leased_deliveries(self.subscription_id)
        expired_deliveries = [delivery for delivery in leased_deliveries if delivery.ready_at <= self._now]
        if not expired_deliveries:
            return
        has_other_leases = delivery_table.count_owner_leases(subscription.owner).total_count > 1
        owner_subscriptions = Subscription.objects.filter(owner=subscription.owner)
        last_shared_expiry_at = owner_subscriptions.aggregate(latest=Max("shared_expiry_at"))["latest"] or 0
        poison_deliveries, retry_ids = [], []
        shared_ids_by_isolation: defaultdict[bool, list[int]] = defaultdict(list)
        for delivery in expired_deliveries:
            # The leases lost in one crash expire at different times, but always after the last renewal of any of them.
            renewed_at = delivery.ready_at - subscription.lease_seconds
            is_shared = has_other_leases or last_shared_expiry_at > renewed_at + TIME_EPSILON_SECONDS
            if is_shared:
                shared_ids_by_isolation[isolation.is_isolated(delivery, subscription)].append(delivery.id)
            if isolation.is_poison(delivery, subscription, is_shared=is_shared):
                poison_deliveries.append(delivery)
            else:
                retry_ids.append(delivery.id)
        for is_isolated, delivery_ids in shared_ids_by_isolation.items():
            delivery_table.record_shared_expiry(delivery_ids, is_isolated=is_isolated)
        if has_other_leases:
            owner_subscriptions.filter(pk=self.subscription_id).update(shared_expiry_at=self._now)
        delivery_table.reschedule_deliveries(retry_ids, self._now)
        self._move_to_dead_letters(poison_deliveries, DeadLetter.Reason.MAX_ATTEMPTS, "the lease expired")

    def expire_requests(self) -> None:
        """Discard the queued requests whose deadline has passed. A leased request stays with its consumer."""
        if not (candidates := delivery_table.find_expired_requests(self.subscription_id, self._now)):
            return
        messages = Message.objects.filter(pk__in={delivery.message_id for delivery in candidates})
        deadlines = dict(messages.values_list("pk", "expires_at"))
        expired_deliveries = []
        ids_by_new_deadline: defaultdict[float | None, list[int]] = defaultdict(list)
        for delivery in candidates:
            if (deadline := deadlines[delivery.message_id]) is not None and deadline <= self._now:
                expired_deliveries.append(delivery)
            else:
                ids_by_new_deadline[deadline].append(delivery.id)
        for deadline, delivery_ids in ids_by_new_deadline.items():
            delivery_table.set_expires_at(delivery_ids, deadline)
        ExpiredDelivery.objects.bulk_create(
            ExpiredDelivery(subscription=self.subscription, message_id=delivery.message_id, size=delivery.size_bytes)
            for delivery in expired_deliveries
        )
        self._remove_deliveries(expired_deliveries)

    def flush_changes(self) -> None:
        """Insert the buffered deliveries, and update the heads of the ordering keys that changed."""
        self._insert_unsaved_deliveries()
        ordering.update_heads(self.subscription, self._dirty_ordering_keys, self._now)
        self._dirty_ordering_keys = {}

    def _select_batch(self, max_count: int) -> list[DeliveryRow]:
        """Return up to `max_count` ready deliveries within MAX_BODY_BYTES, after processing any expiries."""
        while True:
            self.flush_changes()
            deliveries = isolation.select_ready_deliveries(self.subscription, self._now, max_count)
            if any(delivery.lease_id for delivery in deliveries):
                self.expire_leases()
            elif any(delivery.expires_at is not None and delivery.expires_at <= self._now for delivery in deliveries):
                self.expire_requests()
            else:
                cumulative_sizes = accumulate(delivery.size_bytes for delivery in deliveries)
                fitting_count = sum(size_bytes <= MAX_BODY_BYTES for size_bytes in cumulative_sizes)
                return deliveries[:fitting_count]

    def _insert_unsaved_deliveries(self) -> None:
        """Insert the buffered deliveries. One with no sequence number goes last in its ordering key."""
        unsequenced_ordering_keys = {
            delivery.ordering_key
            for delivery in self._unsaved_deliveries
            if delivery.ordering_key and delivery.sequence is None
        }
        max_sequences = cursor_table.get_max_sequences(self.subscription_id, unsequenced_ordering_keys)
        rows = []
        for message_id, ordering_key, sequence, size_bytes, expires_at in self._unsaved_deliveries:
            max_sequence = max_sequences.get(ordering_key or "", NO_SEQUENCE)
            stored_sequence = max_sequence if sequence is None else sequence
            if ordering_key:
                max_sequences[ordering_key] = max(stored_sequence, max_sequence)
            rows.append(
                NewDeliveryRow(
                    subscription_id=self.subscription_id,
                    message_id=message_id,
                    key=ordering_key,
                    sequence=stored_sequence,
                    size=size_bytes,
                    arrived_at=self._now,
                    ready_at=None if ordering_key else self._now,
                    expires_at=expires_at,
                )
            )
        delivery_table.insert_deliveries(rows)
        self._unsaved_deliveries = []

    def _extend_leases(self, deliveries: list[DeliveryRow]) -> None:
        delivery_table.extend_leases(_get_ids(deliveries), self._now + self.subscription.lease_seconds)

    def _retry_or_dead_letter(self, deliveries: list[DeliveryRow], cause: str) -> None:
        """Schedule a retry with exponential backoff for each of `deliveries` that has an attempt left."""
        retry_ids_by_attempt: defaultdict[int, list[int]] = defaultdict(list)
        exhausted_deliveries = []
        for delivery in deliveries:
            if delivery.attempt - delivery.shared_expiry_count >= self.subscription.max_attempts:
                exhausted_deliveries.append(delivery)
            else:
                retry_ids_by_attempt[delivery.attempt].append(delivery.id)
        self._move_to_dead_letters(exhausted_deliveries, DeadLetter.Reason.MAX_ATTEMPTS, cause)
        for attempt, delivery_ids in retry_ids_by_attempt.items():
            backoff_seconds = min(INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1), MAX_BACKOFF_SECONDS)
            delivery_table.reschedule_deliveries(delivery_ids, self._now + backoff_seconds)

    def _move_to_dead_letters(self, deliveries: list[DeliveryRow], reason: DeadLetter.Reason, cause: str) -> None:
        if not deliveries:
            return
        DeadLetter.objects.bulk_create(
            DeadLetter(
                message_id=delivery.message_id,
                subscription=self.subscription,
                owner=self.subscription.owner,
                reason=reason,
                detail=f"On attempt {delivery.current_attempt}, {cause}.",
                size=delivery.size_bytes,
            )
            for delivery in deliveries
        )
        self._remove_deliveries(deliveries)

    def _remove_deliveries(self, deliveries: list[DeliveryRow]) -> None:
        delivery_table.delete_deliveries(_get_ids(deliveries))
        self.backlog -= len(deliveries)
        self.backlog_bytes -= sum(delivery.size_bytes for delivery in deliveries)
        for delivery in deliveries:
            if ordering_key := delivery.ordering_key:
                removed_sequence = self._dirty_ordering_keys.get(ordering_key, NO_SEQUENCE)
                self._dirty_ordering_keys[ordering_key] = max(removed_sequence, delivery.sequence)


class LockedQueues(dict[int, DeliveryQueue]):
    """The queues that the current transaction has locked, by subscription id. Call `save_changes` last."""

    def __init__(
        self, subscriptions: Iterable[Subscription], clock: Callable[[], float], *, skip_locked: bool = False
    ) -> None:
        subscriptions_by_id = {subscription.pk: subscription for subscription in subscriptions}
        locked_rows = subscription_table.lock_subscriptions(subscriptions_by_id, skip_locked=skip_locked)
        self.now = clock()  # read after the wait for the locks
        super().__init__(
            (pk, DeliveryQueue(subscriptions_by_id[pk], backlog, backlog_bytes, maintained_at, self.now))
            for pk, backlog, backlog_bytes, maintained_at in locked_rows
        )

    def save_changes(self) -> None:
        for queue in self.values():
            queue.flush_changes()
        # Skip the queues that stayed empty, so that a pull from an empty subscription writes nothing.
        changed_queues = [queue for queue in self.values() if queue.backlog or not queue.was_empty]
        backlogs = {queue.subscription_id: (queue.backlog, queue.backlog_bytes) for queue in changed_queues}
        subscription_table.save_backlogs(backlogs, self.now)


def _get_ids(deliveries: list[DeliveryRow]) -> list[int]:
    return [delivery.id for delivery in deliveries]
