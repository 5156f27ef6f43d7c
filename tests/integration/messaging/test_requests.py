"""Request messages: matching of replies, and expiry after the requester has timed out."""

from messaging.models import PendingRequest
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.delivery_queues import advance_delivery_time, advance_request_time
from tests.support.polling import wait_until

SHORT_TIMEOUT_MS = 10
LONG_TIMEOUT_SECONDS = 50


def send_request(api, topic, timeout_ms=1000 * LONG_TIMEOUT_SECONDS, **fields):
    return api.post(
        "/api/requests", **{"id": "question", "topic": topic, "payload": "?"} | fields, timeout_ms=timeout_ms
    )


def send_unanswered_request(api, topic, **fields):
    assert send_request(api, topic, SHORT_TIMEOUT_MS, **fields).problem == (504, "timeout")


def publish_reply(api, request, payload="answer", **fields):
    return publish_message(api, f"{request['topic']}.reply", payload, reply_to=request["id"], **fields)


def test_first_reply_wins_and_no_reply_is_a_dead_letter(client, thread_pool, topic):
    subscription = SubscriptionClient(client, topic)
    response = thread_pool.submit(send_request, client, topic)
    request = subscription.wait_for_message()
    publish_reply(client, request, "first").assert_ok()
    publish_reply(client, request, "second").assert_ok()
    assert response.result().assert_ok()["payload"] == "first"
    assert send_request(client, topic)["payload"] == "first"
    assert list_dead_letters(client) == []


def test_reply_from_non_subscriber_is_ignored(admin, client, thread_pool, topic):
    subscription = SubscriptionClient(client, topic)
    response = thread_pool.submit(send_request, admin, topic)
    request = subscription.wait_for_message()
    publish_reply(admin.create_api_key(produces=["*"]), request, "from non-subscriber").assert_ok()
    publish_reply(client, request).assert_ok()
    assert response.result()["payload"] == "answer"


def test_origin_selects_among_requests_with_same_id(admin, client, thread_pool, topic):
    subscription = SubscriptionClient(client, topic)
    requesters = [admin.create_api_key(produces=[topic]) for _ in range(2)]
    responses = [thread_pool.submit(send_request, requester, topic, payload=requester.name) for requester in requesters]
    requests = [subscription.wait_for_message(), subscription.wait_for_message()]
    assert publish_reply(client, requests[0])["field"] == "reply_to"
    for request in reversed(requests):
        origin = {"publisher": request["publisher"], "topic": topic}
        publish_reply(client, request, request["payload"], origin=origin).assert_ok()
    assert [response.result()["payload"] for response in responses] == [requester.name for requester in requesters]


def test_timed_out_request_is_recorded(client, topic):
    SubscriptionClient(client, topic)
    send_unanswered_request(client, topic)
    assert PendingRequest.filter_timed_out().get(message__topic=topic).reply is None


def test_reply_immediately_after_timeout_is_late(client, topic):
    SubscriptionClient(client, topic)
    for request_id in map(str, range(20)):
        send_unanswered_request(client, topic, id=request_id)
        publish_message(client, f"{topic}.reply", reply_to=request_id).assert_ok()
    assert list(PendingRequest.objects.filter(message__topic=topic).values_list("is_late", flat=True)) == [True] * 20


def test_timed_out_request_is_not_delivered(client, topic):
    subscription = SubscriptionClient(client, topic)
    send_unanswered_request(client, topic)
    assert subscription.pull_messages() == []
    assert list_dead_letters(client) == []


def test_timed_out_request_leaves_backlog_without_a_pull(client, topic):
    subscription = SubscriptionClient(client, topic)
    send_unanswered_request(client, topic)
    wait_until(lambda: subscription.get_backlog() == 0)


def test_timed_out_request_is_not_retried(client, topic):
    subscription = SubscriptionClient(client, topic)
    body = {"id": "question", "topic": topic, "payload": "?", "timeout_ms": 1000 * LONG_TIMEOUT_SECONDS}
    with client.open_stream("POST", "/api/requests", body):
        request = subscription.wait_for_message()
    advance_request_time(topic, LONG_TIMEOUT_SECONDS)
    send_unanswered_request(client, topic)  # times out while the consumer holds the request
    subscription.send_receipts("nack", request).assert_ok()
    advance_delivery_time(topic, 1)
    assert subscription.pull_messages() == []
    assert subscription.get_backlog() == 0


def test_timed_out_request_does_not_block_its_ordering_key(client, topic):
    subscription = SubscriptionClient(client, topic)
    send_unanswered_request(client, topic, key="order")
    publish_message(client, topic, "next", key="order").assert_ok()
    assert subscription.drain_payloads() == ["next"]


def test_timed_out_request_is_not_replayed(admin, client, topic):
    send_unanswered_request(client, topic)
    subscription = SubscriptionClient(client, topic)
    (dead_letter,) = list_dead_letters(client)
    assert admin.post(f"/api/dead-letters/{dead_letter['id']}/replay").problem == (400, "invalid_request")
    assert admin.post("/api/dead-letters/replay", topic=topic).json() == {"replayed": 0, "kept": 1}
    assert subscription.pull_messages() == []


def test_pending_request_can_be_replayed(admin, client, thread_pool, topic):
    response = thread_pool.submit(send_request, client, topic)
    (dead_letter,) = wait_until(lambda: list_dead_letters(client))
    subscription = SubscriptionClient(client, topic)
    admin.post(f"/api/dead-letters/{dead_letter['id']}/replay").assert_ok()
    publish_reply(client, subscription.wait_for_message()).assert_ok()
    assert response.result()["payload"] == "answer"


def test_resent_timed_out_request_is_delivered_once(client, thread_pool, topic):
    subscription = SubscriptionClient(client, topic)
    send_unanswered_request(client, topic)
    assert subscription.pull_messages() == []
    responses = [thread_pool.submit(send_request, client, topic) for _ in range(2)]
    publish_reply(client, subscription.wait_for_message()).assert_ok()
    assert [response.result()["payload"] for response in responses] == ["answer"] * 2
    assert subscription.get_backlog() == 1


def test_resend_with_shorter_timeout_does_not_expire_pending_request(client, thread_pool, topic):
    subscription = SubscriptionClient(client, topic)
    response = thread_pool.submit(send_request, client, topic)
    wait_until(subscription.get_backlog)
    send_unanswered_request(client, topic)
    publish_reply(client, subscription.wait_for_message()).assert_ok()
    assert response.result()["payload"] == "answer"


def test_request_answered_in_time_does_not_expire_in_other_subscriptions(client, thread_pool, topic):
    responder, archive = SubscriptionClient(client, topic), SubscriptionClient(client, topic)
    response = thread_pool.submit(send_request, client, topic)
    publish_reply(client, responder.wait_for_message()).assert_ok()
    response.result().assert_ok()
    advance_request_time(topic, LONG_TIMEOUT_SECONDS)
    assert archive.drain_payloads() == ["?"]
