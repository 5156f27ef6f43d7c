"""A call in the relay: the request and dispatch state, plus what the relay's transports and recorder need."""

import time
from collections.abc import Awaitable, Callable
from random import getrandbits
from typing import Any

from msgspec import Raw, field
from msgspec.structs import replace

from agent_reach.dispatch.call import BaseCall, CallRequest
from registry.auth.key_cache import Caller

SHORT_DEADLINE_SECONDS = 0.25
DATABASE_MARGIN_SECONDS = 0.02


class Call(BaseCall, eq=False, kw_only=True):
    """One call from any inbound protocol. Construct it with `create_call`. Times are `time.monotonic()` values."""

    caller: Caller
    id: str = field(default_factory=lambda: getrandbits(128).to_bytes(16).hex())
    event_sink: Callable[[bytes], Awaitable[None]] | None = None  # receives the complete SSE events of a stream
    native_request: Any = None  # the inbound protocol's request, for an endpoint that uses the same protocol
    prepared_request: Any = None  # set by the pool's RequestValidator
    blocking_limit: str = ""  # while the call is queued, the description of the limiter
    warnings: list[str] = []
    logged_warnings: list[str] = []  # warnings for the call log, without payload or result data

    def update_request(self, **changes: Any) -> None:
        """Replace `request` with a copy that has `changes`. Call it only before the call is dispatched."""
        self.request = replace(self.request, **changes)

    def enable_streaming(self, event_sink: Callable[[bytes], Awaitable[None]]) -> None:
        self.update_request(stream=True)
        self.event_sink = event_sink

    @property
    def capability(self) -> str:
        return self.request.capability

    @property
    def payload(self) -> Raw:
        return self.request.payload

    @property
    def trace_id(self) -> str:
        return self.request.trace_id

    @property
    def hops(self) -> int:
        return self.request.hops

    @property
    def has_short_deadline(self) -> bool:
        """Whether the deadline is too short for a timeout to indicate a database fault."""
        return self.deadline - self.started_at < SHORT_DEADLINE_SECONDS

    @property
    def database_deadline(self) -> float:
        """The deadline for the call's database operations.

        It is just before the call's deadline, so that a slow database is reported as `unavailable`. With a short
        deadline it is just after, so that the error is `timeout`.
        """
        return self.deadline + (DATABASE_MARGIN_SECONDS if self.has_short_deadline else -DATABASE_MARGIN_SECONDS)


def create_call(caller: Caller, capability: str, payload: Raw, trace_id: str, **options: Any) -> Call:
    """Return a call that starts now. `options` are further fields of `CallRequest`."""
    return Call(CallRequest(caller.name, capability, payload, trace_id, **options), time.monotonic(), caller=caller)
