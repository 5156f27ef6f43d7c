"""Group commit: one transaction executes the batch of commands that arrived since the previous one.

Waiting pulls join each batch, so a message is stored and leased in a single commit.
"""

import time
from itertools import chain

from django.db import OperationalError, transaction

from messaging import grants
from messaging.broker.commands import AckCommand, Command, CommandBatch, CommitResult, PullCommand, ReleaseCommand
from messaging.delivery import isolation
from messaging.delivery.queue import DeliveryQueue, LockedQueues
from messaging.models import Subscription, SubscriptionAddress
from messaging.publishing.ingest import PublishCommand, ingest_messages
from messaging.publishing.quotas import PublishedVolume, StorageQuotas
from messaging.sql import subscription_table
from messaging.subscription_cache import SubscriptionCache, SubscriptionSnapshot
from reach_common.db.raw_sql import set_lock_timeout
from reach_common.errors import Problem

SKIP_LOCKED_DURATION_SECONDS = 5
SQLSTATE_LOCK_NOT_AVAILABLE = "55P03"


class GroupCommitter:
    """Runs the broker's transactions. Its methods block, and must all be called from one thread."""

    def __init__(self) -> None:
        self._subscription_cache = SubscriptionCache()
        self._published_volume = PublishedVolume()
        self._quotas: StorageQuotas | None = None
        self._skip_locked_until = 0.0

    def commit_batch(self, batch: CommandBatch) -> CommitResult:
        """Execute `batch` in one transaction. After a lock timeout, retry and skip the locked subscriptions.

        A relay that stalls in a transaction holds its locks for some time, and must not block the other commands.
        """
        if time.monotonic() > self._skip_locked_until:
            try:
                return self._execute_batch(batch, skip_locked=False)
            except OperationalError as error:
                if getattr(error.__cause__, "sqlstate", "") != SQLSTATE_LOCK_NOT_AVAILABLE:
                    raise
                self._skip_locked_until = time.monotonic() + SKIP_LOCKED_DURATION_SECONDS
        return self._execute_batch(batch, skip_locked=True)

    def maintain_and_poll(self, waiting_addresses: list[SubscriptionAddress]) -> CommitResult:
        """Expire leases and requests, and find when each of `waiting_addresses` is next ready.

        This writes to the database only if a message is leased, has expired or was recently published.
        """
        next_ready_at = _maintain_subscriptions()
        self._published_volume.save_if_due()
        if waiting_addresses:
            snapshot = self._subscription_cache.get_snapshot()
            for address in waiting_addresses:
                subscription = snapshot.by_address.get(address)
                if subscription is None or subscription.pk not in snapshot.active_by_id:
                    next_ready_at[address] = 0  # forces a batch, which rejects its pulls
                elif address not in next_ready_at:
                    next_ready_at[address] = isolation.get_next_ready_at(subscription)
        return CommitResult(next_ready_at)

    @transaction.atomic
    def _execute_batch(self, batch: CommandBatch, *, skip_locked: bool) -> CommitResult:
        """Run the transaction. With `skip_locked`, defer each command that needs a subscription that is locked."""
        set_lock_timeout()
        snapshot = self._subscription_cache.get_snapshot()
        required_subscriptions = {command: _get_required_subscriptions(command, snapshot) for command in batch.commands}
        due_subscriptions = [
            snapshot.by_address[address] for address in batch.due_addresses if address in snapshot.by_address
        ]
        queues = LockedQueues(
            chain(due_subscriptions, *required_subscriptions.values()), time.time, skip_locked=skip_locked
        )
        queues_by_address = {queue.subscription.address: queue for queue in queues.values()}

        result = CommitResult()
        runnable_commands: list[Command] = []
        for command, subscriptions in required_subscriptions.items():
            has_all_locks = all(subscription.pk in queues for subscription in subscriptions)
            (runnable_commands if has_all_locks else result.deferred_commands).append(command)

        if publishes := [command for command in runnable_commands if isinstance(command, PublishCommand)]:
            result.answered_request_ids = ingest_messages(publishes, snapshot, self._get_quotas(snapshot), queues)
        # Acknowledgements come before releases, which would invalidate their receipts.
        for command in runnable_commands:
            if isinstance(command, AckCommand):
                command.result = _execute_ack(command, queues_by_address.get(command.address))
        for command in runnable_commands:
            if isinstance(command, ReleaseCommand):
                command.result = _execute_release(command, queues_by_address.get(command.address))
        _reject_pulls_of_missing_subscriptions(batch, snapshot)
        for address, queue in queues_by_address.items():
            _serve_pulls(queue, batch.waiting_pulls.get(address, []), snapshot)
        queues.save_changes()
        result.next_ready_at = _get_next_ready_times(queues)
        return result

    def _get_quotas(self, snapshot: SubscriptionSnapshot) -> StorageQuotas:
        """Return the quotas for `snapshot`. A new snapshot discards the cached usage."""
        if self._quotas is None or self._quotas.snapshot is not snapshot:
            self._quotas = StorageQuotas(snapshot, self._published_volume)
        return self._quotas


def _get_required_subscriptions(command: Command, snapshot: SubscriptionSnapshot) -> list[Subscription]:
    if isinstance(command, PublishCommand):
        topics = {message.topic for message in command.messages}
        return [subscription for topic in topics for subscription in snapshot.match_topic(topic)]
    subscription = snapshot.by_address.get(command.address)
    return [subscription] if subscription else []


def _execute_ack(command: AckCommand, queue: DeliveryQueue | None) -> list[str] | Problem:
    if queue is None:
        _, subscription_name = command.address
        return grants.build_not_found_problem(subscription_name)
    if problem := grants.find_grant_problem(queue.subscription.topics, command.subscribes_grant):
        return problem
    return queue.apply_ack_action(command.action, command.receipts, command.reason)


def _execute_release(command: ReleaseCommand, queue: DeliveryQueue | None) -> Problem | None:
    if queue is None:  # a deleted subscription has no leases
        return None
    if problem := grants.find_grant_problem(queue.subscription.topics, command.subscribes_grant):
        return problem
    queue.release_lease(command.lease_id)
    return None


def _reject_pulls_of_missing_subscriptions(batch: CommandBatch, snapshot: SubscriptionSnapshot) -> None:
    command_addresses = {command.address for command in batch.commands if not isinstance(command, PublishCommand)}
    for address in (batch.due_addresses | command_addresses) - snapshot.by_address.keys():
        _, subscription_name = address
        for pull in batch.waiting_pulls.get(address, ()):
            pull.result = grants.build_not_found_problem(subscription_name)


def _serve_pulls(queue: DeliveryQueue, pulls: list[PullCommand], snapshot: SubscriptionSnapshot) -> None:
    has_messages = queue.backlog > 0
    for pull in pulls:
        if pull.is_abandoned:
            continue
        subscribes_grant = pull.get_subscribes_grant()
        if problem := grants.find_grant_problem(queue.subscription.topics, subscribes_grant):
            pull.result = problem
        elif queue.subscription_id not in snapshot.active_by_id:  # the API key cache can lag behind the database
            pull.result = grants.build_suspended_problem(queue.subscription)
        elif has_messages:
            pull.result = queue.lease_messages(pull.max_count, pull.lease_id, subscribes_grant)
            has_messages = bool(pull.result)


def _maintain_subscriptions() -> dict[SubscriptionAddress, float | None]:
    """Expire leases and requests, and return when each affected subscription is next ready.

    A locked subscription is skipped: the relay that holds the lock maintains it.
    """
    if not (subscription_ids := subscription_table.find_subscriptions_to_maintain(time.time())):
        return {}
    with transaction.atomic():
        queues = LockedQueues(Subscription.objects.filter(pk__in=subscription_ids), time.time, skip_locked=True)
        for queue in queues.values():
            queue.expire_leases()
            queue.expire_requests()
        queues.save_changes()
        return _get_next_ready_times(queues)


def _get_next_ready_times(queues: LockedQueues) -> dict[SubscriptionAddress, float | None]:
    return {
        queue.subscription.address: isolation.get_next_ready_at(queue.subscription) if queue.backlog else None
        for queue in queues.values()
    }
