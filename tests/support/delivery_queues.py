"""Control of time for delivery queues: a fake clock without a relay, and shifted timestamps with one."""

from contextlib import contextmanager
from itertools import count

import msgspec
from django.db import transaction
from django.db.models import F

from agent_reach.wire.messages import PublishRequest
from messaging.delivery.queue import LockedQueues
from messaging.models import Delivery, Message, PendingRequest, Subscription
from messaging.publishing.ingest import PublishCommand, ingest_messages
from messaging.publishing.quotas import PublishedVolume, StorageQuotas
from messaging.subscription_cache import SubscriptionSnapshot


class FakeClockQueues:
    """Creates one subscription of the same owner for each of `topics`. Time passes only when a test adds to `now`."""

    def __init__(self, *topics, max_attempts, lease_seconds=1):
        self.now = 1000.0
        self._subscriptions = [
            Subscription.objects.create(
                owner="consumer",
                name=topic,
                topics=[topic],
                lease_seconds=lease_seconds,
                max_attempts=max_attempts,
                gap_seconds=0,
            )
            for topic in topics
        ]
        self._snapshot = SubscriptionSnapshot()
        self._quotas = StorageQuotas(self._snapshot, PublishedVolume())
        self._locked_queues = None
        self._lease_ids = count(1)

    @contextmanager
    def lock_queues(self):
        """Run one group commit, and yield the DeliveryQueue of each topic."""
        with transaction.atomic(savepoint=False):
            self._locked_queues = LockedQueues(self._subscriptions, lambda: self.now)
            yield list(self._locked_queues.values())
            self._locked_queues.save_changes()

    def publish_message(self, topic, message_id, ordering_key=None):
        """Publish a message. Call it inside `lock_queues`."""
        message = PublishRequest(message_id, topic, msgspec.Raw(b"1"), ordering_key)
        command = PublishCommand("publisher", [message], trace_id="0" * 32, parent_span_id="")
        ingest_messages([command], self._snapshot, self._quotas, self._locked_queues)
        assert isinstance(command.result, list), command.result

    def generate_lease_id(self):
        return next(self._lease_ids)


@contextmanager
def roll_back_changes():
    """Isolate one Hypothesis example, since all examples of a test share its database."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def advance_delivery_time(topic, seconds):
    """Simulate that `seconds` have passed for the leases, backoffs and sequence gaps of `topic`."""
    Delivery.objects.filter(message__topic=topic).update(ready_at=F("ready_at") - seconds)


@transaction.atomic
def advance_request_time(topic, seconds):
    """Simulate that `seconds` have passed for the deadlines of the requests on `topic`."""
    Delivery.objects.filter(message__topic=topic).update(expires_at=F("expires_at") - seconds)
    PendingRequest.objects.filter(message__topic=topic).update(deadline=F("deadline") - seconds)
    Message.objects.filter(topic=topic).update(expires_at=F("expires_at") - seconds)
