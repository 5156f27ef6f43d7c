"""Sends each kind of soak request, and records its outcome in the event log."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import aiohttp

from agent_reach import Client, Context, ReachError
from agent_reach.client import REQUEST_TIMEOUT_SECONDS
from agent_reach.messaging.publisher import ATTEMPT_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS
from agent_reach.relay_client import TIMEOUT_MARGIN_SECONDS
from benchmarks.soak.event_log import CallRecord, EventLog
from benchmarks.soak.fixtures import DEADLINE_SECONDS, STREAM_EVENT_COUNT, TOPIC
from benchmarks.soak.protocol_clients import call_over_a2a, call_over_mcp

CLIENT_TIMEOUT_SECONDS = DEADLINE_SECONDS + TIMEOUT_MARGIN_SECONDS
DATABASE_TIMEOUT_SECONDS = 5  # a relay reports a database outage within this time
GROUP_COUNT = 8  # of ordering keys, and of contexts


class RequestSpec(NamedTuple):
    """A request to send. `seconds` and `fails` tell the agent how long to take and whether to fail."""

    kind: str
    sequence_number: int
    relays: tuple[str, ...]
    seconds: float
    fails: bool

    @property
    def id(self) -> str:
        return f"{self.kind}-{self.sequence_number}"

    @property
    def payload(self) -> dict[str, Any]:
        return {"id": self.id, "seconds": self.seconds, "fails": self.fails}


class RequestSender:
    def __init__(
        self, urls: Mapping[str, str], api_key: str, event_log: EventLog, session: aiohttp.ClientSession
    ) -> None:
        self._urls, self._api_key, self._event_log, self._session = urls, api_key, event_log, session
        self._ordering_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def send_request(self, spec: RequestSpec) -> None:
        senders_by_kind: dict[str, Callable[[RequestSpec], Awaitable[None]]] = {
            "once": self._send_with_idempotency_key,
            "stream": self._read_stream,
            "tool": self._call_tool,
            "mcp": self._send_protocol_call,
            "a2a": self._send_protocol_call,
            "message": self._publish_message,
            "append": self._append_to_context,
        }
        await senders_by_kind.get(spec.kind, self._send_call)(spec)

    async def _send_call(self, spec: RequestSpec) -> None:
        """Send a call.

        If it is idempotent, the client retries it when a relay dies, and the relay when an agent dies.
        """
        with self._record_call(spec) as call:
            result = await self._create_client(spec).areach(
                spec.kind, spec.payload, idempotent=spec.kind == "idempotent" or None
            )
            call.execution_id = result["run"]

    async def _send_with_idempotency_key(self, spec: RequestSpec) -> None:
        """Send one Idempotency-Key to every relay concurrently, then retry until there is a final result."""

        async def send_attempt(spec: RequestSpec) -> str:
            with self._record_call(spec) as call:
                call.execution_id = (
                    await self._create_client(spec).areach("plain", spec.payload, idempotency_key=spec.id)
                )["run"]
            return call.code

        await asyncio.gather(*(send_attempt(spec._replace(relays=(relay,))) for relay in self._urls))
        for backoff_seconds in (1, 2, 4, 8):
            if await send_attempt(spec) not in ("unavailable", "in_progress"):
                return
            await asyncio.sleep(backoff_seconds)

    async def _read_stream(self, spec: RequestSpec) -> None:
        with self._record_call(spec) as call:
            event_numbers, last_event_at = [], 0.0
            try:
                async for event in self._create_client(spec).astream("stream", spec.payload):
                    call.max_idle_seconds = (
                        max(call.max_idle_seconds, time.monotonic() - last_event_at) if last_event_at else 0
                    )
                    last_event_at = time.monotonic()
                    call.responded_at, call.execution_id = call.responded_at or last_event_at, event["run"]
                    event_numbers.append(event["number"])
            finally:
                call.max_idle_seconds = (
                    max(call.max_idle_seconds, time.monotonic() - last_event_at) if last_event_at else 0
                )
            if event_numbers != list(range(STREAM_EVENT_COUNT)):
                raise ValueError(f"a stream completed with the events {event_numbers}")

    async def _call_tool(self, spec: RequestSpec) -> None:
        with self._record_call(spec) as call:
            result = await self._create_client(spec).acall_tool("tool", spec.payload)
            call.execution_id = result["run"]

    async def _send_protocol_call(self, spec: RequestSpec) -> None:
        send_call, spec = call_over_mcp if spec.kind == "mcp" else call_over_a2a, spec._replace(relays=spec.relays[:1])
        with self._record_call(spec) as call:
            call.execution_id = (await send_call(self._session, self._join_relay_urls(spec), "plain", spec.payload))[
                "run"
            ]

    async def _publish_message(self, spec: RequestSpec) -> None:
        """Publish a message.

        Messages with one ordering key are published sequentially, so that their order is defined.
        """
        ordering_key = f"key-{spec.sequence_number % GROUP_COUNT}"
        last_attempt_seconds = len(spec.relays) * ATTEMPT_TIMEOUT_SECONDS + TIMEOUT_MARGIN_SECONDS
        async with self._ordering_locks[ordering_key]:
            with self._record_call(
                spec,
                TOTAL_TIMEOUT_SECONDS + last_attempt_seconds,
                TOTAL_TIMEOUT_SECONDS + last_attempt_seconds,
                ordering_key,
            ) as call:
                await self._create_client(spec).apublish(TOPIC, spec.payload, id=call.id, key=ordering_key)

    async def _append_to_context(self, spec: RequestSpec) -> None:
        context = Context(
            f"context-{spec.sequence_number % GROUP_COUNT}", relay_url=self._join_relay_urls(spec), key=self._api_key
        )
        with self._record_call(
            spec,
            len(spec.relays) * DATABASE_TIMEOUT_SECONDS,
            REQUEST_TIMEOUT_SECONDS + TIMEOUT_MARGIN_SECONDS,
            context.id,
        ) as call:
            await context.aappend({"role": "user", "content": call.id})

    def _join_relay_urls(self, spec: RequestSpec) -> str:
        return ",".join(self._urls[relay] for relay in spec.relays)

    def _create_client(self, spec: RequestSpec) -> Client:
        return Client(self._join_relay_urls(spec), self._api_key, timeout_ms=1000 * DEADLINE_SECONDS)

    @contextmanager
    def _record_call(
        self,
        spec: RequestSpec,
        deadline_seconds: float = DEADLINE_SECONDS,
        client_timeout_seconds: float = CLIENT_TIMEOUT_SECONDS,
        group: str = "",
    ) -> Iterator[CallRecord]:
        call = CallRecord(
            spec.kind,
            spec.id,
            spec.relays,
            deadline_seconds,
            client_timeout_seconds,
            spec.fails or spec.seconds > deadline_seconds,
            group,
        )
        self._event_log.calls.append(call)
        try:
            yield call
        except ReachError as error:
            call.code, call.delivered = error.code, error.delivered
        except Exception as error:
            call.code = f"malformed: {error!r}"
        else:
            call.code, call.delivered = "ok", "yes"
        call.ended_at = time.monotonic()
        call.responded_at = call.responded_at or call.ended_at
