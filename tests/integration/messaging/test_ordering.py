"""Ordering keys and sequence numbers."""

import pytest

from messaging.delivery import queue
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.delivery_queues import advance_delivery_time


def publish_sequences(api, topic, *sequences):
    for sequence in sequences:
        publish_message(api, topic, sequence, key="order", sequence=sequence).assert_ok()


@pytest.fixture
def subscription(client, topic):
    return SubscriptionClient(client, topic, gap_seconds=600)


def test_ordering_key_keeps_order_through_retries_and_blocks_no_other(client, subscription, topic, monkeypatch):
    monkeypatch.setattr(queue, "INITIAL_BACKOFF_SECONDS", 60)
    failure_counts, acknowledged_payloads = {2: 2, 4: 3}, []
    for payload in range(1, 6):
        publish_message(client, topic, payload, key="order").assert_ok()
    while subscription.get_backlog():
        message = subscription.wait_for_message()
        publish_message(client, topic, "other", key="other").assert_ok()
        assert subscription.drain_payloads() == ["other"]
        if message["attempt"] <= failure_counts.get(message["payload"], 0):
            subscription.send_receipts("nack", message).assert_ok()
            advance_delivery_time(topic, queue.MAX_BACKOFF_SECONDS)
        else:
            subscription.send_receipts("ack", message).assert_ok()
            acknowledged_payloads.append(message["payload"])
    assert acknowledged_payloads == [1, 2, 3, 5]
    (dead_letter,) = list_dead_letters(client)
    assert client.get(f"/api/dead-letters/{dead_letter['id']}")["payload"] == 4


def test_message_in_backoff_blocks_its_ordering_key(client, subscription, topic, monkeypatch):
    monkeypatch.setattr(queue, "INITIAL_BACKOFF_SECONDS", 60)
    publish_sequences(client, topic, 1, 2)
    subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()
    assert subscription.pull_messages() == []


def test_early_sequence_waits_for_its_predecessors(client, subscription, topic):
    publish_sequences(client, topic, 3, 2, 5)
    assert subscription.drain_payloads() == []
    publish_sequences(client, topic, 1)
    assert subscription.drain_payloads() == [1, 2, 3]


def test_sequence_gap_is_skipped_after_gap_seconds(client, subscription, topic):
    publish_sequences(client, topic, 1, 3)
    assert subscription.drain_payloads() == [1]
    advance_delivery_time(topic, 500)
    assert subscription.drain_payloads() == []
    advance_delivery_time(topic, 99.8)
    assert subscription.wait_for_message()["payload"] == 3


def test_message_without_sequence_goes_last_in_its_ordering_key(client, subscription, topic):
    publish_sequences(client, topic, 1, 2)
    publish_message(client, topic, "unsequenced", key="order").assert_ok()
    publish_sequences(client, topic, 3)
    assert subscription.drain_payloads() == [1, 2, "unsequenced", 3]
