"""Expiry of request messages.

`Message.expires_at` is authoritative. `Delivery.expires_at` only determines when it is next checked.
"""

import time
from typing import Any

from messaging.delivery.queue import LockedQueues
from messaging.models import Delivery, ExpiredDelivery, Message, PendingRequest
from messaging.sql import subscription_table
from messaging.sql.message_table import MessageIdMatch


def register_pending_request(message_id: int, deadline: float) -> int:
    """Record that a requester waits for a reply until `deadline`. Return the id of the PendingRequest."""
    pending_request, is_new = PendingRequest.objects.get_or_create(
        message_id=message_id, defaults={"deadline": deadline}
    )
    if not is_new:  # another caller may still be waiting, with the same id and a later deadline
        deadline = max(deadline, pending_request.deadline)
        PendingRequest.objects.filter(pk=pending_request.pk).update(deadline=deadline, is_late=False)
    if not pending_request.reply_id:
        Message.objects.filter(pk=message_id).update(expires_at=deadline)
    return pending_request.pk


def requeue_expired_deliveries(message_id: int, deadline: float, queues: LockedQueues) -> None:
    """Restore the discarded deliveries of a request that was resent and has no reply."""
    expired_deliveries = ExpiredDelivery.objects.filter(message_id=message_id, subscription_id__in=list(queues))
    rows = list(expired_deliveries.values_list("subscription_id", "message__key", "message__sequence", "size"))
    if rows and PendingRequest.objects.filter(message_id=message_id, reply=None).exists():
        for subscription_id, ordering_key, sequence, size_bytes in rows:
            queues[subscription_id].enqueue_message(message_id, ordering_key, sequence, size_bytes, deadline)
        expired_deliveries.delete()


def record_reply(request: MessageIdMatch, reply_id: int, now: float) -> None:
    """Record the first reply to `request`, and ignore later ones.

    A reply before the deadline clears the expiry, so that the other subscriptions still receive the request.
    """
    is_late = now > (request.reply_deadline or 0)
    unanswered_request = PendingRequest.objects.filter(message_id=request.id, reply=None)
    is_first_reply = unanswered_request.update(reply_id=reply_id, is_late=is_late) > 0
    if is_first_reply and not is_late:
        Message.objects.filter(pk=request.id).update(expires_at=None)


def expire_pending_requests(name: str, **_: Any) -> None:
    """Receiver of `last_api_key_revoked`: time out the unanswered requests that `name` published."""
    now = time.time()
    pending_requests = PendingRequest.objects.filter(message__publisher=name, reply=None, deadline__gt=now)
    deliveries = Delivery.objects.filter(message__in=pending_requests.values("message"), expires_at__isnull=False)
    subscription_table.lock_subscriptions(set(deliveries.values_list("subscription_id", flat=True)))
    # Same lock order as a batch: PendingRequest, then Message.
    list(pending_requests.select_for_update(of=["self"]).values("pk"))
    deliveries.update(expires_at=now)
    Message.objects.filter(pk__in=pending_requests.values("message")).update(expires_at=now)
    pending_requests.update(deadline=now)
