"""Renewal and expiry of leases, and retries."""

import pytest

from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.delivery_queues import advance_delivery_time
from tests.support.polling import wait_until

LEASE_SECONDS = 600


@pytest.fixture
def subscription(client, topic):
    """A subscription that has one message."""
    subscription = SubscriptionClient(client, topic, lease_seconds=LEASE_SECONDS, max_attempts=2)
    publish_message(client, topic, "payload").assert_ok()
    return subscription


def test_extended_lease_is_not_redelivered(subscription, topic):
    message = subscription.wait_for_message()
    for _ in range(3):
        subscription.send_receipts("extend", message).assert_ok()
        advance_delivery_time(topic, LEASE_SECONDS - 100)
        assert subscription.pull_messages() == []


def test_extension_uses_current_lease_seconds(client, subscription, topic):
    message = subscription.wait_for_message()
    SubscriptionClient(client, topic, name=subscription.name, lease_seconds=60, max_attempts=2)
    subscription.send_receipts("extend", message).assert_ok()
    advance_delivery_time(topic, 60)
    assert subscription.wait_for_message()["attempt"] == 2


def test_receipt_of_expired_lease_is_rejected(subscription, topic):
    first_delivery = subscription.wait_for_message()
    advance_delivery_time(topic, LEASE_SECONDS)
    assert subscription.wait_for_message()["attempt"] == 2
    response = subscription.send_receipts("ack", first_delivery)
    assert response.problem == (409, "lease_lost")
    assert response["receipts"] == [first_delivery["receipt"]]


def test_expiry_of_last_attempt_creates_dead_letter_without_a_pull(client, subscription, topic):
    for _ in range(2):
        subscription.wait_for_message()
        advance_delivery_time(topic, LEASE_SECONDS)
    (dead_letter,) = wait_until(lambda: list_dead_letters(client))
    assert dead_letter["reason"] == "max_attempts"
    assert dead_letter["detail"] == "On attempt 2, the lease expired."
    assert subscription.get_backlog() == 0


def test_waiting_pull_receives_nacked_message_after_backoff(subscription):
    subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()
    retry = subscription.wait_for_message()
    assert retry["attempt"] == 2
    subscription.send_receipts("ack", retry).assert_ok()
    assert subscription.get_backlog() == 0


def test_released_lease_does_not_count_as_attempt(client, subscription):
    assert len(client.post(f"{subscription.path}/pull", lease=7)["messages"]) == 1
    client.post(f"{subscription.path}/release", lease=7).assert_ok()
    assert [message["attempt"] for message in subscription.pull_messages()] == [1]
