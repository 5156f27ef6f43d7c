"""The periodic task that prunes messages."""

import json

from django.db.models import F

from messaging.models import Delivery, Message
from tests.support.clients.messaging import SubscriptionClient, publish_message


def test_prune_deletes_only_old_messages_that_nothing_references(deployment, topic):
    relay = deployment.start_relay()
    subscription, deleted_subscription = SubscriptionClient(relay, topic), SubscriptionClient(relay, topic)
    for payload in ("acknowledged", "queued", "blocked"):
        publish_message(relay, topic, payload, key="order").assert_ok()
    relay.delete(deleted_subscription.path).assert_ok()
    subscription.send_receipts("ack", subscription.wait_for_message()).assert_ok()
    publish_message(relay, "unsubscribed", "dead letter").assert_ok()
    Message.objects.update(at=F("at") - 25 * 3600)
    publish_message(relay, topic, "recent").assert_ok()

    deployment.run_task("messaging.tasks.prune")

    payloads = [json.loads(message.payload) for message in Message.objects.order_by("pk")]
    assert payloads == ["queued", "blocked", "dead letter", "recent"]
    assert Delivery.objects.count() == 3
    assert sorted(subscription.drain_payloads()) == ["blocked", "queued", "recent"]
