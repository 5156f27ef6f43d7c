"""Best-effort notifications between processes, on the Channels layer.

Any notification may be lost, so subscribers must also poll.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from channels.layers import get_channel_layer

PUBLISH_TIMEOUT_SECONDS = 1
RESUBSCRIBE_INTERVAL_SECONDS = 5  # group membership expires, and is lost when Redis restarts

logger = logging.getLogger(__name__)

NotificationCallback = Callable[[dict[str, Any]], object]


class BestEffortPubSub:
    def __init__(self, group: str) -> None:
        self._group, self._channel_name = group, ""

    async def publish_notification(self, **fields: Any) -> None:
        with suppress(Exception):
            async with asyncio.timeout(PUBLISH_TIMEOUT_SECONDS):
                await get_channel_layer().group_send(self._group, {"type": "hint", **fields})

    async def receive_notifications(self, callback: NotificationCallback) -> None:
        """Pass each notification of the group to `callback`, until cancelled."""
        layer = get_channel_layer()
        # Reuse one channel name: channels-redis would buffer the messages of each abandoned name in this process.
        channel_name = self._channel_name = self._channel_name or await layer.new_channel()
        while True:
            try:
                async with asyncio.timeout(RESUBSCRIBE_INTERVAL_SECONDS):
                    await layer.group_add(self._group, channel_name)
                    while True:
                        self._invoke_callback(callback, await layer.receive(channel_name))
            except TimeoutError:
                continue
            except Exception:  # the layer is unavailable
                await asyncio.sleep(1)

    def _invoke_callback(self, callback: NotificationCallback, notification: dict[str, Any]) -> None:
        try:
            callback(notification)
        except Exception:
            logger.exception("The callback for a notification in group %s raised an exception", self._group)
