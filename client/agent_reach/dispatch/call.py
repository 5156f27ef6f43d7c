"""A call as the state machine sees it: the caller's frozen request, and the state of its dispatch."""

from typing import Any

from msgspec import Raw, Struct, field

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.pool import Pool, PoolMember
from agent_reach.dispatch.skip_reasons import SkipReason
from agent_reach.wire.types import Delivered, Priority


class CallRequest(Struct, frozen=True):
    """What a caller asked for, in any inbound protocol. It holds only serializable values."""

    caller_name: str
    capability: str
    payload: Raw
    trace_id: str
    trace_flags: str = "01"
    parent_span: str = ""
    timeout_ms: int | None = None
    parent_remaining_ms: int | None = None  # time left until the parent call's deadline
    hops: int = 0  # the number of ancestor calls
    schema_version: str | None = None
    priority: Priority = "normal"
    idempotent: bool | None = None
    session: str | None = None
    prefer: dict[str, Any] | None = None
    require: dict[str, Any] | None = None
    channels: list[str] | None = None
    strategy: str = "priority"
    stream: bool = False
    in_process_attempts: int = 0  # failed attempts in the caller's own process
    allow_fallback: bool = True  # False if only the requested capability may receive the payload
    pinned_agent_id: str | None = None  # the only eligible endpoint, since it holds the conversation
    is_continuation: bool = False  # of an existing task: skips schema validation, and is allowed during a drain
    is_control_request: bool = False  # reads or cancels a task: bypasses the breaker and balancer statistics


class CallState(Struct, eq=False):
    """The progress of a call. Only its `CallStateMachine` writes it."""

    pool: Pool | None = None  # the requested capability's pool, or the current fallback's
    visited_pools: dict[str, Pool] = {}  # by name, including `pool`
    subset: dict[str, PoolMember] | None = None  # if `pool` is large, the subset of its first selected member
    is_idempotent: bool = False  # the request's `idempotent`, or else that of `pool`
    has_session_affinity: bool = False
    attempts: list[Attempt] = []
    winner: Attempt | None = None  # the first attempt to return a result or an event
    skip_reasons: dict[str, SkipReason] = {}  # by agent_id
    is_retry_budget_exhausted: bool = False  # a retry or hedge was denied
    has_deadline_expired: bool = False

    @property
    def delivered(self) -> Delivered:
        """Whether any attempt may have run."""
        states = {attempt.delivered for attempt in self.attempts}
        return "yes" if "yes" in states else "unknown" if "unknown" in states else "no"


class BaseCall(Struct, eq=False):
    """A request and its state. Each dispatcher's subclass adds what its own transports need.

    Times are on the monotonic clock that supplies the state machine's `now`.
    """

    request: CallRequest
    started_at: float
    deadline: float = 0.0  # set by validation
    schema_version: str | None = None  # set by validation: the version that applies in the current pool
    queued_seconds: float = 0.0  # set by admission: the total wait at all limiters
    state: CallState = field(default_factory=CallState)
