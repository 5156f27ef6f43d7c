"""Request, response and error types that callers, agents and the relay exchange, and their size limits."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100
MAX_HOPS = 16
MAX_DEADLINE_MS = 3_600_000
TRACEPARENT_PATTERN = re.compile(
    "(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-.*)?"
)


def make_pattern_constraint(pattern: str, description: str, max_length: int) -> Meta:
    """Return a string constraint. Validation errors show `description` instead of `pattern`."""
    # Python's `$` also matches before a final newline, and JSON Schema has no `\Z`.
    return Meta(pattern=f"^{pattern}$(?!\\n)", description=description, max_length=max_length)


Tag = Annotated[
    str, make_pattern_constraint("[a-z][a-z0-9]*(_[a-z0-9]+)*", "a lower_snake_case tag, such as web_search", 64)
]
Name = Annotated[
    str, make_pattern_constraint("[A-Za-z0-9][A-Za-z0-9._:@-]*", "a name of letters, digits and . _ : @ -", 128)
]
Version = Annotated[
    str, make_pattern_constraint("[A-Za-z0-9][A-Za-z0-9._+-]*", "a version of letters, digits and . _ + -", 32)
]
Token = Annotated[str, make_pattern_constraint("[!-~]+", "printable ASCII with no spaces", 4096)]
Url = Annotated[str, Meta(max_length=2000)]
Weight = Annotated[int, Meta(ge=1, le=1000)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]
Rate = Annotated[float, Meta(ge=0.001, le=1_000_000)]
Milliseconds = Annotated[int, Meta(ge=1, le=MAX_DEADLINE_MS)]

Tags = Annotated[list[Tag], Meta(max_length=100)]

ChannelType = Literal["http", "in_process", "mq"]
Delivered = Literal["no", "unknown", "yes"]
Priority = Literal["high", "normal", "low"]
Labels = Annotated[dict[str, Any], Meta(max_length=20, description='Metadata that an endpoint has, as {"dc": "a"}')]

HTTP_STATUS_BY_CODE = {
    "invalid_request": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "unknown_capability": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "capability_pending": 409,
    "schema_incompatible": 409,
    "in_progress": 409,
    "lease_lost": 409,
    "version_conflict": 409,
    "too_large": 413,
    "invalid_payload": 422,
    "rejected": 422,
    "idempotency_mismatch": 422,
    "budget_too_small": 422,
    "rate_limited": 429,
    "overloaded": 429,
    "quota_exceeded": 429,
    "headers_too_large": 431,
    "internal_error": 500,
    "upstream_error": 502,
    "invalid_result": 502,
    "no_endpoint": 503,
    "unavailable": 503,
    "timeout": 504,
    "too_many_hops": 508,
}


class StrictStruct(Struct, forbid_unknown_fields=True, frozen=True):
    """Base class for user input. An unknown field is an error, so a misspelling never falls back to a default."""


class AgentEndpoint(StrictStruct, frozen=True, omit_defaults=True):
    """An agent's description of itself. If `agent_id` is omitted, the library generates one per process."""

    agent_id: Name | None = None
    capabilities: Tags = []
    url: Url | None = None
    health_check_url: Url | None = None
    protocol: Literal["http", "a2a", "mcp"] = "http"
    supported_channels: Annotated[Sequence[ChannelType], Meta(min_length=1, max_length=3)] = ("http",)
    weight: Weight = 1
    metadata: dict[str, Any] = {}
    schema_versions: list[Version] | dict[Tag, list[Version]] = []
    max_concurrency: Count | None = None
    rate_per_second: Rate | None = None
    auth_token: Token | None = None
    instance_id: Name | None = None


class Registration(AgentEndpoint, frozen=True):
    """An agent's description of itself. Registering again replaces every field."""

    agent_id: Name


class RegistrationStatus(Struct):
    """An endpoint's pending and rejected capabilities, and its heartbeat interval."""

    agent_id: str
    pending_capabilities: list[str]
    rejected_capabilities: dict[str, str]
    heartbeat_seconds: float


class ReachRequest(StrictStruct, frozen=True, omit_defaults=True):
    capability: Tag
    payload: Raw
    timeout_ms: Milliseconds | None = None
    schema_version: Version | None = None
    strategy: Literal["priority", "fastest"] = "priority"
    channels: Annotated[list[Name], Meta(min_length=1, max_length=20)] | None = None
    priority: Priority = "normal"
    idempotent: bool | None = None
    session: Annotated[str, Meta(min_length=1, max_length=500)] | None = None
    prefer: Labels | None = None
    require: Labels | None = None
    stream: bool = False


class ReachResponse(Struct, omit_defaults=True):
    result: Raw
    agent_id: str
    channel: str
    attempts: int
    latency_ms: float
    trace_id: str
    warnings: list[str] | None = None
    fallback: str | None = None  # the capability that served the call instead of the requested one
    fields: dict[str, str] | None = None  # descriptions of the fields in a tool's result, if requested


class ProblemDetails(Struct, omit_defaults=True):
    """An error response in the format of RFC 9457."""

    title: str
    status: int
    code: str
    detail: str
    delivered: Delivered
    trace_id: str
    field: str | None = None
    suggestions: list[str] | None = None
    supported: list[str] | None = None
    receipts: list[str] | None = None
    passed_over: dict[str, str] | None = None
    agent_id: str | None = None
    attempts: int | None = None
    upstream_status: int | None = None
    upstream_body: Any = None
    needed_tokens: int | None = None
    version: int | None = None


def is_trace_in_sample(trace_id: str, sample_rate: float) -> bool:
    """Return whether the trace is sampled. Every relay and client gets the same result for one `trace_id`."""
    return int(trace_id[-8:], 16) <= sample_rate * 2**32
