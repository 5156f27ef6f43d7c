"""Why an endpoint did not run a call. Selection records codes, and text is rendered only for an error or a log."""

from enum import Enum, unique

from msgspec import Struct


@unique
class SkipCode(Enum):
    """Each value is the template of the reason's text."""

    # The endpoint is not eligible.
    PINNED_ELSEWHERE = "the conversation is pinned to another endpoint"
    DRAINED = "drained"
    LEAVING = "shutting down"
    TOKEN_UNREADABLE = "auth_token was encrypted with another REACH_SECRET_KEY; the endpoint must register again"
    CHANNEL_UNSUPPORTED = "does not support the {} channel"
    IN_PROCESS_ONLY = "accepts only in-process calls, and only while it is approved and its circuit breaker is closed"
    VERSION_UNSUPPORTED = "does not support schema version {}"
    METADATA_MISMATCH = "metadata does not match `require`"
    BREAKER_OPEN = "circuit breaker is open ({})"
    BREAKER_HALF_OPEN = "circuit breaker is half-open ({})"
    ATTEMPT_IN_FLIGHT = "an earlier attempt of this call is still in flight"
    ALREADY_TRIED = "an earlier attempt of this call failed"
    UNDELIVERED = "{}"  # the reason of its undelivered attempt
    PENDING_APPROVAL = "pending approval by an operator"
    FALLBACK_INVALID = "the call is invalid for this pool: {}"

    # Another endpoint was preferred.
    SESSION_ELSEWHERE = "the session is pinned to another endpoint"
    THROTTLED = "returned 429, and its Retry-After has not elapsed"
    HEALTH_UNCHECKED = "has not passed a health check yet"
    HEALTH_FAILING = "failing health checks"
    CALLER_DIVERTED = "this caller's recent calls to it failed"
    EJECTED = "ejected as an outlier: {}"
    AT_LIMIT = "at its concurrency or rate limit"
    NOT_PREFERRED = "metadata does not match `prefer`"

    # Selection recorded no reason.
    QUEUED = "the call was queued at the limit of {}"
    NOT_SELECTED = "the {} balancer selected another endpoint"
    NOT_CONSIDERED = "the call ended before selection, or allows none of the endpoint's channels"


class SkipReason(Struct, frozen=True, gc=False):
    code: SkipCode
    detail: str = ""

    def __str__(self) -> str:
        template: str = self.code.value
        return template.format(self.detail)
