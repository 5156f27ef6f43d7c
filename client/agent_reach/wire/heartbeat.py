"""The heartbeat request and response.

Besides liveness, they carry the configuration and load reports of the in-process and Kafka channels. Field names are
part of the wire format, which released clients depend on.

A StrictStruct rejects unknown fields, so it can gain none that is sent to an earlier release. That covers the request
and `RouteConfig.breaker`. The other structs of the response can gain optional fields.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from agent_reach.dispatch.circuit_breaker import BreakerState, BreakerStatus
from agent_reach.wire.policy import CircuitBreakerConfig
from agent_reach.wire.types import Name, RegistrationStatus, StrictStruct, Tag, Version, make_pattern_constraint

MAX_CALLERS, MAX_HISTOGRAM_REPORTS, MAX_CALL_LOG_RECORDS, MAX_BREAKER_TRANSITIONS = 100, 2000, 200, 20

Sha256Digest = Annotated[str, make_pattern_constraint("[0-9a-f]{64}", "a SHA-256 in hexadecimal", 64)]
HexId = Annotated[str, make_pattern_constraint("[0-9a-f]{32}", "32 hexadecimal digits", 32)]
SpanId = Annotated[str, make_pattern_constraint("([0-9a-f]{16})?", "16 hexadecimal digits", 16)]
UnixTime = Annotated[float, Meta(ge=0, le=1e10, description="A Unix time, by the relay's clock")]
NonNegativeInt = Annotated[int, Meta(ge=0, le=1_000_000_000)]
LocalOutcome = Literal[
    "ok", "rejected", "abandoned", "error", "invalid_result", "timeout", "hurried", "invalid_payload"
]
SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]


class StatsKey(StrictStruct, frozen=True):
    """The labels by which in-process attempts are grouped.

    `ending` is the outcome. Its value `hurried` is a timeout whose deadline was too short to count against the
    endpoint.
    """

    caller: Sha256Digest  # of the caller's API key
    capability: Tag
    version: Version | None
    ending: LocalOutcome
    is_retry: bool
    is_last: bool  # the final attempt of its call


class HistogramReport(StrictStruct, frozen=True):
    """The latency histogram of the in-process attempts in one `series`, as counts by bucket index."""

    series: StatsKey
    buckets: dict[Annotated[int, Meta(ge=0, le=600)], Annotated[int, Meta(ge=1, le=10**12)]]


class CallLogRecord(StrictStruct, frozen=True):
    """One in-process attempt, for the call log."""

    series: StatsKey
    at: UnixTime
    seconds: Annotated[float, Meta(ge=0, le=1e7)]
    call_id: HexId
    trace_id: HexId
    parent_span: SpanId
    span: SpanId
    hops: NonNegativeInt
    idempotent: bool
    payload_sha256: Sha256Digest
    payload_bytes: NonNegativeInt


class LoadReport(StrictStruct, frozen=True):
    """The outcomes of in-process calls: histograms in `tallies`, and call log records in `notes`.

    A relay deduplicates reports by `id`.
    """

    id: HexId
    tallies: Annotated[list[HistogramReport], Meta(max_length=MAX_HISTOGRAM_REPORTS)]
    notes: Annotated[list[CallLogRecord], Meta(max_length=MAX_CALL_LOG_RECORDS)] = []


class BreakerTransition(StrictStruct, frozen=True):
    """A state transition of the in-process circuit breaker. `trial_at` is when an open breaker may be probed."""

    state: BreakerState
    reason: Annotated[str, Meta(max_length=200)]
    since: UnixTime
    trial_at: UnixTime


class Heartbeat(StrictStruct, frozen=True, omit_defaults=True):
    """A liveness report from an endpoint.

    `callers` are the SHA-256 digests of the API keys that may call in-process. `batch` is a load report, and `moves`
    are circuit breaker transitions. With `only_reports`, the heartbeat does not count as liveness; a forked child or a
    replaced process sets it.
    """

    instance_id: Name | None = None
    backlog: NonNegativeInt = 0
    leaving: bool = False
    only_reports: bool = False
    callers: Annotated[list[Sha256Digest], Meta(max_length=MAX_CALLERS)] = []
    routes_digest: Sha256Digest | None = None
    batch: LoadReport | None = None
    moves: Annotated[list[BreakerTransition], Meta(max_length=MAX_BREAKER_TRANSITIONS)] = []


class RouteConfig(Struct, omit_defaults=True):
    """The routing configuration of a capability that the endpoint may serve in-process."""

    capability: str
    aliases: list[str]
    tag: str
    idempotent: bool
    default_version: str | None
    versions: list[str]
    schemas: dict[str, tuple[Any, Any]]  # (payload, result) by version; empty with `schema_validation: warn`
    deadline_ms: dict[str, int]  # by priority
    base_timeout_ms: int
    max_attempts: int
    breaker: CircuitBreakerConfig
    sticky_session: bool
    is_relayed: bool  # at least one endpoint accepts this capability's calls from the relay
    # Release 0.1.0 does not send these, and ignores them.
    balancer: str | None = None
    retry_backoff: tuple[int, float] | None = None  # `base_ms` and `multiplier`


class CallerGrants(Struct):
    """The capabilities that an API key may call in-process, and whether a concurrency or rate limit applies."""

    name: str
    reaches: frozenset[str]
    is_limited: bool
    authorized: frozenset[str] | None = None  # `reaches` ignoring a drain, so in-flight calls can finish


class RouteSnapshot(Struct):
    """The configuration for in-process calls to the endpoint.

    `routes` is null if the heartbeat's `routes_digest` is current.
    """

    routes: list[RouteConfig] | None
    routes_digest: str
    channel: str  # the channel's name
    callers: dict[str, CallerGrants]
    weight: int
    breaker: BreakerStatus
    log_sample_rate: float


class KafkaBrokerConfig(Struct, frozen=True):
    """Connection settings for the Kafka broker."""

    servers: str
    tls: bool
    sasl_mechanism: SaslMechanism | None
    fetch_wait_ms: int


class KafkaEndpointConfig(Struct, frozen=True):
    """The endpoint's request topic and consumer group on the mq channel, and the secret that encrypts its calls."""

    broker: KafkaBrokerConfig
    topic: str
    group: str
    secret: bytes


class HeartbeatResponse(RegistrationStatus):
    """The registration status, the relay's Unix time, and the in-process and mq channel configuration."""

    now: float
    in_process: RouteSnapshot | None
    mq: KafkaEndpointConfig | None
