"""Server-sent event responses."""

import asyncio
import time
from typing import Any

import msgspec

from agent_reach.wire.sse import encode_event
from reach_common.http.asgi import ApiRequest

KEEP_ALIVE_SECONDS = 10  # proxies close idle connections
SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class EventStream:
    """An SSE response. Headers are sent with the first event, so an earlier failure can still be a problem response."""

    def __init__(self, request: ApiRequest) -> None:
        self._request = request
        self._keep_alive_task: asyncio.Task[None] | None = None
        self._last_sent_at = 0.0

    @property
    def has_started(self) -> bool:
        return self._keep_alive_task is not None

    async def send_events(self, events: bytes, more_body: bool = True) -> None:
        """Send encoded `events`.

        Under backpressure, wait until the buffer drains or the write timeout closes the connection.
        """
        if self._keep_alive_task is None:
            self._keep_alive_task = asyncio.create_task(self._send_keep_alives())
            await self._request.send({"type": "http.response.start", "status": 200, "headers": SSE_HEADERS})
        self._last_sent_at = time.monotonic()
        await self._request.send({"type": "http.response.body", "body": events, "more_body": more_body})

    async def send_json(self, value: Any, event_name: str | None = None, more_body: bool = True) -> None:
        await self.send_events(encode_event(msgspec.json.encode(value), event_name), more_body)

    def close(self) -> None:
        if self._keep_alive_task:
            self._keep_alive_task.cancel()

    async def _send_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() - self._last_sent_at >= KEEP_ALIVE_SECONDS:
                await self.send_events(b": keep-alive\n\n")
