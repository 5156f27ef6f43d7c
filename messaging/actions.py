"""Write operations on subscriptions, dead letters and timed-out requests."""

import time
from datetime import timedelta
from itertools import chain
from typing import Any

import msgspec
from django.db.models import QuerySet
from django.utils import timezone

from agent_reach.wire.messages import HandlerIdentity, SubscriptionRequest, SubscriptionSpec
from messaging import grants
from messaging.delivery.queue import LockedQueues
from messaging.models import DeadLetter, PendingRequest, Subscription
from messaging.subscription_cache import SubscriptionCache, SubscriptionSnapshot
from reach_common.errors import Problem
from registry import journal
from registry.auth.key_cache import Caller
from registry.journal import Topic
from registry.models import JournalEntry, Settings
from registry.quotas import check_quota

BATCH_SIZE = 1000
MAX_HANDLER_FINGERPRINTS = 32


@journal.write_transaction()
def upsert_subscription(name: str, spec: SubscriptionRequest, caller: Caller) -> Subscription:
    if problem := grants.find_grant_problem(spec.topics, caller.grants.subscribes):
        raise problem
    stored_subscription = Subscription.objects.filter(owner=caller.name, name=name).first()
    subscription = stored_subscription or Subscription(owner=caller.name, name=name)
    if subscription.backlog and grants.find_grant_problem(subscription.topics, caller.grants.subscribes):
        raise Problem(
            "forbidden",
            f"Subscription {name} has a backlog on a topic that is not in this API key's `subscribes` grant. "
            "Delete the subscription and create it again.",
        )
    handler = _merge_handler(subscription, spec)
    field_values = {field: getattr(spec, field) for field in SubscriptionSpec.__struct_fields__}
    if changes := journal.assign_fields(subscription, field_values):
        _check_subscription_quotas(caller, is_new=not subscription.pk)
        event = "changed" if subscription.pk else "created"
        journal.record_entry(Topic.SUBSCRIPTION, str(subscription)[:200], event, caller.actor, changes=changes)
        subscription.revision = journal.get_latest_id()
        subscription.save(update_fields=[*changes, "revision"] if subscription.pk else None)
    if handler != subscription.handler:
        subscription.handler = handler
        subscription.save(update_fields=["handler"])
    return subscription


def _merge_handler(subscription: Subscription, spec: SubscriptionRequest) -> Any:
    """Return the new value of `subscription.handler`.

    Raise if `spec` uses a default subscription name that belongs to a different handler.
    """
    if spec.handler is None:
        return subscription.handler
    stored_handler = msgspec.convert(subscription.handler, HandlerIdentity) if subscription.handler else spec.handler
    if set(stored_handler.fingerprints).isdisjoint(spec.handler.fingerprints):
        if not spec.is_default_name:
            return subscription.handler
        qualifier = " of another program" if stored_handler.name == spec.handler.name else ""
        raise Problem(
            "invalid_request",
            f"Subscription {subscription.name} belongs to the handler {stored_handler.name}{qualifier}, and "
            f"{spec.handler.name} would split its messages. Pass name= with a new name to get every message, or "
            f"name={subscription.name!r} to share or take over this subscription.",
        )
    fingerprints = list(dict.fromkeys([*spec.handler.fingerprints, *stored_handler.fingerprints]))
    return {"name": spec.handler.name, "fingerprints": fingerprints[:MAX_HANDLER_FINGERPRINTS]}


def _check_subscription_quotas(caller: Caller, *, is_new: bool) -> None:
    limits = Settings.load_current().quotas
    if is_new:
        subscription_count = Subscription.objects.filter(owner=caller.name).count()
        check_quota(caller, limits, "subscriptions", subscription_count + 1, "Delete unused subscriptions")
    hour_ago = timezone.now() - timedelta(hours=1)
    change_count = JournalEntry.objects.filter(topic=Topic.SUBSCRIPTION, actor=caller.actor, at__gt=hour_ago).count()
    check_quota(caller, limits, "subscription_changes_per_hour", change_count + 1, "Change subscriptions less often")


@journal.write_transaction()
def delete_subscription(owner: str, name: str, actor: str) -> None:
    """Delete a subscription with its backlog and dead letters. `prune_expired_rows` removes the deliveries."""
    subscription = Subscription.objects.select_for_update().filter(owner=owner, name=name).first()
    if subscription is None:
        raise grants.build_not_found_problem(name)
    dead_letter_count = DeadLetter.objects.filter(subscription=subscription).count()
    reason = f"backlog: {subscription.backlog}, dead letters: {dead_letter_count}"
    journal.record_entry(Topic.SUBSCRIPTION, str(subscription)[:200], "deleted", actor, reason)
    subscription.delete()


def replay_dead_letters(dead_letters: QuerySet[DeadLetter], actor: str) -> tuple[int, int]:
    """Enqueue each dead letter in the subscription that failed it, or else in those that now match its topic.

    Return (replayed count, remaining count). A dead letter remains if it has no active subscription with capacity, or
    is a request that timed out.
    """
    dead_letter_ids = list(dead_letters.values_list("pk", flat=True))
    cache = SubscriptionCache()
    replayed_count = 0
    for start in range(0, len(dead_letter_ids), BATCH_SIZE):
        with journal.write_transaction():
            replayed_count += _replay_batch(dead_letter_ids[start : start + BATCH_SIZE], cache.get_snapshot(), actor)
    return replayed_count, len(dead_letter_ids) - replayed_count


def drop_dead_letters(dead_letters: QuerySet[DeadLetter], actor: str) -> int:
    dead_letter_ids = list(dead_letters.values_list("pk", flat=True))
    dropped_count = 0
    for start in range(0, len(dead_letter_ids), BATCH_SIZE):
        batch_ids = dead_letter_ids[start : start + BATCH_SIZE]
        with journal.write_transaction():
            batch_count, _ = DeadLetter.objects.filter(pk__in=batch_ids).delete()
            reason = f"{batch_count}, starting at id {batch_ids[0]}"
            journal.record_entry(Topic.MESSAGE, "dead letters", "dropped", actor, reason)
        dropped_count += batch_count
    return dropped_count


@journal.write_transaction()
def acknowledge_timed_out_requests(requests: QuerySet[PendingRequest], actor: str) -> int:
    """Delete the timed-out `requests` that an operator has reviewed, and return their number."""
    deleted_count, _ = requests.delete()
    journal.record_entry(Topic.MESSAGE, "requests", "picked_up", actor, str(deleted_count))
    return deleted_count


def _replay_batch(dead_letter_ids: list[int], snapshot: SubscriptionSnapshot, actor: str) -> int:
    max_backlog = snapshot.settings.messages.max_backlog
    dead_letters = DeadLetter.objects.filter(pk__in=dead_letter_ids).exclude(message__expires_at__lte=time.time())
    dead_letters = dead_letters.select_related("message").defer("message__payload", "message__path", "detail")
    targets = {dead_letter: _find_replay_targets(dead_letter, snapshot) for dead_letter in dead_letters}
    queues = LockedQueues(chain.from_iterable(targets.values()), time.time)
    replayed_ids = []
    for dead_letter, subscriptions in targets.items():
        target_queues = [queues[subscription.pk] for subscription in subscriptions]
        if target_queues and all(queue.backlog < max_backlog for queue in target_queues):
            message = dead_letter.message
            for queue in target_queues:
                queue.enqueue_message(message.pk, message.key, message.sequence, dead_letter.size, message.expires_at)
            replayed_ids.append(dead_letter.pk)
    queues.save_changes()
    if replayed_ids:
        DeadLetter.objects.filter(pk__in=replayed_ids).delete()
        reason = f"{len(replayed_ids)}, starting at id {replayed_ids[0]}"
        journal.record_entry(Topic.MESSAGE, "dead letters", "replayed", actor, reason)
    return len(replayed_ids)


def _find_replay_targets(dead_letter: DeadLetter, snapshot: SubscriptionSnapshot) -> list[Subscription]:
    topic = dead_letter.message.topic
    if dead_letter.subscription_id is None:
        return snapshot.match_topic(topic)
    subscription = snapshot.active_by_id.get(dead_letter.subscription_id)
    return [subscription] if subscription and not snapshot.grants.is_denied(subscription.owner, [topic]) else []
