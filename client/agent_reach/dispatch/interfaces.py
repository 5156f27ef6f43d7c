"""The collaborators that a dispatcher injects into the state machine and its driver. `Transport` is in pool.py."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from msgspec import Struct

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.pool import Channel, Host, Pool, PoolMember

CallT_contra = TypeVar("CallT_contra", bound=BaseCall, contravariant=True)


class RouteSource(Protocol[CallT_contra]):
    """The current routing configuration."""

    def get_channels(self, pool: Pool) -> Sequence[Channel]:
        """Return the channels of `pool`, highest priority first."""

    def get_pool(self, name: str) -> Pool | None: ...

    def validate_for_fallback(self, call: CallT_contra, pool: Pool) -> str | None:
        """Set `call.schema_version` for the fallback `pool`. Return the error text if `call` is invalid there."""

    def get_unapproved_agent_ids(self, pool: Pool) -> Iterable[str]:
        """Return the endpoints that will join `pool` if an operator approves them."""


class Observer(Protocol[CallT_contra]):
    """Receives the events to store or report. Its methods must not block."""

    def record_attempt(self, call: CallT_contra, attempt: Attempt) -> None:
        """Record an attempt that has ended. One that lost to a hedge can end after its call."""

    def record_breaker_transition(self, host: Host, channel_type: str, status: BreakerStatus) -> None: ...


class RefusalError(Exception):
    """An `Admission` or `AffinityStore` refused an attempt. `error` is for the caller, if that ends the call."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Permit(Protocol):
    """Capacity for one attempt at `member`. Call either `commit` and later `release`, or `rollback`."""

    @property
    def member(self) -> PoolMember: ...

    def commit(self) -> None: ...

    def release(self) -> None: ...

    def rollback(self) -> None: ...


class PermitRequest(Struct):
    """Asks for a permit at the first of `members` to have capacity, and on `channel`."""

    pool: Pool
    channel: Channel
    members: list[PoolMember]
    may_queue: bool  # False if another endpoint should be tried instead of waiting for this one
    # Takes the current time, and returns the eligible members with their state. A wait ends if the result changes.
    snapshot_members: Callable[[float], dict[PoolMember, object]]


class CapacitySource(Protocol[CallT_contra]):
    """The part of `Admission` that the state machine calls itself."""

    def has_capacity(self, call: CallT_contra, member: PoolMember, now: float) -> bool:
        """Return whether the limits of `member` probably have a permit for `call`."""


class Admission(CapacitySource[CallT_contra], Protocol):
    """Enforces the concurrency and rate limits of endpoints and channels."""

    async def acquire_permit(self, call: CallT_contra, request: PermitRequest) -> Permit | None:
        """Return a permit, or None if selection must be repeated. Raise RefusalError if `call` cannot be queued."""


class AffinityStore(Protocol[CallT_contra]):
    """Maps each session to its endpoint. Its methods may raise RefusalError."""

    async def get_agent_id(self, call: CallT_contra, pool: Pool) -> str | None:
        """Return the endpoint of the session of `call`, or None if the session is new."""

    async def assign_agent_id(
        self, call: CallT_contra, pool: Pool, expected_agent_id: str | None, agent_id: str
    ) -> str | None:
        """Assign the session to `agent_id` if it is still on `expected_agent_id`. Return its resulting endpoint."""
