"""The exception hierarchy. The class gives the category of a failure, and `code` its exact cause."""

from typing import Any

from agent_reach.wire.types import HTTP_STATUS_BY_CODE, Delivered


class ReachError(Exception):
    """Base class of the errors that a caller receives.

    `delivered` is whether the call ran: "no", "yes" or "unknown". `problem` is the relay's full RFC 9457 response.
    """

    def __init__(
        self, detail: str, code: str = "", delivered: Delivered = "no", problem: dict[str, Any] | None = None
    ) -> None:
        super().__init__(detail)
        self.code = code
        self.delivered = delivered
        self.problem = problem or {}

    @property
    def trace_id(self) -> str | None:
        return self.problem.get("trace_id")


class InvalidRequest(ReachError):
    """The request or its payload is invalid. A retry will fail again."""


class AccessDenied(ReachError):
    """The API key is missing or invalid, lacks the required grant, or has reached a quota."""


class NoProvider(ReachError):
    """The capability is unknown or not yet approved, or no endpoint can accept the call."""


class Rejected(ReachError):
    """The agent rejected the payload. Its response body is in `problem["upstream_body"]`."""


class AgentFailed(ReachError):
    """The agent failed, or returned an invalid result."""


class ReachTimeout(ReachError):
    """The deadline was exceeded."""


class Unavailable(ReachError):
    """No relay responded, or the relay cannot accept the call now."""


class Reject(Exception):
    """Raised by a handler to reject a payload. It does not count as a failure, and the call is not retried.

    The caller gets `Rejected`, with `{"detail": detail}` as the `upstream_body`.
    """

    def __init__(self, detail: Any) -> None:
        super().__init__(detail)
        self.body = {"detail": detail}


_CODES_BY_ERROR_CLASS: dict[type[ReachError], tuple[str, ...]] = {
    InvalidRequest: (
        "invalid_request",
        "invalid_payload",
        "too_large",
        "headers_too_large",
        "not_found",
        "idempotency_mismatch",
        "too_many_hops",
        "lease_lost",
        "version_conflict",
        "budget_too_small",
    ),
    AccessDenied: ("unauthenticated", "forbidden", "quota_exceeded"),
    NoProvider: ("unknown_capability", "capability_pending", "schema_incompatible", "no_endpoint"),
    Rejected: ("rejected",),
    AgentFailed: ("upstream_error", "invalid_result"),
    ReachTimeout: ("timeout",),
}
_ERROR_CLASS_BY_CODE = {code: error_class for error_class, codes in _CODES_BY_ERROR_CLASS.items() for code in codes}


def build_error(code: str, detail: str, delivered: Delivered = "no", **extra_fields: Any) -> ReachError:
    """Build the ReachError for a failure in this process, with the same fields that the relay would return."""
    return parse_problem(
        {"code": code, "status": HTTP_STATUS_BY_CODE[code], "detail": detail, "delivered": delivered, **extra_fields}
    )


def parse_problem(problem: dict[str, Any]) -> ReachError:
    """Convert the RFC 9457 body `problem` to its ReachError subclass. An unlisted code becomes Unavailable."""
    error_class = _ERROR_CLASS_BY_CODE.get(problem["code"], Unavailable)
    upstream_body = problem.get("upstream_body")
    upstream_detail = f" Upstream response: {str(upstream_body)[:500]}" if upstream_body else ""
    return error_class(problem["detail"] + upstream_detail, problem["code"], problem["delivered"], problem)
