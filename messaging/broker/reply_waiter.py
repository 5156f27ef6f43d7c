"""Long polls for the replies to request messages."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from agent_reach.wire.messages import DeliveredMessage
from messaging.models import PendingRequest
from messaging.sql import message_table
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.errors import Problem

POLL_INTERVAL_SECONDS = 1  # bounds the delay if the notification from another relay is lost


class ReplyWaiter:
    def __init__(self, shutdown_event: asyncio.Event) -> None:
        self._shutdown_event = shutdown_event
        self._reply_events: defaultdict[int, set[asyncio.Event]] = defaultdict(set)  # by PendingRequest id
        self._executor = DatabaseExecutor("replies")

    async def wait_for_reply(self, pending_request_id: int, deadline: float) -> DeliveredMessage | None:
        """Return the reply to the request, or None at `deadline`, which is a `time.monotonic()` value."""
        reply_event = asyncio.Event()
        self._reply_events[pending_request_id].add(reply_event)
        try:
            while True:
                reply_event.clear()
                with suppress(DatabaseUnavailable):
                    if reply := await self._executor.run_with_timeout(_load_reply, pending_request_id):
                        return reply
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    return None
                if self._shutdown_event.is_set():
                    detail = "This relay is shutting down. Resend the request with the same `id` to continue waiting."
                    raise Problem("unavailable", detail, delivered="unknown", retry_after_seconds=1)
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(remaining_seconds, POLL_INTERVAL_SECONDS)):
                        await reply_event.wait()
        finally:
            self._reply_events[pending_request_id].discard(reply_event)
            if not self._reply_events[pending_request_id]:
                del self._reply_events[pending_request_id]

    def wake_requesters(self, pending_request_ids: Iterable[int]) -> None:
        for pending_request_id in pending_request_ids:
            for reply_event in self._reply_events.get(pending_request_id, ()):
                reply_event.set()


def _load_reply(pending_request_id: int) -> DeliveredMessage | None:
    reply_id = PendingRequest.objects.filter(pk=pending_request_id).values_list("reply_id", flat=True).first()
    return message_table.load_messages([reply_id])[reply_id] if reply_id else None
