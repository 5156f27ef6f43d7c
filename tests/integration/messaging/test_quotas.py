"""The quotas on what one API key name may store through messaging."""

import pytest

from agent_reach import Client, ReachError
from messaging.publishing import quotas
from routing.models import UsageCounter
from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.polling import wait_until

CONFIG = """
quotas:
  subscriptions: 2
  subscription_changes_per_hour: 5
  published_mib_per_day: 3
  backlog_mib: 1
  dead_letter_mib: 1
"""
LARGE_PAYLOAD = "x" * 600_000  # one fits in 1 MiB, and two do not


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config=CONFIG)


@pytest.fixture
def client(relay):
    return relay.create_api_key(produces=["*"], subscribes=["*"])


@pytest.fixture(autouse=True)
def _shorten_over_quota_ttl(monkeypatch):
    monkeypatch.setattr(quotas, "OVER_QUOTA_CACHE_TTL_SECONDS", 0)


def assert_quota_exceeded(response, quota_name):
    assert response.problem == (429, "quota_exceeded")
    assert f"quotas.{quota_name}=" in response["detail"]


def create_large_dead_letters(publisher, subscription, topic, count):
    for _ in range(count):
        publish_message(publisher, topic, LARGE_PAYLOAD).assert_ok()
        subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()


def test_subscription_over_quota_is_rejected_until_one_is_deleted(client, topic):
    subscription = SubscriptionClient(client, topic)
    SubscriptionClient(client, topic)
    assert_quota_exceeded(client.request("PUT", "/api/subscriptions/third", {"topics": [topic]}), "subscriptions")
    client.request("PUT", subscription.path, {"topics": [topic], "max_attempts": 5}).assert_ok()
    client.delete(subscription.path).assert_ok()
    client.request("PUT", "/api/subscriptions/third", {"topics": [topic]}).assert_ok()


def test_client_library_raises_subscription_quota_error(client, topic):
    for _ in range(2):
        SubscriptionClient(client, topic)
    subscription = Client(client.url, client.api_key).subscribe(topic)(len)
    with subscription, pytest.raises(ReachError, match=r"quotas\.subscriptions=2"):
        subscription.wait_ready()


def test_hourly_change_quota_rejects_changes_but_not_identical_put(client, topic):
    for max_attempts in range(1, 6):
        path = SubscriptionClient(client, topic, name="changing", max_attempts=max_attempts).path
    assert_quota_exceeded(client.request("PUT", path, {"topics": [topic]}), "subscription_changes_per_hour")
    client.request("PUT", path, {"topics": [topic], "max_attempts": 5}).assert_ok()


def test_daily_volume_rejects_new_messages_but_not_duplicates(relay, client, topic):
    SubscriptionClient(relay, topic)
    for index in range(5):
        publish_message(client, topic, LARGE_PAYLOAD, id=str(index)).assert_ok()
    assert_quota_exceeded(publish_message(client, topic, LARGE_PAYLOAD), "published_mib_per_day")
    assert publish_message(client, topic, LARGE_PAYLOAD, id="0").assert_ok()["duplicate"]


def test_daily_volume_limits_number_of_empty_messages(relay, client, topic):
    SubscriptionClient(relay, topic)
    responses = []
    for start in range(0, 4000, 1000):
        names = map(str, range(start, start + 1000))
        batch = [{"id": name, "key": name, "topic": topic, "payload": 0} for name in names]
        responses.append(client.request("POST", "/api/messages", batch))
    assert responses[0].status == 202
    assert_quota_exceeded(responses[-1], "published_mib_per_day")


def test_full_backlog_rejects_publishers_until_it_is_consumed(relay, client, topic):
    subscription = SubscriptionClient(client, f"{topic}.a")
    SubscriptionClient(client, f"{topic}.b")
    publish_message(relay, f"{topic}.a", LARGE_PAYLOAD).assert_ok()
    response = publish_message(relay, f"{topic}.b", LARGE_PAYLOAD)
    assert response.problem == (429, "overloaded")
    assert "quotas.backlog_mib=1" in response["detail"]
    subscription.drain_payloads()
    publish_message(relay, f"{topic}.b", LARGE_PAYLOAD).assert_ok()


def test_backlog_of_suspended_subscription_blocks_no_publisher(relay, client, topic):
    SubscriptionClient(client, f"{topic}.suspended")
    SubscriptionClient(client, f"{topic}.active")
    publish_message(relay, f"{topic}.suspended", LARGE_PAYLOAD).assert_ok()
    relay.create_api_key(client.name, subscribes=[f"{topic}.active"])
    relay.delete(f"/api/keys/{client.key_id}").assert_ok()
    publish_message(relay, f"{topic}.active", LARGE_PAYLOAD).assert_ok()


def test_dead_letter_quota_rejects_only_messages_that_would_be_dead_letters(relay, client, topic):
    publish_message(client, topic, LARGE_PAYLOAD).assert_ok()
    assert_quota_exceeded(publish_message(client, topic, LARGE_PAYLOAD), "dead_letter_mib")
    SubscriptionClient(relay, topic)
    publish_message(client, topic, LARGE_PAYLOAD).assert_ok()


def test_owner_over_dead_letter_quota_still_consumes(relay, client, topic):
    subscription = SubscriptionClient(client, topic, max_attempts=1)
    create_large_dead_letters(relay, subscription, topic, 2)
    publish_message(relay, topic, "small").assert_ok()
    assert subscription.drain_payloads() == ["small"]


def test_dead_letters_over_quota_count_as_backlog_until_dropped(relay, client, topic):
    create_large_dead_letters(relay, SubscriptionClient(client, topic, max_attempts=1), topic, 3)
    relay.create_api_key()  # a change of API keys discards the cached usage
    response = publish_message(relay, topic, LARGE_PAYLOAD)
    assert response.problem == (429, "overloaded")
    assert "quotas.dead_letter_mib" in response["detail"]
    relay.post("/api/dead-letters/drop", owner=client.name).assert_ok()
    publish_message(relay, topic, LARGE_PAYLOAD).assert_ok()


def test_admin_api_key_is_exempt(relay, topic):
    assert [publish_message(relay, topic, LARGE_PAYLOAD).status for _ in range(6)] == [202] * 6


def test_daily_volume_survives_restart(deployment, topic):
    relay = deployment.start_relay(config="quotas: {published_mib_per_day: 1}")
    publisher = relay.create_api_key(produces=["*"])
    publish_message(publisher, topic, LARGE_PAYLOAD).assert_ok()
    wait_until(UsageCounter.objects.filter(owner=publisher.name).exists)
    relay.restart()
    assert_quota_exceeded(publish_message(publisher, topic, LARGE_PAYLOAD), "published_mib_per_day")
