"""Ordering keys. Of the deliveries that share one, only the *head* has a `ready_at`, so only it can be leased."""

from collections import defaultdict

from messaging.models import Subscription
from messaging.sql import cursor_table, delivery_table
from messaging.sql.cursor_table import CursorRow

NO_SEQUENCE = -1


def update_heads(subscription: Subscription, removed_sequences: dict[str, int], now: float) -> None:
    """Make the first delivery of each ordering key in `removed_sequences` its head.

    `removed_sequences` maps an ordering key to the highest sequence number that was removed, or to NO_SEQUENCE. A
    delivery that follows a sequence gap becomes ready `gap_seconds` after its arrival.
    """
    cursors, displaced_head_ids = [], []
    head_ids_by_ready_at: defaultdict[float, list[int]] = defaultdict(list)
    for state in cursor_table.load_ordering_key_states(subscription.pk, removed_sequences, now):
        if state.head_attempt:  # after its first attempt, the head stays the head through all retries
            continue
        if state.first_id and state.first_id == state.head_id:
            continue
        next_sequence = max(state.next_sequence, removed_sequences[state.ordering_key] + 1)
        cursors.append(CursorRow(state.ordering_key, state.first_id, next_sequence))
        if state.head_id and state.head_attempt is not None:
            displaced_head_ids.append(state.head_id)
        if state.first_id:
            has_sequence_gap = state.first_sequence > next_sequence
            ready_at = state.first_arrived_at + subscription.gap_seconds if has_sequence_gap else now
            head_ids_by_ready_at[ready_at].append(state.first_id)
    delivery_table.reschedule_deliveries(displaced_head_ids, ready_at=None)
    for ready_at, delivery_ids in head_ids_by_ready_at.items():
        delivery_table.reschedule_deliveries(delivery_ids, ready_at)
    cursor_table.save_cursors(subscription.pk, cursors, now)
