"""A message that crashes its consumer is dead-lettered, and the messages that were leased with it are not."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from messaging.models import DeadLetter
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.delivery_queues import FakeClockQueues, advance_delivery_time, roll_back_changes

TICK_SECONDS = 0.4
MAX_TICKS = 100
LEASE_SECONDS = 600


def list_dead_letter_ids():
    return list(DeadLetter.objects.values_list("message__name", flat=True))


def run_crashing_consumer(queues, arrivals, concurrency=8):
    """Simulate one process until its queues are empty. Return the delivery counts and the acknowledged ids.

    `arrivals` has a (tick, topic, message id) for each message. In each tick the process fills its slots. It then
    acknowledges every message, unless one has the id "poison", in which case it crashes.
    """
    delivery_counts, acknowledged_ids = Counter(), []
    last_arrival_tick = max(arrival_tick for arrival_tick, _, _ in arrivals)
    for tick in range(MAX_TICKS):
        queues.now += TICK_SECONDS
        with queues.lock_queues() as locked_queues:
            for arrival_tick, topic, message_id in arrivals:
                if arrival_tick == tick:
                    queues.publish_message(topic, message_id)
            batches = {queue: fill_slots(queue, concurrency, queues.generate_lease_id()) for queue in locked_queues}
            message_ids = [message.id for batch in batches.values() for message in batch]
            delivery_counts.update(message_ids)
            if "poison" not in message_ids:
                for queue, batch in batches.items():
                    assert queue.apply_ack_action("ack", [message.receipt for message in batch], "") == []
                acknowledged_ids += message_ids
        if tick >= last_arrival_tick and not any(queue.backlog for queue in locked_queues):
            assert not any(queue.backlog_bytes for queue in locked_queues)
            return delivery_counts, acknowledged_ids
    pytest.fail(f"The queues still have a backlog after MAX_TICKS={MAX_TICKS}.")


def fill_slots(queue, slot_count, lease_id):
    queue.expire_leases()
    messages = []
    while len(messages) < slot_count and (batch := queue.lease_messages(slot_count - len(messages), lease_id)):
        messages += batch
    return messages


@pytest.fixture
def suspects(client, topic):
    """A subscription with two messages whose leases expired together, each with one attempt left."""
    subscription = SubscriptionClient(client, topic, lease_seconds=LEASE_SECONDS, max_attempts=2)
    for payload in ("first", "second"):
        publish_message(client, topic, payload).assert_ok()
    assert len(subscription.pull_messages()) == 2
    advance_delivery_time(topic, LEASE_SECONDS)
    return subscription


def test_isolated_attempt_blocks_only_other_suspects(client, suspects, topic):
    isolated_message = suspects.wait_for_message()
    publish_message(client, topic, "new").assert_ok()
    assert suspects.drain_payloads() == ["new"]
    suspects.send_receipts("ack", isolated_message).assert_ok()
    assert {isolated_message["payload"], *suspects.drain_payloads()} == {"first", "second"}


def test_shared_lease_expiry_does_not_count_as_attempt(client, suspects):
    suspects.send_receipts("nack", suspects.wait_for_message()).assert_ok()
    assert list_dead_letters(client) == []
    assert suspects.get_backlog() == 2


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_messages_leased_with_poison_message_are_acknowledged(db, max_attempts):
    queues = FakeClockQueues("topic", max_attempts=max_attempts)
    arrivals = [(0, "topic", message_id) for message_id in ("0", "1", "2", "poison", "3", "4", "5", "6")]
    _, acknowledged_ids = run_crashing_consumer(queues, arrivals)
    assert sorted(acknowledged_ids) == list("0123456")
    assert list_dead_letter_ids() == ["poison"]


def test_other_subscription_of_crashing_process_loses_nothing(db):
    queues = FakeClockQueues("a", "b", max_attempts=2)
    _, acknowledged_ids = run_crashing_consumer(queues, [(0, "a", "poison"), (0, "b", "valid")])
    assert acknowledged_ids == ["valid"]
    assert list_dead_letter_ids() == ["poison"]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    arrival_ticks=st.lists(st.integers(0, 12), min_size=1, max_size=12),
    concurrency=st.integers(1, 8),
    max_attempts=st.integers(1, 4),
)
def test_poison_message_is_only_dead_letter_under_any_traffic(db, arrival_ticks, concurrency, max_attempts):
    arrivals = [(tick, "topic", str(index) if index else "poison") for index, tick in enumerate(arrival_ticks)]
    with roll_back_changes():
        delivery_counts, _ = run_crashing_consumer(
            FakeClockQueues("topic", max_attempts=max_attempts), arrivals, concurrency
        )
        assert list_dead_letter_ids() == ["poison"]
        assert max_attempts <= delivery_counts["poison"] <= max_attempts + 2
