"""Publishes a message. The relay deduplicates by message ID, so a publish is retried until it is committed."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from hashlib import sha256
from typing import Any, NamedTuple, TypedDict

import msgspec

from agent_reach import call_context
from agent_reach.concurrency.backoff import generate_backoff_delays
from agent_reach.concurrency.sync_bridge import run_callback, sleep
from agent_reach.errors import ReachError, ReachTimeout, Unavailable
from agent_reach.outbound_call import encode_payload
from agent_reach.relay_client import RelayClient, RelayRequest, estimate_upload_seconds, merge_delivery_status

TOTAL_TIMEOUT_SECONDS = 30
ATTEMPT_TIMEOUT_SECONDS = 8


class MessageOptions(TypedDict, total=False):
    id: str | None
    key: str | None
    sequence: int | None
    reply_to: str | None


class RequestOptions(MessageOptions, total=False):
    timeout_ms: int
    on_timeout: Callable[[ReachTimeout], Any] | None


class MessageContext(NamedTuple):
    """The message being handled, and how many messages its handler has published per topic and ordering key."""

    id: str
    origin: dict[str, str]
    subscription: str
    publish_counts: Counter[tuple[Any, ...]]

    def derive_message_id(self, topic: str, ordering_key: str | None) -> str:
        """Return the ID of the handler's next message to `topic` with `ordering_key`, which is the same in a rerun."""
        counter_key = topic, ordering_key
        self.publish_counts[counter_key] += 1
        # Do not change this format: a rerun may use another release of the library.
        identity = (self.id, self.origin, self.subscription), counter_key, self.publish_counts[counter_key]
        return sha256(repr(identity).encode()).hexdigest()[:32]


current_message_var: ContextVar[MessageContext | None] = ContextVar("agent_reach_message", default=None)


class PublishOperation:
    """One publish or request. In a message handler the default ID is deterministic, so a rerun adds no duplicate."""

    def __init__(self, relay_client: RelayClient, topic: str, payload: Any, options: dict[str, Any]) -> None:
        self._relay_client, self._on_timeout = relay_client, options.pop("on_timeout", None)
        self._body_fields = {"topic": topic, "payload": msgspec.Raw(encode_payload(payload)), **options}
        call, parent = call_context.current_call_var.get(), current_message_var.get()
        self._headers = {
            name: value
            for name, value in (call.build_propagation_headers() if call else {}).items()
            if name == "traceparent"
        }
        if parent:
            # A rerun of the handler may produce a different payload. `keep_first` makes the relay keep the original.
            self._body_fields = {
                "parent": parent.id,
                "origin": parent.origin,
                "keep_first": options.get("id") is None,
            } | self._body_fields
            default_id = parent.derive_message_id(topic, options.get("key"))
        else:
            default_id = os.urandom(16).hex()
        self.id: str = default_id if options.get("id") is None else options["id"]
        self._body_fields["id"] = self.id

    async def publish_message(self, *, blocking: bool) -> str:
        await self._post_with_retry(TOTAL_TIMEOUT_SECONDS, expects_reply=False, blocking=blocking)
        return self.id

    async def request_reply(self, *, blocking: bool) -> Any:
        timeout_ms = self._body_fields.get("timeout_ms")
        timeout_seconds = timeout_ms / 1000 if isinstance(timeout_ms, int) else TOTAL_TIMEOUT_SECONDS
        try:
            reply = await self._post_with_retry(timeout_seconds, expects_reply=True, blocking=blocking)
        except ReachTimeout as error:
            if not self._on_timeout:
                raise
            return await run_callback(self._on_timeout, error, blocking=blocking)
        return reply["payload"]

    async def _post_with_retry(self, timeout_seconds: float, *, expects_reply: bool, blocking: bool) -> Any:
        path = "/api/requests" if expects_reply else "/api/messages"
        deadline = time.monotonic() + timeout_seconds
        failures: list[ReachError] = []
        backoff_delays = generate_backoff_delays()
        while True:
            backoff_seconds = next(backoff_delays)
            remaining_seconds = deadline - time.monotonic()
            body = msgspec.json.encode(self._body_fields, enc_hook=str)
            upload_seconds = 0 if expects_reply else estimate_upload_seconds(body)  # a request has its own deadline
            attempt_timeout_seconds = remaining_seconds if expects_reply else ATTEMPT_TIMEOUT_SECONDS + upload_seconds
            request = RelayRequest("POST", path, body, attempt_timeout_seconds, self._headers, is_idempotent=True)
            try:
                return await self._relay_client.request_json(request, blocking=blocking)
            except ReachError as error:
                merge_delivery_status(error, failures)
                failures = [error]
                if not isinstance(error, Unavailable | ReachTimeout):
                    raise
                is_past_deadline = time.monotonic() + backoff_seconds >= deadline + upload_seconds
                if is_past_deadline or (expects_reply and isinstance(error, ReachTimeout)):
                    error.add_note(f"A retry with id={self.id!r} is safe, because the relay deduplicates by ID.")
                    if expects_reply and isinstance(error, Unavailable):
                        detail = f"No reply within timeout_ms={round(timeout_seconds * 1000)}. {error}"
                        raise ReachTimeout(detail, "timeout", "unknown") from error
                    raise
            await sleep(backoff_seconds, blocking=blocking)
            if expects_reply:
                self._body_fields["timeout_ms"] = max(1, int((deadline - time.monotonic()) * 1000))
