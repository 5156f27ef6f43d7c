"""Notifies other relays of ready subscriptions and answered requests, through the channel layer.

A notification can be lost, so each relay also polls.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings

from agent_reach.concurrency.background_tasks import BackgroundTasks
from messaging.broker.commands import CommitResult
from messaging.models import SubscriptionAddress
from reach_common.notifications import BestEffortPubSub
from registry.replication.relay_heartbeat import RelayHeartbeat

SEND_INTERVAL_SECONDS = 0.005  # the commits within it share one notification


class PeerNotifier:
    def __init__(self, heartbeat: RelayHeartbeat, pubsub: BestEffortPubSub) -> None:
        self._heartbeat = heartbeat
        self._pubsub = pubsub
        self._unsent_addresses: set[SubscriptionAddress] = set()
        self._unsent_request_ids: set[int] = set()
        self._is_sending = False
        self._tasks = BackgroundTasks()

    def notify_peers(self, result: CommitResult) -> None:
        if self._heartbeat.live_relay_count <= 1:
            return
        now = time.time()
        self._unsent_addresses.update(
            address for address, ready_at in result.next_ready_at.items() if ready_at is not None and ready_at <= now
        )
        self._unsent_request_ids.update(result.answered_request_ids)
        if (self._unsent_addresses or self._unsent_request_ids) and not self._is_sending:
            self._is_sending = True
            self._tasks.start(self._send_notifications())

    async def receive_notifications(self, callback: Callable[[CommitResult], None]) -> None:
        """Pass the results of other relays to `callback`, until cancelled. The embedded deployment has no peers."""

        def handle_notification(notification: dict[str, Any]) -> None:
            if notification["relay"] != self._heartbeat.id:
                ready_addresses = [(owner, name) for owner, name in notification["ready"]]
                callback(CommitResult(dict.fromkeys(ready_addresses, 0), notification["answered"]))

        if not settings.PRODUCTION:
            await asyncio.Event().wait()
        await self._pubsub.receive_notifications(handle_notification)

    async def close(self) -> None:
        await self._tasks.cancel_all()

    async def _send_notifications(self) -> None:
        while self._unsent_addresses or self._unsent_request_ids:
            addresses, request_ids = list(self._unsent_addresses), list(self._unsent_request_ids)
            self._unsent_addresses.clear()
            self._unsent_request_ids.clear()
            await self._pubsub.publish_notification(relay=self._heartbeat.id, ready=addresses, answered=request_ids)
            await asyncio.sleep(SEND_INTERVAL_SECONDS)
        self._is_sending = False
