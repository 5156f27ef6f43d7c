"""The call that a handler is serving. Nested calls inherit its trace, deadline and hop count."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct

from agent_reach.concurrency import fork
from agent_reach.wire.types import TRACEPARENT_PATTERN


class Call(Struct, frozen=True):
    """An inbound call. `deadline` is a `time.monotonic` value. `id` is the same for every attempt of one call."""

    capability: str
    caller: str
    id: str
    schema_version: str | None
    deadline: float | None
    hops: int
    trace_id: str
    span: str
    trace_flags: str
    is_stream: bool = False

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "Call":
        """Parse a call from `headers`, which must have lowercase names or be case-insensitive."""
        timeout_ms, hops = (headers.get(name, "") for name in ("reach-timeout-ms", "reach-hops"))
        traceparent_match = TRACEPARENT_PATTERN.fullmatch(headers.get("traceparent", ""))
        trace_id, span_id, trace_flags = traceparent_match.groups() if traceparent_match else ("", "", "01")
        return cls(
            capability=headers.get("reach-capability", ""),
            caller=headers.get("reach-caller", ""),
            id=headers.get("reach-call-id", ""),
            schema_version=headers.get("reach-schema-version"),
            deadline=time.monotonic() + int(timeout_ms) / 1000 if timeout_ms.isdecimal() else None,
            hops=int(hops) if hops.isdecimal() else 0,
            trace_id=trace_id,
            span=span_id,
            trace_flags=trace_flags,
            is_stream="text/event-stream" in headers.get("accept", ""),
        )

    def build_propagation_headers(self) -> dict[str, str]:
        """Return the headers that pass this call's hop count, trace and remaining deadline to a nested call."""
        headers = {"Reach-Hops": str(self.hops)}
        if self.trace_id:
            headers["traceparent"] = f"00-{self.trace_id}-{self.span}-{self.trace_flags}"
        if self.deadline is not None:
            headers["Reach-Timeout-Ms"] = str(max(0, int((self.deadline - time.monotonic()) * 1000)))
        return headers


current_call_var: ContextVar[Call | None] = ContextVar("agent_reach_call", default=None)


@fork.register_reset_hook
def _clear_current_call() -> None:
    current_call_var.set(None)  # a worker process that is forked during a call outlives that call


def current_call() -> Call | None:
    """Return the call that the current handler is serving, or None outside a handler."""
    return current_call_var.get()


@contextmanager
def part_of(headers: Mapping[str, str]) -> Iterator[Call]:
    """Make calls inside the block inherit the trace, deadline and hop count in the request `headers`.

    Use it in an agent that runs its own HTTP server.
    """
    call = Call.from_headers({name.lower(): value for name, value in headers.items()})
    token = current_call_var.set(call)
    try:
        yield call
    finally:
        current_call_var.reset(token)
