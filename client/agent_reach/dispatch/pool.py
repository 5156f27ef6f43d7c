"""Pools, their members and hosts: configuration as plain values, combined with one dispatcher's runtime state."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from math import inf
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.circuit_breaker import BreakerStatus, CircuitBreaker
from agent_reach.dispatch.host_stats import HostStats
from agent_reach.dispatch.retry_budget import RetryBudget
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason
from agent_reach.wire.policy import Policy
from agent_reach.wire.types import Priority

if TYPE_CHECKING:  # a client that validates no schema does not load jsonschema
    from agent_reach.json_schema.validator import CompiledSchema


class Channel(Protocol):
    """The routing settings of a channel."""

    @property
    def type(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def timeout_ms(self) -> int | None: ...

    @property
    def retries(self) -> int | None: ...

    @property
    def is_limited(self) -> bool: ...


class ChannelConfig(Struct, frozen=True):
    """A `Channel` for a dispatcher that has no relay.yaml."""

    type: str
    name: str
    timeout_ms: int | None = None
    retries: int | None = None
    is_limited: bool = False


class EndpointInfo(Struct, frozen=True):
    """A snapshot of an endpoint's registration, operator settings and health."""

    agent_id: str
    supported_channels: tuple[str, ...] = ("http",)
    primary_channel: str = "http"
    protocol: str = "http"
    url: str = ""
    weight: int = 1
    metadata: dict[str, Any] = {}
    max_concurrency: int | None = None
    rate_per_second: float | None = None
    drained: bool = False
    leaving: bool = False
    health: str = "unknown"  # or "healthy", or "unreachable"
    has_health_check: bool = False
    is_token_unreadable: bool = False
    breaker_statuses: dict[str, BreakerStatus] = {}  # as last stored, by channel type
    row_id: int = 0  # changes if the endpoint is purged and its agent_id reused
    key_id: int = 0  # the API key of its latest registration
    registered_at: float = 0.0  # Unix time

    def get_breaker_states(self, unix_time: float) -> dict[str, str]:
        """Return each stored breaker's state. An open one is `half_open` once its probe is due, even with no call."""
        return {
            channel_type: "half_open" if 0 < status.probe_at <= unix_time else status.state
            for channel_type, status in self.breaker_statuses.items()
        }


class HealthPriority(IntEnum):
    """A call uses a higher value only if no endpoint with a lower value is eligible."""

    READY = 0
    UNCHECKED = 1  # it has a health check, but has not passed it yet
    UNREACHABLE = 2  # still used as a last resort, since a busy agent can fail health checks


@cache
def _intern_channel_set(channels: frozenset[str]) -> frozenset[str]:
    """Return one shared object for equal sets. With thousands of endpoints, separate sets cause CPU cache misses."""
    return channels


class Host:
    """The runtime state of an endpoint, shared by all its pools."""

    def __init__(self, endpoint: EndpointInfo) -> None:
        self.agent_id = endpoint.agent_id
        self.token: str | None = None
        self.secrets: tuple[Any, ...] = ()  # to redact from everything that the endpoint returns
        self.breakers: defaultdict[str, CircuitBreaker] = defaultdict(CircuitBreaker)  # by channel type
        self.throttled_until = 0.0
        self.in_flight = 0
        self.responded_at = self.busy_since = 0.0
        self.members: dict[str, PoolMember] = {}  # by capability
        self.pending_tags: list[str] = []
        self.update_endpoint(endpoint)

    def update_endpoint(self, endpoint: EndpointInfo) -> None:
        self.endpoint = endpoint
        self.channels = _intern_channel_set(frozenset(endpoint.supported_channels))
        self.is_limited = bool(endpoint.max_concurrency or endpoint.rate_per_second)
        self.health_priority = _get_health_priority(endpoint)
        self.unavailable_reason = _get_unavailable_reason(endpoint)  # if set, the host accepts no new calls
        for channel_type, status in endpoint.breaker_statuses.items():
            breaker = self.breakers[channel_type]
            if status.is_after(breaker.status) and status.state == "closed":  # closed by an operator or another relay
                for member in self.members.values():
                    member.outlier_detector.reset_score()
            breaker.adopt_status(status)

    @property
    def is_draining(self) -> bool:
        return self.endpoint.drained or self.endpoint.leaving


def _get_health_priority(endpoint: EndpointInfo) -> HealthPriority:
    if endpoint.health == "unreachable":
        return HealthPriority.UNREACHABLE
    if endpoint.health == "unknown" and endpoint.has_health_check:
        return HealthPriority.UNCHECKED
    return HealthPriority.READY


def _get_unavailable_reason(endpoint: EndpointInfo) -> SkipReason | None:
    if endpoint.drained:
        return SkipReason(SkipCode.DRAINED)
    if endpoint.leaving:
        return SkipReason(SkipCode.LEAVING)
    return SkipReason(SkipCode.TOKEN_UNREADABLE) if endpoint.is_token_unreadable else None


class Transport(Protocol):
    """The code that sends attempts over one channel in one protocol."""

    async def send(self, call: Any, member: "PoolMember", attempt: Attempt) -> None:
        """Send `call` to `member`, and record the outcome in `attempt`. A failure is an outcome, not an exception.

        `call` is the dispatcher's own subclass of `BaseCall`. Call `attempt.mark_sent()` before writing the first byte,
        since this coroutine can be cancelled at any await.
        """


class PoolMember(HostStats):
    """A host's membership in one pool."""

    def __init__(self, host: Host, transports: Mapping[str, Transport], *, needs_slow_start: bool = False) -> None:
        super().__init__(host.endpoint.weight)
        self.host = host
        self.transports = transports  # by channel type
        self.tag = ""  # the capability name that the endpoint registered, which may be an alias
        self.versions: frozenset[str] = frozenset()
        self.needs_slow_start = needs_slow_start  # the pool has served calls without this member

    def has_labels(self, labels: Mapping[str, Any]) -> bool:
        return labels.items() <= self.host.endpoint.metadata.items()


@dataclass(frozen=True, slots=True)
class VersionSchemas:
    """The payload and result schemas of one version of a capability."""

    payload: "CompiledSchema"
    result: "CompiledSchema | None"


class RequestValidator(Protocol):
    """Authorizes and validates the calls to a pool that is not a capability, such as a tool's."""

    @property
    def channel(self) -> Channel:
        """The pool's only channel."""

    def check_grant(self, call: Any) -> None:
        """Raise an error if the caller of `call` may not use the pool."""

    def validate_request(self, call: Any) -> None:
        """Raise an error if the payload of `call` is invalid."""


class ChannelLatency:
    """A pool's EWMA latency for each channel type, for the `fastest` strategy."""

    TTL_SECONDS = 60  # an expired value reads as 0, so the channel is tried again

    def __init__(self) -> None:
        self._ewma_by_channel: dict[str, tuple[float, float]] = {}

    def get_seconds(self, channel_type: str, now: float) -> float:
        seconds, updated_at = self._ewma_by_channel.get(channel_type, (0, -inf))
        return seconds if now - updated_at < self.TTL_SECONDS else 0

    def record_latency(self, channel_type: str, seconds: float, now: float) -> None:
        """Update the channel's EWMA latency. Pass `seconds=inf` for a failure."""
        previous_seconds = self.get_seconds(channel_type, now)
        self._ewma_by_channel[channel_type] = (
            (0.8 * previous_seconds + 0.2 * seconds if 0 < previous_seconds < inf else seconds),
            now,
        )


@dataclass(slots=True, eq=False)
class Pool:
    """A capability's configuration, and the endpoints that provide it."""

    name: str
    aliases: tuple[str, ...] = ()
    description: str = ""
    idempotent: bool = False
    default_version: str | None = None
    retired_versions: frozenset[str] = frozenset()
    policy: Policy = field(default_factory=Policy)
    overrides: frozenset[str] = frozenset()  # the dotted policy fields that the capability itself sets
    fallback: str | None = None
    schemas_by_version: dict[str, VersionSchemas] = field(default_factory=dict)
    members: dict[str, PoolMember] = field(default_factory=dict)  # by agent_id
    retry_budgets: defaultdict[Priority, RetryBudget] = field(default_factory=lambda: defaultdict(RetryBudget))
    channel_latency: ChannelLatency = field(default_factory=ChannelLatency)
    has_served_calls: bool = False
    validator: RequestValidator | None = None

    def get_deadline_ms(self, priority: str) -> int:
        priority_deadline_ms: int | None = getattr(self.policy.priorities, priority).deadline_ms
        return priority_deadline_ms or self.policy.timeout.deadline_ms

    def get_max_attempts(self, channel: Channel) -> int:
        """Return the capability's own `max_attempts`, else the channel's, else the relay-wide value."""
        if channel.retries is None or "max_attempts" in self.overrides:
            return self.policy.max_attempts
        return channel.retries + 1

    def get_base_timeout_seconds(self, channel: Channel, priority: str) -> float:
        channel_timeout_ms = None if "timeout.base_timeout_ms" in self.overrides else channel.timeout_ms
        priority_timeout_ms: int | None = getattr(self.policy.priorities, priority).base_timeout_ms
        return (priority_timeout_ms or channel_timeout_ms or self.policy.timeout.base_timeout_ms) / 1000

    def supports_version(self, member: PoolMember, version: str | None) -> bool:
        """Return whether `member` supports `version`. A member that lists none supports only `default_version`."""
        if member.versions:
            return version is None or version in member.versions
        return version is None or version == self.default_version

    def get_member_versions(self, member: PoolMember) -> frozenset[str]:
        default_versions = frozenset([self.default_version] if self.default_version else [])
        return (member.versions or default_versions) - self.retired_versions

    def get_supported_versions(self) -> list[str]:
        return sorted({version for member in self.members.values() for version in self.get_member_versions(member)})
