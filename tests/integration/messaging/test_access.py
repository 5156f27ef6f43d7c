"""Grants, ownership of subscriptions, and revoked API keys."""

import pytest
from django.core.management import call_command

from messaging.models import Subscription
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.clients.page_client import PageClient
from tests.support.polling import wait_until


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config="messages: {max_backlog: 2}")


@pytest.fixture
def subscriber(relay, topic):
    return relay.create_api_key(subscribes=[topic])


def revoke_api_key(admin, api):
    admin.delete(f"/api/keys/{api.key_id}").assert_ok()


def replace_api_key(admin, api, **grants):
    replacement = admin.create_api_key(api.name, **grants)
    revoke_api_key(admin, api)
    return replacement


def start_request(thread_pool, api, topic):
    return thread_pool.submit(api.post, "/api/requests", id="1", topic=topic, payload=1, timeout_ms=50_000)


def start_waiting_pull(thread_pool, publisher, subscription, topic):
    """Return the future response of a pull, once the relay holds it. `subscription` needs a long `gap_seconds`."""

    def get_maintained_at():
        return Subscription.objects.get(owner=subscription.api.name, name=subscription.name).maintained_at

    # A pull updates `maintained_at` only if there is a backlog, so add a message that is not ready.
    publish_message(publisher, topic, key="blocked", sequence=2).assert_ok()
    maintained_at = get_maintained_at()
    response = thread_pool.submit(subscription.api.post, f"{subscription.path}/pull", wait_ms=50_000)
    wait_until(lambda: get_maintained_at() != maintained_at)
    return response


def test_subscribing_requires_grant_for_whole_pattern(subscriber, topic):
    subscription = SubscriptionClient(subscriber, topic)
    assert subscriber.request("PUT", subscription.path, {"topics": [f"{topic}*"]}).problem == (403, "forbidden")


def test_publishing_requires_grant(relay, topic):
    publisher = relay.create_api_key(produces=[f"{topic}.a"])
    publish_message(publisher, f"{topic}.a").assert_ok()
    assert publish_message(publisher, f"{topic}.b").problem == (403, "forbidden")


def test_pull_requires_grant(relay, subscriber, topic):
    subscription = SubscriptionClient(subscriber, topic)
    assert relay.create_api_key(subscriber.name).post(f"{subscription.path}/pull").problem == (403, "forbidden")


def test_subscription_of_other_owner_is_not_found(relay, subscriber, topic):
    assert subscriber.post(f"{SubscriptionClient(relay, topic).path}/pull").problem == (404, "not_found")


def test_receipt_of_other_subscription_is_rejected(relay, subscriber, topic):
    own_subscription, other_subscription = SubscriptionClient(subscriber, topic), SubscriptionClient(relay, topic)
    publish_message(relay, topic).assert_ok()
    assert own_subscription.send_receipts("ack", other_subscription.wait_for_message()).problem == (409, "lease_lost")


def test_deleted_subscription_is_not_found(subscriber, topic):
    subscription = SubscriptionClient(subscriber, topic)
    subscriber.delete(subscription.path).assert_ok()
    assert subscriber.post(f"{subscription.path}/pull").problem == (404, "not_found")


def test_deleting_subscription_of_other_owner_requires_admin_api_key(relay, subscriber, topic):
    path = f"{SubscriptionClient(subscriber, topic).path}?owner={subscriber.name}"
    assert relay.create_api_key().delete(path).problem == (403, "forbidden")
    assert relay.delete(path).status == 204


def test_full_subscription_rejects_publishers_with_retry_after(relay, topic):
    SubscriptionClient(relay, topic)
    for _ in range(2):
        publish_message(relay, topic, key="order").assert_ok()
    response = publish_message(relay, topic, key="order")
    assert response.problem == (429, "overloaded")
    assert response.headers["Retry-After"] == "1"


@pytest.mark.parametrize("remove_access", [revoke_api_key, replace_api_key])
def test_full_suspended_subscription_neither_collects_nor_blocks(relay, subscriber, topic, remove_access):
    SubscriptionClient(subscriber, topic)
    assert [publish_message(relay, topic).status for _ in range(3)] == [202, 202, 429]
    other_subscription = SubscriptionClient(relay, topic)
    remove_access(relay, subscriber)
    publish_message(relay, topic, "after").assert_ok()
    assert other_subscription.drain_payloads() == ["after"]
    (entry,) = [entry for entry in relay.get("/api/subscriptions")["results"] if entry["owner"] == subscriber.name]
    assert entry["backlog"] == 2
    assert entry["suspended"]


def test_rotation_loses_no_message(relay, subscriber, topic):
    subscription = SubscriptionClient(subscriber, topic)
    publish_message(relay, topic, "before").assert_ok()
    leased_message = subscription.wait_for_message()
    subscription.api = replace_api_key(relay, subscriber, subscribes=[topic])
    publish_message(relay, topic, "after").assert_ok()
    subscription.send_receipts("ack", leased_message).assert_ok()
    assert subscription.drain_payloads() == ["after"]


def test_new_api_key_resumes_subscription_with_its_backlog(relay, subscriber, topic):
    subscription = SubscriptionClient(subscriber, topic)
    publish_message(relay, topic, "before").assert_ok()
    revoke_api_key(relay, subscriber)
    publish_message(relay, topic, "while suspended").assert_ok()
    subscription.api = relay.create_api_key(subscriber.name, subscribes=[topic])
    publish_message(relay, topic, "after").assert_ok()
    assert subscription.drain_payloads() == ["before", "after"]


def test_revocation_ends_waiting_pull(relay, thread_pool, topic):
    subscriber = relay.create_api_key(subscribes=[f"{topic}.*"])
    relay.create_api_key(subscriber.name, subscribes=[f"{topic}.allowed"])
    subscription = SubscriptionClient(subscriber, f"{topic}.*", gap_seconds=600)
    response = start_waiting_pull(thread_pool, relay, subscription, f"{topic}.allowed")
    revoke_api_key(relay, subscriber)
    publish_message(relay, f"{topic}.denied").assert_ok()
    assert response.result().problem == (401, "unauthenticated")


def test_subscription_with_backlog_cannot_be_narrowed_without_its_grant(relay, topic):
    subscriber = relay.create_api_key(subscribes=[f"{topic}.*"])
    subscription = SubscriptionClient(subscriber, f"{topic}.*")
    publish_message(relay, f"{topic}.allowed").assert_ok()
    narrow_subscriber = replace_api_key(relay, subscriber, subscribes=[f"{topic}.allowed"])
    response = narrow_subscriber.request("PUT", subscription.path, {"topics": [f"{topic}.allowed"]})
    assert response.problem == (403, "forbidden")


def test_console_marks_suspended_subscription(relay, subscriber, topic):
    SubscriptionClient(subscriber, topic)
    console = PageClient(relay).log_in()
    assert ">suspended<" not in console.get(f"/messages/?q={topic}").assert_ok().text.lower()
    revoke_api_key(relay, subscriber)
    assert ">suspended<" in console.get(f"/messages/?q={topic}").text.lower()


def test_revoking_last_api_key_expires_its_pending_requests(relay, thread_pool, topic):
    requester, subscription = relay.create_api_key(produces=[topic]), SubscriptionClient(relay, topic)
    response = start_request(thread_pool, requester, topic)
    wait_until(subscription.get_backlog)
    revoke_api_key(relay, requester)
    assert subscription.pull_messages() == []
    assert response.result().problem == (401, "unauthenticated")


def test_rotation_keeps_pending_requests(relay, thread_pool, topic):
    requester, subscription = relay.create_api_key(produces=[topic]), SubscriptionClient(relay, topic)
    response = start_request(thread_pool, requester, topic)
    wait_until(subscription.get_backlog)
    rotated_requester = replace_api_key(relay, requester, produces=[topic])
    publish_message(relay, f"{topic}.reply", "answer", reply_to=subscription.wait_for_message()["id"]).assert_ok()
    assert response.result().assert_ok()["payload"] == "answer"
    assert start_request(thread_pool, rotated_requester, topic).result()["payload"] == "answer"


@pytest.mark.parametrize("action", ["ack", "nack", "extend", "release"])
def test_lease_action_requires_grant(relay, subscriber, topic, action):
    subscription = SubscriptionClient(subscriber, topic)
    publish_message(relay, topic).assert_ok()
    (message,) = subscriber.post(f"{subscription.path}/pull", lease=7)["messages"]
    body = {"lease": 7} if action == "release" else {"receipts": [message["receipt"]]}
    response = relay.create_api_key(subscriber.name).post(f"{subscription.path}/{action}", **body)
    assert response.problem == (403, "forbidden")
    subscription.send_receipts("ack", message).assert_ok()


def test_reply_without_subscribes_grant_is_ignored(relay, thread_pool, topic):
    responder = relay.create_api_key(subscribes=[topic], produces=["*"])
    subscription = SubscriptionClient(responder, topic)
    response = start_request(thread_pool, relay, topic)
    subscription.wait_for_message()
    responder_without_grant = relay.create_api_key(responder.name, produces=["*"])
    publish_message(responder_without_grant, f"{topic}.reply", "without grant", reply_to="1").assert_ok()
    publish_message(responder, f"{topic}.reply", "with grant", reply_to="1").assert_ok()
    assert response.result()["payload"] == "with grant"


def test_dead_letter_is_visible_only_with_grant_for_its_topic(relay, topic):
    agent = relay.create_api_key(subscribes=[f"{topic}.*"], produces=[f"{topic}*"])
    subscription = SubscriptionClient(agent, f"{topic}.failing", max_attempts=1)
    publish_message(agent, f"{topic}.failing").assert_ok()
    publish_message(agent, f"{topic}.unsubscribed").assert_ok()
    subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()
    unsubscribed, failed = list_dead_letters(agent)
    subscriber = relay.create_api_key(agent.name, subscribes=[f"{topic}.*"])
    publisher = relay.create_api_key(agent.name, produces=[f"{topic}.*"], subscribes=[f"{topic}.fail"])
    assert list_dead_letters(subscriber) == [failed]
    assert list_dead_letters(publisher) == [unsubscribed]
    assert publisher.get(f"/api/dead-letters/{failed['id']}").problem == (404, "not_found")


@pytest.mark.parametrize("is_suspended", [True, False])
def test_dead_letter_is_not_replayed_to_owner_that_lost_grant(relay, topic, is_suspended):
    subscriber = relay.create_api_key(subscribes=[f"{topic}.*"])
    subscription = SubscriptionClient(subscriber, f"{topic}.denied", max_attempts=1)
    publish_message(relay, f"{topic}.denied").assert_ok()
    subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()
    narrow_subscriber = replace_api_key(relay, subscriber, subscribes=[f"{topic}.allowed"])
    if not is_suspended:
        SubscriptionClient(narrow_subscriber, f"{topic}.allowed", name=subscription.name)
    assert relay.post("/api/dead-letters/replay", owner=subscriber.name).json() == {"replayed": 0, "kept": 1}


def test_backlog_of_former_topic_is_dead_lettered_without_its_grant(relay, topic):
    subscriber = relay.create_api_key(subscribes=[f"{topic}.*"])
    subscription = SubscriptionClient(subscriber, f"{topic}.*")
    for suffix in ("denied", "allowed"):
        publish_message(relay, f"{topic}.{suffix}", suffix).assert_ok()
    SubscriptionClient(subscriber, f"{topic}.allowed", name=subscription.name)
    subscription.api = replace_api_key(relay, subscriber, subscribes=[f"{topic}.allowed"])
    assert subscription.drain_payloads() == ["allowed"]
    reasons = [entry["reason"] for entry in list_dead_letters(relay) if entry["topic"] == f"{topic}.denied"]
    assert reasons == ["forbidden"]


def test_grant_removed_from_config_suspends_subscription_and_ends_waiting_pull(deployment, thread_pool, topic):
    relay = deployment.start_relay(config=f"agents: [{{name: configured, subscribes: [{topic}]}}]")
    subscription = SubscriptionClient(relay.create_api_key("configured"), topic, gap_seconds=600)
    response = start_waiting_pull(thread_pool, relay, subscription, topic)
    call_command("apply", deployment.write_config("agents: []"), verbosity=0)
    assert response.result().problem == (403, "forbidden")
    backlog = subscription.get_backlog()
    publish_message(relay, topic).assert_ok()
    assert subscription.get_backlog() == backlog
