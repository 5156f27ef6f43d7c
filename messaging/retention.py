"""Deletes the rows of deleted subscriptions, and the cursors, requests and messages that are past retention."""

import time
from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef

from messaging.models import (
    DeadLetter,
    Delivery,
    ExpiredDelivery,
    Message,
    OrderingKeyCursor,
    PendingRequest,
    Subscription,
)
from messaging.sql import subscription_table
from routing.actions import delete_in_batches

MESSAGE_RETENTION = timedelta(hours=24)
TIMED_OUT_REQUEST_RETENTION = timedelta(days=30)
BATCH_SIZE = 1000


def prune_expired_rows() -> None:
    now = time.time()
    cutoff = now - MESSAGE_RETENTION.total_seconds()
    _prune_rows_of_deleted_subscriptions()
    _prune_idle_cursors(cutoff)
    delete_in_batches(PendingRequest.objects.filter(deadline__lt=cutoff, reply__isnull=False, is_late=False))
    delete_in_batches(PendingRequest.objects.filter(deadline__lt=now - TIMED_OUT_REQUEST_RETENTION.total_seconds()))
    _prune_unreferenced_messages(cutoff)
    delete_in_batches(ExpiredDelivery.objects.filter(~Exists(Message.objects.filter(pk=OuterRef("message")))))


def _prune_rows_of_deleted_subscriptions() -> None:
    for model in (Delivery, OrderingKeyCursor):
        for subscription_id in subscription_table.iter_referenced_ids(model._meta.db_table):
            if not Subscription.objects.filter(pk=subscription_id).exists():
                delete_in_batches(model.objects.filter(subscription_id=subscription_id))


def _prune_idle_cursors(cutoff: float) -> None:
    idle_cursors = OrderingKeyCursor.objects.filter(head_id=None, updated_at__lt=cutoff)
    for subscription_id in subscription_table.iter_referenced_ids(OrderingKeyCursor._meta.db_table):
        idle_cursor_ids = idle_cursors.filter(subscription_id=subscription_id).values_list("pk", flat=True)
        while cursor_ids := list(idle_cursor_ids[:BATCH_SIZE]):
            with transaction.atomic():
                subscription_table.lock_subscriptions([subscription_id])  # a group commit could be assigning a head
                idle_cursors.filter(pk__in=cursor_ids).delete()


def _prune_unreferenced_messages(cutoff: float) -> None:
    """Ids increase with time, so scan in id order and stop at the first batch that starts after `cutoff`."""
    message_id = OuterRef("pk")
    unreferenced_messages = Message.objects.filter(
        ~Exists(Delivery.objects.filter(message=message_id)),
        ~Exists(DeadLetter.objects.filter(message=message_id)),
        ~Exists(PendingRequest.objects.filter(message=message_id)),
        ~Exists(PendingRequest.objects.filter(reply=message_id)),
    )
    last_id = 0
    while rows := list(Message.objects.filter(pk__gt=last_id).order_by("pk").values_list("pk", "at")[:BATCH_SIZE]):
        (first_id, first_published_at), (last_id, _) = rows[0], rows[-1]
        if first_published_at >= cutoff:
            break
        expired_messages = unreferenced_messages.filter(pk__range=(first_id, last_id), at__lt=cutoff)
        with transaction.atomic():
            expired_messages._raw_delete(expired_messages.db)  # `delete` would load every payload
