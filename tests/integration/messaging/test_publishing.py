"""Fan-out, deduplication, validation and hop counting."""

import pytest

from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.polling import run_concurrently


def publish_batch(api, topic, message_ids, payload=None):
    messages = [{"id": message_id, "topic": topic, "payload": payload} for message_id in message_ids]
    return api.request("POST", "/api/messages", messages)


def test_publish_returns_202_with_message_id(client, topic):
    response = publish_message(client, topic, id="1")
    assert response.status == 202
    assert response.json() == {"id": "1", "duplicate": False}


def test_payload_is_delivered_byte_for_byte(client, topic):
    subscription = SubscriptionClient(client, topic)
    body = b'{"id": "1", "topic": "%s", "payload": [1.10, "\\u0000"]}' % topic.encode()
    client.request("POST", "/api/messages", body).assert_ok()
    assert b'"payload":[1.10, "\\u0000"]' in client.post(f"{subscription.path}/pull").data


def test_each_matching_subscription_receives_a_copy(client, topic):
    exact = SubscriptionClient(client, f"{topic}.created")
    wildcard = SubscriptionClient(client, f"{topic}.*")
    unrelated = SubscriptionClient(client, f"{topic}s.*")
    publish_message(client, f"{topic}.created", "created").assert_ok()
    publish_message(client, f"{topic}.paid", "paid").assert_ok()
    assert exact.drain_payloads() == ["created"]
    assert wildcard.drain_payloads() == ["created", "paid"]
    assert unrelated.drain_payloads() == []


def test_concurrent_consumers_receive_each_message_once(client, topic):
    subscription = SubscriptionClient(client, topic)
    message_ids = [f"{index:02}" for index in range(41)]
    publish_batch(client, topic, message_ids).assert_ok()
    batches = run_concurrently(8, lambda _: subscription.pull_messages(6))
    assert sorted(message["id"] for batch in batches for message in batch) == message_ids


def test_message_id_is_scoped_to_publisher_and_topic(admin, client, topic):
    subscription = SubscriptionClient(client, f"{topic}*")
    assert publish_message(client, topic, 1, id="a").assert_ok()["duplicate"] is False
    assert publish_message(admin, topic, 2, id="a").assert_ok()["duplicate"] is False
    assert publish_message(client, f"{topic}.b", 3, id="a").assert_ok()["duplicate"] is False
    assert subscription.drain_payloads() == [1, 2, 3]


def test_batch_with_mismatched_id_stores_nothing(client, topic):
    subscription = SubscriptionClient(client, topic)
    publish_message(client, topic, "original", id="used").assert_ok()
    assert publish_batch(client, topic, ["new", "new", "used"], "other").problem == (422, "idempotency_mismatch")
    assert subscription.drain_payloads() == ["original"]
    assert publish_message(client, topic, "other", id="new").assert_ok()["duplicate"] is False


def test_repeated_id_within_batch_is_duplicate(client, topic):
    subscription = SubscriptionClient(client, topic)
    results = publish_batch(client, topic, ["new", "new"], "payload").assert_ok()["results"]
    assert [result["duplicate"] for result in results] == [False, True]
    assert subscription.drain_payloads() == ["payload"]


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        ({"payload": "a" * 2**20}, "too_large"),
        ({"topic": "a.*"}, "invalid_request"),
        ({"key": "a\0"}, "invalid_request"),
        ({"id": 7}, "invalid_request"),
        ({"sequence": 1}, "invalid_request"),
    ],
)
def test_invalid_message_is_rejected(client, fields, expected_code):
    assert publish_message(client, **{"topic": "a"} | fields)["code"] == expected_code


def test_api_key_as_ordering_key_is_rejected(client, topic):
    subscription = SubscriptionClient(client, topic)
    response = publish_message(client, topic, key=client.api_key)
    assert response.problem == (400, "invalid_request")
    assert response["field"] == "key"
    assert client.api_key not in response.text
    assert subscription.get_backlog() == 0


def test_message_loop_ends_at_hop_limit_in_one_dead_letter_with_its_path(admin, topic):
    topics = [f"{topic}.{index}" for index in range(3)]
    agents = [
        admin.create_api_key(subscribes=[topics[index]], produces=[topics[(index + 1) % 3]]) for index in range(3)
    ]
    subscriptions = [SubscriptionClient(agents[index], topics[index]) for index in range(3)]
    publish_message(admin, topics[0]).assert_ok()
    for hop_count, index in enumerate([0, 1, 2, 0]):
        (message,) = subscriptions[index].pull_messages()
        assert message["hops"] == hop_count
        publish_message(agents[index], topics[(index + 1) % 3], parent=message["id"]).assert_ok()
        subscriptions[index].send_receipts("ack", message).assert_ok()
    assert subscriptions[1].pull_messages() == []
    (dead_letter,) = [dead_letter for agent in agents for dead_letter in list_dead_letters(agent)]
    assert dead_letter["reason"] == "hop_limit"
    expected_publishers = ["admin", *(agents[index].name for index in (0, 1, 2, 0))]
    assert [publisher for publisher, _ in dead_letter["path"]] == expected_publishers


def test_parent_resolves_to_leased_message_before_queued_one_with_same_id(client, topic):
    parents, children = SubscriptionClient(client, f"{topic}.*"), SubscriptionClient(client, topic)
    publish_message(client, f"{topic}.a", id="7").assert_ok()
    parents.wait_for_message()
    publish_message(client, f"{topic}.b", id="7", parent="7").assert_ok()
    publish_message(client, topic, parent="7").assert_ok()
    assert children.wait_for_message()["hops"] == 1
