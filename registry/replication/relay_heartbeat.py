"""Maintains this relay's RelayInstance row, which reports that it is alive and how many calls it has queued."""

import secrets
import socket
import time

from django.db.models.functions import Now

from reach_common.db.executor import DatabaseExecutor
from registry.models import RelayInstance

HEARTBEAT_INTERVAL_SECONDS = 1.5


class RelayHeartbeat:
    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.name = socket.gethostname()
        self.redis_unavailable = False
        self.live_relay_count = 1  # as of the last heartbeat
        self._backlog: dict[str, int] = {}
        self._reported_at = self._connected_since = float("-inf")
        self._executor = DatabaseExecutor("relay-heartbeat")

    @property
    def is_peer_liveness_reliable(self) -> bool:
        """False just after a database outage, when every relay appears dead until its next heartbeat."""
        return self.connected_seconds > 2 * HEARTBEAT_INTERVAL_SECONDS

    @property
    def connected_seconds(self) -> float:
        """How long this relay has been writing heartbeats to the database without interruption."""
        now = time.monotonic()
        return now - self._connected_since if now - self._reported_at < 2 * HEARTBEAT_INTERVAL_SECONDS else 0

    async def send_heartbeat(self, backlog: dict[str, int]) -> None:
        """Write a heartbeat if HEARTBEAT_INTERVAL_SECONDS has elapsed or `backlog` has changed."""
        if backlog != self._backlog or time.monotonic() - self._reported_at >= HEARTBEAT_INTERVAL_SECONDS:
            live_relay_count = await self._executor.run_with_timeout(self._store_heartbeat, backlog)
            now = time.monotonic()
            if now - self._reported_at > 2 * HEARTBEAT_INTERVAL_SECONDS:
                self._connected_since = now
            self._backlog, self._reported_at = backlog, now
            self.live_relay_count = (
                live_relay_count if self.is_peer_liveness_reliable else max(live_relay_count, self.live_relay_count)
            )

    async def deregister_relay(self) -> None:
        await self._executor.run_with_timeout(RelayInstance.objects.filter(pk=self.id).delete)

    def _store_heartbeat(self, backlog: dict[str, int]) -> int:
        """Upsert this relay's row, and return the number of live relays."""
        values = {"seen_at": Now(), "backlog": backlog, "redis_unavailable": self.redis_unavailable}
        if not RelayInstance.objects.filter(pk=self.id).update(**values):
            RelayInstance.objects.create(pk=self.id, name=self.name, **values)
        return RelayInstance.filter_live().count()
