"""Publishers and consumers on different relays. Without --production there is one relay."""

import threading

import psycopg
import pytest

from messaging.broker.group_commit import GroupCommitter
from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.polling import run_concurrently


def test_concurrently_published_id_is_delivered_once_per_subscription(relays, topic):
    subscriptions = [SubscriptionClient(relays[0], topic), SubscriptionClient(relays[-1], topic)]
    responses = run_concurrently(10, lambda index: publish_message(relays[index % len(relays)], topic, 1, id="once"))
    assert sorted(response.assert_ok()["duplicate"] for response in responses) == [False] + [True] * 9
    for subscription in subscriptions:
        assert subscription.drain_payloads() == [1]
        assert subscription.get_backlog() == 0


def test_waiting_pull_and_waiting_request_are_woken_from_another_relay(relays, thread_pool, topic):
    responder = relays[-1].create_api_key(subscribes=[topic], produces=["*"])
    request = thread_pool.submit(SubscriptionClient(responder, topic).wait_for_message)
    response = thread_pool.submit(relays[0].post, "/api/requests", id="question", topic=topic, payload="?")
    assert request.result()["id"] == "question"
    publish_message(responder, "replies", "answer", reply_to="question").assert_ok()
    assert response.result().assert_ok()["payload"] == "answer"


@pytest.mark.production
def test_locked_subscription_blocks_no_other(deployment, thread_pool, monkeypatch):
    commit_batch, batch_started = GroupCommitter.commit_batch, threading.Event()

    def signal_and_commit_batch(committer, batch):
        batch_started.set()
        return commit_batch(committer, batch)

    monkeypatch.setattr(GroupCommitter, "commit_batch", signal_and_commit_batch)
    relay = deployment.start_relay()
    locked, unlocked = SubscriptionClient(relay, "locked", name="locked"), SubscriptionClient(relay, "unlocked")
    with psycopg.connect(deployment.environment["DATABASE_URL"]) as stalled_connection:
        stalled_connection.execute("SELECT 1 FROM messaging_subscription WHERE name = 'locked' FOR UPDATE")
        blocked_response = thread_pool.submit(publish_message, relay, "locked", 1)
        assert batch_started.wait(30)
        publish_message(relay, "unlocked", 2).assert_ok()
        assert unlocked.drain_payloads() == [2]
        assert not blocked_response.done()
    assert blocked_response.result().status == 202
    assert locked.drain_payloads() == [1]
