"""Listing, replaying and dropping dead letters."""

import pytest

from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message


@pytest.fixture
def dead_letter_path(client, topic):
    """Publish two messages to TOPIC.a and one to TOPIC.b with no subscriber, and return the first one's path."""
    for suffix in ("a", "a", "b"):
        publish_message(client, f"{topic}.{suffix}", suffix).assert_ok()
    return f"/api/dead-letters/{list_dead_letters(client)[0]['id']}"


def test_message_without_subscriber_is_dead_letter_of_its_publisher(client, dead_letter_path):
    assert [dead_letter["reason"] for dead_letter in list_dead_letters(client)] == ["no_subscriber"] * 3


def test_dead_letter_is_hidden_from_other_api_keys(unauthorized_client, dead_letter_path):
    assert list_dead_letters(unauthorized_client) == []
    assert unauthorized_client.get(dead_letter_path).problem == (404, "not_found")


def test_replay_requires_admin_api_key(client, dead_letter_path):
    assert client.post(f"{dead_letter_path}/replay").problem == (403, "forbidden")


def test_replay_without_matching_subscription_fails(admin, dead_letter_path):
    assert admin.post(f"{dead_letter_path}/replay").problem == (503, "no_endpoint")


def test_bulk_replay_keeps_dead_letters_without_subscription(admin, client, topic, dead_letter_path):
    subscription = SubscriptionClient(client, f"{topic}.a")
    assert admin.post("/api/dead-letters/replay", owner=client.name).json() == {"replayed": 2, "kept": 1}
    assert subscription.drain_payloads() == ["a", "a"]


def test_bulk_drop_requires_filter(admin):
    assert admin.post("/api/dead-letters/drop").problem == (400, "invalid_request")


def test_bulk_drop_deletes_only_matching_dead_letters(admin, client, topic, dead_letter_path):
    assert admin.post("/api/dead-letters/drop", topic=f"{topic}.b")["dropped"] == 1
    assert [dead_letter["topic"] for dead_letter in list_dead_letters(client)] == [f"{topic}.a"] * 2


def test_replay_goes_only_to_subscription_that_failed(admin, client, topic):
    succeeding, failing = SubscriptionClient(client, topic), SubscriptionClient(client, topic, max_attempts=1)
    publish_message(client, topic, "payload").assert_ok()
    failing.send_receipts("nack", failing.wait_for_message()).assert_ok()
    assert succeeding.drain_payloads() == ["payload"]
    (dead_letter,) = list_dead_letters(client)
    admin.post(f"/api/dead-letters/{dead_letter['id']}/replay").assert_ok()
    assert failing.drain_payloads() == ["payload"]
    assert succeeding.drain_payloads() == []
    assert list_dead_letters(client) == []
