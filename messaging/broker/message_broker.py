"""Batches commands for group commit, and holds the pulls that wait for a message."""

import asyncio
import logging
import time
from collections import defaultdict
from functools import partial
from typing import TypeVar

from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.wire.messages import MAX_BATCH_SIZE, DeliveredMessage, PublishResponse
from messaging.broker.commands import AckCommand, Command, CommandBatch, CommitResult, PullCommand, ReleaseCommand
from messaging.broker.group_commit import GroupCommitter
from messaging.broker.peer_notifier import PeerNotifier
from messaging.broker.reply_waiter import ReplyWaiter
from messaging.models import SubscriptionAddress
from messaging.publishing.ingest import PublishCommand
from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS, DatabaseExecutor, DatabaseUnavailable
from reach_common.errors import Problem
from registry.auth.grants import ALL_GRANTS

T = TypeVar("T")

MAINTENANCE_INTERVAL_SECONDS = 0.5
SHUTDOWN_CHECK_INTERVAL_SECONDS = 1
DEFERRED_RETRY_DELAY_SECONDS = 0.05
MAX_QUEUED_COMMANDS = 10_000
MAX_BATCH_BYTES = 4 * 1024 * 1024

CommandFutures = dict[Command, asyncio.Future[None]]  # each future is resolved when its command is committed
PullFutures = dict[PullCommand, asyncio.Future[None]]  # each future is resolved when its pull has a result

logger = logging.getLogger(__name__)


class MessageBroker:
    """Queues commands on the event loop, and commits one batch at a time on a database thread."""

    def __init__(
        self,
        committer: GroupCommitter,
        reply_waiter: ReplyWaiter,
        peer_notifier: PeerNotifier,
        shutdown_event: asyncio.Event,
    ) -> None:
        self._committer = committer
        self._reply_waiter = reply_waiter
        self._peer_notifier = peer_notifier
        self._shutdown_event = shutdown_event
        self._queued_commands: CommandFutures = {}
        self._waiting_pulls: defaultdict[SubscriptionAddress, PullFutures] = defaultdict(dict)
        self._due_addresses: set[SubscriptionAddress] = set()
        self._wake_timers: dict[SubscriptionAddress, asyncio.TimerHandle] = {}
        self._is_committing = False
        self._tasks = BackgroundTasks()
        self._executor = DatabaseExecutor("messages")

    async def publish_messages(self, command: PublishCommand) -> list[PublishResponse]:
        await self._submit_command(command)
        return _unwrap_result(command.result)

    async def apply_ack_action(self, command: AckCommand) -> list[str]:
        """Execute `command` and return the receipts that are no longer valid."""
        await self._submit_command(command)
        return _unwrap_result(command.result)

    async def release_lease(self, command: ReleaseCommand) -> None:
        """End any waiting pull with `command.lease_id`, and requeue the deliveries of that lease."""
        waiting_pulls = self._waiting_pulls.get(command.address, {})
        for pull in [candidate for candidate in waiting_pulls if candidate.lease_id == command.lease_id]:
            pull.is_abandoned = True
            waiting_pulls.pop(pull).set_result(None)
        await self._submit_command(command)
        if command.result:
            raise command.result

    async def pull_messages(self, pull: PullCommand, timeout_seconds: float) -> list[DeliveredMessage]:
        """Lease messages for `pull`, waiting up to `timeout_seconds` for the first."""
        deadline = time.monotonic() + timeout_seconds
        waiting_pulls = self._waiting_pulls[pull.address]
        served_future = waiting_pulls[pull] = asyncio.get_running_loop().create_future()
        try:
            await self._submit_command(pull)
            while not (served_future.done() or self._shutdown_event.is_set()):
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    break
                await asyncio.wait([served_future], timeout=min(remaining_seconds, SHUTDOWN_CHECK_INTERVAL_SECONDS))
            return _unwrap_result(pull.result) if served_future.done() and not pull.is_abandoned else []
        except (asyncio.CancelledError, DatabaseUnavailable):
            if served_future.done():
                self._release_abandoned_pull(pull)
            raise
        finally:
            pull.is_abandoned = True
            waiting_pulls.pop(pull, None)
            if not waiting_pulls and self._waiting_pulls.get(pull.address) is waiting_pulls:
                del self._waiting_pulls[pull.address]

    async def run_maintenance(self) -> None:
        """Expire leases and requests, and poll for the messages that waiting pulls were not notified of."""
        maintain_and_poll = partial(self._committer.maintain_and_poll, list(self._waiting_pulls))
        self._wake_waiters(await self._executor.run_with_deadline(None, maintain_and_poll))

    async def wait_and_run_maintenance(self) -> None:
        await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
        await self.run_maintenance()

    async def listen_for_notifications(self) -> None:
        await self._peer_notifier.receive_notifications(self._wake_waiters)

    async def close(self) -> None:
        """Commit the queued commands, which may release leases, and stop. Call it when no request is in flight."""
        try:
            await self._tasks.wait_all()
        finally:
            await self._tasks.cancel_all()
            await self._peer_notifier.close()
            for timer in self._wake_timers.values():
                timer.cancel()

    async def _submit_command(self, command: Command) -> None:
        """Queue `command` and wait until its batch is committed."""
        if len(self._queued_commands) >= MAX_QUEUED_COMMANDS:
            detail = f"The relay already has {MAX_QUEUED_COMMANDS:,} messaging requests queued for the database."
            raise Problem("overloaded", f"{detail} Retry later.", retry_after_seconds=1)
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._enqueue_command(command, future)
        try:
            # Not `asyncio.wait_for`: on Python 3.11 it swallows a cancellation that arrives together with the result.
            async with asyncio.timeout(DATABASE_TIMEOUT_SECONDS):
                await future
        except (TimeoutError, DatabaseUnavailable):
            problem = DatabaseUnavailable()
            problem.delivered = "no" if command in self._queued_commands else "unknown"
            raise problem from None
        finally:
            self._queued_commands.pop(command, None)

    def _enqueue_command(self, command: Command, future: asyncio.Future[None]) -> None:
        self._queued_commands[command] = future
        self._ensure_commit_task()

    def _retry_deferred_command(self, command: Command, future: asyncio.Future[None]) -> None:
        if not future.done():
            self._enqueue_command(command, future)

    def _release_abandoned_pull(self, pull: PullCommand) -> None:
        """Queue the release of the messages that were leased to `pull`, without waiting for the result."""
        command = ReleaseCommand(pull.address, pull.lease_id, ALL_GRANTS.subscribes)  # internal: needs no grant
        unused_future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        unused_future.cancel()
        self._enqueue_command(command, unused_future)

    def _ensure_commit_task(self) -> None:
        if not self._is_committing:
            self._is_committing = True
            self._tasks.start(self._run_commit_loop())

    async def _run_commit_loop(self) -> None:
        try:
            while self._queued_commands or self._due_addresses:
                await self._commit_next_batch()
        finally:
            self._is_committing = False

    def _dequeue_commands(self) -> CommandFutures:
        """Remove and return the oldest queued commands, until they reach MAX_BATCH_SIZE or MAX_BATCH_BYTES."""
        futures: CommandFutures = {}
        item_count = payload_bytes = 0
        while self._queued_commands and item_count < MAX_BATCH_SIZE and payload_bytes < MAX_BATCH_BYTES:
            command = next(iter(self._queued_commands))
            futures[command] = self._queued_commands.pop(command)
            if isinstance(command, PublishCommand):
                item_count += len(command.messages)
                payload_bytes += sum(len(message.payload) for message in command.messages)
            else:
                item_count += 1
        return futures

    async def _commit_next_batch(self) -> None:
        futures = self._dequeue_commands()
        waiting_pulls = {address: list(pulls) for address, pulls in self._waiting_pulls.items()}
        batch = CommandBatch(list(futures), waiting_pulls, self._due_addresses)
        self._due_addresses = set()
        pulls = [pull for address_pulls in waiting_pulls.values() for pull in address_pulls]
        try:
            result = await self._executor.run_with_deadline(None, partial(self._committer.commit_batch, batch))
        except Exception as error:
            # Maintenance finds the due addresses again. Retrying them here would busy-loop on a persistent error.
            for pull in pulls:
                pull.result = []  # its leases were rolled back
            _fail_commands(futures, error)
            return
        for pull in pulls:
            if pull.result and pull.is_abandoned:
                self._release_abandoned_pull(pull)
            elif pull.result:
                self._waiting_pulls[pull.address].pop(pull).set_result(None)
        for command in result.deferred_commands:
            if not isinstance(command, PullCommand):  # a pull keeps waiting, and joins a later batch
                asyncio.get_running_loop().call_later(
                    DEFERRED_RETRY_DELAY_SECONDS, self._retry_deferred_command, command, futures.pop(command)
                )
        for future in futures.values():
            if not future.done():
                future.set_result(None)
        self._wake_waiters(result)
        self._peer_notifier.notify_peers(result)

    def _wake_waiters(self, result: CommitResult) -> None:
        """Schedule the waiting pulls of the subscriptions that are ready soon, and wake the answered requesters."""
        now, loop = time.time(), asyncio.get_running_loop()
        for address, ready_at in result.next_ready_at.items():
            if timer := self._wake_timers.pop(address, None):
                timer.cancel()
            if ready_at is None or not self._waiting_pulls.get(address):
                continue
            delay_seconds = max(0, ready_at - now)
            if delay_seconds < 2 * MAINTENANCE_INTERVAL_SECONDS:  # otherwise a later maintenance run sets the timer
                self._wake_timers[address] = loop.call_later(delay_seconds, self._wake_pulls, address)
        self._reply_waiter.wake_requesters(result.answered_request_ids)

    def _wake_pulls(self, address: SubscriptionAddress) -> None:
        self._wake_timers.pop(address, None)
        if self._waiting_pulls.get(address):
            self._due_addresses.add(address)
            self._ensure_commit_task()


def _fail_commands(futures: CommandFutures, error: Exception) -> None:
    """Raise `error` in the requests that wait for `futures`. If there are none to report it, log it."""
    awaited_futures = [future for future in futures.values() if not future.done()]
    for future in awaited_futures:
        future.set_exception(error)
    if not awaited_futures and not isinstance(error, DatabaseUnavailable):  # the executor logs outages
        logger.error("A messaging transaction failed and was rolled back", exc_info=error)


def _unwrap_result(result: list[T] | Problem) -> list[T]:
    if isinstance(result, Problem):
        raise result
    return result
