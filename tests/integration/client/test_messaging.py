"""Publishing, subscribing and request-reply."""

import asyncio
import threading
import time

import pytest

import agent_reach
from agent_reach import apublish, current_call, publish, request, subscribe
from tests.support.client_library.client_fixtures import get_backlog, wait_for_empty_backlog
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.handlers import create_client

pytestmark = pytest.mark.usefixtures("relay_environment")

IN_SUBSCRIPTION = "subscription_id IN (SELECT id FROM messaging_subscription WHERE name = ?)"


@pytest.fixture
def subscriber(admin):
    return admin.create_api_key(subscribes=["*"])


def list_deliveries(deployment, subscription_name):
    return deployment.execute_sql(f"SELECT * FROM messaging_delivery WHERE {IN_SUBSCRIPTION}", subscription_name)


def test_rerun_handler_publishes_no_duplicates_and_keeps_the_trace(admin, topic):
    output_topic, trace_ids = make_unique_name("topic"), set()
    output_subscription = SubscriptionClient(admin, output_topic)

    @subscribe(topic, name=topic)
    async def forward_message(message):
        trace_ids.add(current_call().trace_id)
        for payload in "a", f"b on attempt {message.attempt}":
            await apublish(output_topic, payload)
        assert message.attempt == 2

    with forward_message.wait_ready():
        publish(topic, None)
        wait_for_empty_backlog(admin, topic)
    messages = output_subscription.pull_messages()
    assert sorted(message["payload"] for message in messages) == ["a", "b on attempt 1"]
    assert {message["hops"] for message in messages} == {1}
    assert {message["traceparent"].split("-")[1] for message in messages} == trace_ids


def test_lease_is_renewed_and_close_waits_for_the_handler(admin, shared_deployment, topic):
    attempts, released = [], threading.Event()

    def handle_slowly(message):
        attempts.append(message.attempt)
        released.wait(60)

    consumers = [subscribe(topic, name=topic, lease_seconds=2, concurrency=2)(handle_slowly) for _ in range(2)]
    for consumer in consumers:
        consumer.wait_ready()
    publish(topic, None)
    wait_until(lambda: attempts)
    (delivery,) = list_deliveries(shared_deployment, topic)
    wait_until(lambda: time.time() > delivery["ready_at"] + 0.3)  # past the expiry of the first lease
    threading.Timer(0.3, released.set).start()
    for consumer in consumers:
        consumer.close()
    assert attempts == [1]
    assert get_backlog(admin, topic) == 0


def test_redelivery_of_a_running_message_takes_no_handler(admin, shared_deployment, topic):
    payloads, released = [], threading.Event()

    def handle_slowly(message):
        payloads.append(message.payload)
        released.wait(60)

    def expire_first_leases():
        """Return whether both messages were redelivered. A renewal may come first, so this is repeated."""
        sql = f"UPDATE messaging_delivery SET ready_at = 1 WHERE attempt = 1 AND {IN_SUBSCRIPTION}"
        shared_deployment.execute_sql(sql, topic)
        return [delivery["attempt"] for delivery in list_deliveries(shared_deployment, topic)] == [2, 2]

    with subscribe(topic, name=topic, concurrency=3)(handle_slowly).wait_ready():
        for number in range(2):
            publish(topic, number)
        wait_until(lambda: len(payloads) == 2)
        wait_until(expire_first_leases)
        for number in range(2, 6):
            publish(topic, number)
        wait_until(lambda: len(payloads) >= 3)
        time.sleep(0.2)  # a fourth handler would start now
        assert len(payloads) == 3
        released.set()
        wait_for_empty_backlog(admin, topic)
    assert sorted(payloads) == list(range(6))


def test_request_returns_the_reply(client, topic):
    with subscribe(topic, name=topic)(lambda message: message.reply(2 * message.payload)).wait_ready():
        assert request(topic, 21) == 42
        assert asyncio.run(client.arequest(topic, 21)) == 42


def test_unanswered_request_raises_or_calls_on_timeout(topic):
    with subscribe(topic, name=topic)(lambda message: None).wait_ready():
        assert request(topic, 0, timeout_ms=100, on_timeout=lambda error: error.code) == "timeout"
        with pytest.raises(agent_reach.ReachTimeout):
            request(topic, 0, timeout_ms=100)


@pytest.mark.parametrize("has_reply_topic", [False, True])
def test_reply_goes_to_the_default_or_the_given_topic(admin, topic, has_reply_topic):
    other_topic = make_unique_name("topic")
    default_subscription = SubscriptionClient(admin, f"{topic}.reply")
    other_subscription = SubscriptionClient(admin, other_topic)

    @subscribe(topic, name=topic)
    async def double_number(message):
        await message.areply(2 * message.payload, other_topic if has_reply_topic else None)

    with double_number.wait_ready():
        assert request(topic, 21) == 42
    assert default_subscription.drain_payloads() == ([] if has_reply_topic else [42])
    assert other_subscription.drain_payloads() == ([42] if has_reply_topic else [])


def test_publish_without_a_grant_raises(unauthorized_client):
    with pytest.raises(agent_reach.AccessDenied, match="produces"):
        create_client(unauthorized_client).publish("a", 1)


def test_subscription_without_a_grant_raises_in_wait_ready(unauthorized_client):
    subscription = create_client(unauthorized_client).subscribe("a")(len)
    with subscription, pytest.raises(agent_reach.AccessDenied, match="subscribes"):
        subscription.wait_ready()


def test_closing_under_load_leaves_no_message_leased(topic, thread_pool):
    messages, stopped = [], threading.Event()
    start_consumer = subscribe(topic, name=topic, max_attempts=1, concurrency=4, lease_seconds=600)
    start_consumer(messages.append).wait_ready().close()
    publishing = thread_pool.submit(lambda: [publish(topic, 1) for _ in iter(stopped.is_set, True)])
    try:
        for _ in range(15):
            with start_consumer(messages.append).wait_ready():
                time.sleep(0.02)
    finally:
        stopped.set()
    assert publishing.result()
    with start_consumer(messages.append):
        wait_until(lambda: len(messages) == len(publishing.result()))


def test_rerun_handler_gets_the_reply_to_its_first_request(topic):
    inner_topic, replies = make_unique_name("topic"), []

    def send_request(message):
        replies.append(request(inner_topic, f"attempt {message.attempt}"))
        assert message.attempt == 2

    with (
        subscribe(inner_topic, name=inner_topic)(lambda message: message.reply(message.payload)).wait_ready(),
        subscribe(topic, name=topic)(send_request).wait_ready(),
    ):
        publish(topic, None)
        wait_until(lambda: len(replies) == 2)
    assert replies == ["attempt 1", "attempt 1"]


def test_generator_handler_acknowledges_nothing(subscriber, topic):
    def handle_message(message):
        yield

    with subscribe(topic, max_attempts=1, api_key=subscriber.api_key)(handle_message).wait_ready():
        publish(topic, None)
        assert "TypeError" in wait_until(lambda: list_dead_letters(subscriber))[0]["detail"]


def test_default_name_cannot_be_used_for_other_topics(subscriber, topic):
    client = create_client(subscriber)
    with client.subscribe(topic)(len).wait_ready(), pytest.raises(agent_reach.InvalidRequest, match="name="):
        client.subscribe("another")(len)


def test_default_name_cannot_be_used_for_the_same_method_of_another_object(subscriber, topic):
    start_consumer = create_client(subscriber).subscribe(topic)
    with start_consumer([].append), pytest.raises(agent_reach.InvalidRequest, match="name="):
        start_consumer([].append)


def test_subscription_from_an_older_client_keeps_its_backlog_and_stays_usable(subscriber, topic):
    SubscriptionClient(subscriber, topic, name="on_order")
    publish(topic, "stored")
    payloads = []

    def on_order(message):
        payloads.append(message.payload)

    with create_client(subscriber).subscribe(topic)(on_order):
        assert wait_until(lambda: payloads) == ["stored"]
    publish(topic, "later")
    assert SubscriptionClient(subscriber, topic, name="on_order").drain_payloads() == ["later"]


def test_handler_that_outlives_the_close_timeout_is_acknowledged(admin, topic, blocking_handler, thread_pool):
    attempts = []

    @subscribe(topic, name=topic)
    def handle_message(message):
        attempts.append(blocking_handler(message.attempt))

    handle_message.wait_ready()
    publish(topic, None)
    assert blocking_handler.started.wait(30)
    thread_pool.submit(handle_message.close, timeout=0.1).result(30)
    assert attempts == []
    blocking_handler.released.set()
    wait_for_empty_backlog(admin, topic)
    assert attempts == [1]
