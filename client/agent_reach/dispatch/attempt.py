"""The record of one attempt, and whether it may have run."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from agent_reach.dispatch.outcome import NO_RESULT, Outcome
from agent_reach.wire.types import Delivered


class DeliveryTracker(Struct, eq=False, kw_only=True):
    """The only writer of `delivered`, which decides whether a call that is not idempotent may be sent again.

    An attempt can consist of several requests, such as a retry with a new OAuth token, or the polls of a task.
    """

    _delivered: Delivered = "no"
    _delivered_before_request: Delivered = "no"

    @property
    def delivered(self) -> Delivered:
        return self._delivered

    def mark_sent(self) -> None:
        """Record that the call may run. Call this before the first byte of a request can be written."""
        self._delivered_before_request = self._delivered
        if self._delivered == "no":
            self._delivered = "unknown"

    def mark_acknowledged(self) -> None:
        """Record that the endpoint itself responded, so it received the call."""
        self._delivered = "yes"

    def mark_declined(self) -> None:
        """Record that the latest request did not run. An earlier request of the attempt still counts."""
        self._delivered = self._delivered_before_request


class Attempt(DeliveryTracker, eq=False):
    """One try at one endpoint. The transport updates it in place, so it is accurate at any cancellation point."""

    # Set by the state machine.
    capability: str
    agent_id: str
    channel: str
    started_at: float
    span_id: str  # the parent span of the agent's nested calls
    candidate_count: int = 1  # how many endpoints the balancer chose from
    timeout_seconds: float | None = None  # after this, the attempt is slow and may be hedged
    secrets: tuple[Any, ...] = ()  # the endpoint's secrets, to redact from everything that it returns
    latency_seconds: float = 0.0  # until the attempt's end, or a stream's first event
    has_response: bool = False  # a valid result, or a stream's first event, has been recorded

    # Set by the driver for a stream. The transport calls it on the first event, and stops if it returns False.
    begin_stream: Callable[[], bool] | None = None

    # Set by the transport.
    outcome: Outcome = Outcome.ABANDONED
    reason: str = ""  # stored in the call log, so it must not quote a payload or result
    result: Raw = NO_RESULT
    native_response: Any = None  # the response in the caller's own protocol, instead of `result`
    caller_detail: str = ""  # returned to the caller, and never logged
    upstream_status: int | None = None
    upstream_body: Any = None
    retry_after_seconds: float | None = None
    idle_timeout_seconds: float = 0.0  # set if an idle timeout ended the attempt

    def mark_failed(self, outcome: Outcome, reason: str) -> None:
        self.outcome, self.reason = outcome, reason
