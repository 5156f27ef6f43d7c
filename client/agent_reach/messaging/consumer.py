"""Consumes a subscription: pulls messages up to its concurrency, renews their leases, and acks or nacks them."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from cachetools import FIFOCache

from agent_reach.call_context import Call
from agent_reach.concurrency.background_loop import get_background_loop
from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.concurrency.sync_bridge import wait_until
from agent_reach.errors import InvalidRequest, ReachError, ReachTimeout, Unavailable
from agent_reach.handlers.handler import Handler
from agent_reach.lifecycle import register_multiprocessing_finalizer
from agent_reach.messaging.message import Message, adapt_subscriber
from agent_reach.messaging.publisher import current_message_var
from agent_reach.relay_client import RelayClient, RelayRequest
from agent_reach.service_status import ServiceStatus
from agent_reach.wire.messages import MAX_BATCH_SIZE, DeliveredMessage, PullRequest, PullResponse, SubscriptionSpec

LONG_POLL_MS = 20_000
REQUEST_TIMEOUT_SECONDS = 8
RELEASE_TIMEOUT_SECONDS = 2
RETRY_DELAY_SECONDS = 0.5
EMPTY_PULL_DELAY_SECONDS = 0.05
REJECTION_BACKOFF_SECONDS = 10
FINAL_ACK_TIMEOUT_SECONDS = 10
MAX_DEDUPLICATION_ENTRIES = 100_000

logger = logging.getLogger("agent_reach")


class SubscriptionConsumer:
    """The BackgroundService of one subscription."""

    def __init__(
        self,
        relay_client: RelayClient,
        name: str,
        spec: SubscriptionSpec,
        function: Callable[[Message], Any],
        concurrency: int,
    ) -> None:
        self.name = name
        self.status = ServiceStatus(f"Subscription {name}", relay_client.urls)
        self.is_started = True
        self._relay_client, self._spec, self._concurrency = relay_client, spec, concurrency
        self._path = f"/api/subscriptions/{quote(name, safe='')}"
        handler_function = adapt_subscriber(function, name, relay_client)
        self._handler = Handler(handler_function, may_use_caller_loop=False, max_threads=concurrency)
        self._receipts: dict[str, str] = {}  # the latest receipt of each delivery that is not yet acked or nacked
        self._handler_tasks: dict[asyncio.Task[None], str] = {}  # with the delivery key of each
        self._handled_deliveries: FIFOCache[str, None] = FIFOCache(MAX_DEDUPLICATION_ENTRIES)
        self._pending_acks: dict[str, str] = {}  # each delivery's nack reason, or "" for an ack
        self._capacity_available, self._ack_queued = asyncio.Event(), asyncio.Event()
        self._loop_tasks = BackgroundTasks()
        self._pull_task: asyncio.Task[None] | None = None
        self._unconfirmed_lease: int | None = None  # the lease of a pull whose response has not arrived
        get_background_loop().start_task(self._start_loops())
        register_multiprocessing_finalizer()

    def copy_for_child_process(self) -> None:
        """Clear the message context and return None: a forked child does not inherit the subscription."""
        current_message_var.set(None)

    async def drain(self, excluded_call_id: str | None, *, accept_nested_calls: bool) -> None:
        """Stop pulling, and wait for the running handlers. The caller cancels this at its timeout."""
        await self._stop_pulling()
        await wait_until(
            lambda: self._handler.is_blocked_by_close or set(self._handler_tasks.values()) <= {excluded_call_id}
        )

    async def stop(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FINAL_ACK_TIMEOUT_SECONDS):
                await self._stop_pulling()  # the timeout may have interrupted it in `drain`
                await wait_until(lambda: not self._pending_acks)
        if self._handler_tasks:
            get_background_loop().start_task(self._stop_loops_after_handlers())
        else:
            await self._loop_tasks.cancel_all()

    async def _stop_pulling(self) -> None:
        if self._pull_task:
            self._pull_task.cancel()
            await asyncio.wait([self._pull_task])
            with suppress(ReachError):
                await self._release_unconfirmed_lease()

    async def _stop_loops_after_handlers(self) -> None:
        """Keep renewing and acknowledging for handlers that outlive `close`, so that no message runs twice."""
        while self._handler_tasks:
            await asyncio.wait(list(self._handler_tasks))
        with suppress(TimeoutError):
            await asyncio.wait_for(wait_until(lambda: not self._pending_acks), FINAL_ACK_TIMEOUT_SECONDS)
        await self._loop_tasks.cancel_all()

    async def _start_loops(self) -> None:
        self._pull_task = self._loop_tasks.start(self._run_pull_loop())
        self._loop_tasks.start(self._run_ack_loop())
        self._loop_tasks.start(self._run_lease_renewal_loop())

    async def _run_pull_loop(self) -> None:
        is_subscribed = False
        while True:
            try:
                if not is_subscribed:
                    await self._upsert_subscription()
                    is_subscribed = True
                    self.status.clear_rejection()
                    self.status.mark_ready()
                await self._pull_messages()
                self.status.reset_logged_messages()  # so that the next outage is logged
            except (Unavailable, ReachTimeout) as error:
                self.status.record_transient_error("relay", str(error))
                await asyncio.sleep(RETRY_DELAY_SECONDS)
            except ReachError as error:
                was_deleted = is_subscribed and error.code == "not_found"
                is_subscribed = False
                if not was_deleted:
                    self.status.log_once(f"The relay rejected subscription {self.name}: {error}")
                    self.status.mark_rejected(error)
                    await asyncio.sleep(REJECTION_BACKOFF_SECONDS)

    async def _pull_messages(self) -> None:
        """Wait until a handler is free, and long-poll for as many messages as there are free handlers."""
        while (capacity := self._concurrency - len(self._handler_tasks)) <= 0:
            self._capacity_available.clear()
            await self._capacity_available.wait()
        await self._release_unconfirmed_lease()
        self._unconfirmed_lease = 1 + secrets.randbelow(2**53)
        pull_request = PullRequest(self._unconfirmed_lease, min(capacity, MAX_BATCH_SIZE), LONG_POLL_MS)
        timeout_seconds = LONG_POLL_MS / 1000 + REQUEST_TIMEOUT_SECONDS
        response = await self._send_request("POST", "/pull", pull_request, timeout_seconds, PullResponse)
        self._unconfirmed_lease = None
        for message in response.messages:
            self._accept_delivery(message)
        if not response.messages:  # a relay that is shutting down responds immediately
            await asyncio.sleep(EMPTY_PULL_DELAY_SECONDS)

    async def _upsert_subscription(self) -> None:
        with suppress(InvalidRequest):  # the subscription does not exist yet
            previous_topics = (await self._send_request("GET", "", None))["topics"]
            if set(previous_topics) != set(self._spec.topics):
                self.status.log_once(
                    f"Subscription {self.name} had topics={previous_topics}, which are replaced by "
                    f"topics={self._spec.topics}. Pass name= to keep both subscriptions."
                )
        await self._send_request("PUT", "", self._spec)

    async def _release_unconfirmed_lease(self) -> None:
        """Release the messages of a pull whose response was lost. Otherwise each would wait for its lease to expire,
        and use up an attempt.
        """
        if self._unconfirmed_lease:
            await self._send_request("POST", "/release", {"lease": self._unconfirmed_lease}, RELEASE_TIMEOUT_SECONDS)
            self._unconfirmed_lease = None

    def _accept_delivery(self, message: DeliveredMessage) -> None:
        """Start the handler for `message`, unless it is a redelivery after a lost lease or acknowledgement."""
        delivery_key = f"{message.receipt.partition('.')[0]} {message.id}"
        is_known = delivery_key in self._receipts
        self._receipts[delivery_key] = message.receipt
        if delivery_key in self._handled_deliveries:
            self._queue_ack(delivery_key, "")
        elif not is_known or self._pending_acks.pop(delivery_key, None) is not None:
            task = asyncio.create_task(self._run_handler(delivery_key, message))
            self._handler_tasks[task] = delivery_key
            task.add_done_callback(self._on_handler_done)

    def _on_handler_done(self, task: asyncio.Task[None]) -> None:
        del self._handler_tasks[task]
        self._capacity_available.set()

    async def _run_handler(self, delivery_key: str, message: DeliveredMessage) -> None:
        call = Call.from_headers(
            {
                "reach-capability": message.topic,
                "reach-caller": message.publisher,
                "reach-call-id": delivery_key,
                "traceparent": message.traceparent,
            }
        )
        try:
            await self._handler.run_call(msgspec.json.encode(message), call, blocking=False)
        except Exception as error:
            logger.error("Handler failed: subscription=%s message_id=%s", self.name, message.id, exc_info=error)
            self._queue_ack(delivery_key, f"handler raised {type(error).__name__}"[:200])
        else:
            self._handled_deliveries[delivery_key] = None
            self._queue_ack(delivery_key, "")

    def _queue_ack(self, delivery_key: str, nack_reason: str) -> None:
        self._pending_acks[delivery_key] = nack_reason
        self._ack_queued.set()

    async def _run_ack_loop(self) -> None:
        while True:
            if not self._pending_acks:
                self._ack_queued.clear()
                await self._ack_queued.wait()
                continue
            nack_reason = next(iter(self._pending_acks.values()))
            batch = {key: self._receipts[key] for key, reason in self._pending_acks.items() if reason == nack_reason}
            batch = dict(list(batch.items())[:MAX_BATCH_SIZE])
            try:
                await self._send_request(
                    "POST",
                    "/nack" if nack_reason else "/ack",
                    {"receipts": list(batch.values()), "reason": nack_reason or None},
                )
            except (Unavailable, ReachTimeout):
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                continue
            except ReachError:  # the lease is lost, so the message will be redelivered to some consumer
                pass
            for delivery_key, receipt in batch.items():
                if self._receipts[delivery_key] == receipt:
                    del self._receipts[delivery_key], self._pending_acks[delivery_key]

    async def _run_lease_renewal_loop(self) -> None:
        """Renew the leases periodically. The request timeout leaves time to renew them at the next relay."""
        delay_seconds = interval_seconds = min(self._spec.lease_seconds / 4, 5)
        while True:
            await asyncio.sleep(delay_seconds)
            receipts, delay_seconds = list(self._receipts.values()), interval_seconds
            for offset in range(0, len(receipts), MAX_BATCH_SIZE):
                try:
                    await self._send_request(
                        "POST", "/extend", {"receipts": receipts[offset : offset + MAX_BATCH_SIZE]}, interval_seconds
                    )
                except ReachError as error:
                    delay_seconds = 0 if isinstance(error, ReachTimeout) else delay_seconds

    async def _send_request(
        self,
        method: str,
        path: str,
        body: Any,
        timeout_seconds: float = REQUEST_TIMEOUT_SECONDS,
        response_type: Any = Any,
    ) -> Any:
        body_json = b"" if body is None else msgspec.json.encode(body)
        request = RelayRequest(
            method, self._path + path, body_json, timeout_seconds, is_idempotent=True, margin_seconds=0
        )
        return await self._relay_client.request_json(request, response_type, blocking=False)
