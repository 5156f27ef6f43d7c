"""The outcomes of attempts, their health signals, and the classification of HTTP statuses."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Raw

from agent_reach.dispatch.circuit_breaker import HealthSignal


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"  # the agent rejected the payload
    ABANDONED = "abandoned"  # the caller disconnected, or the deadline was too short to indicate a fault
    UNREACHABLE = "unreachable"  # the connection could not be established
    MISADDRESSED = "misaddressed"  # the endpoint's URL or token is misconfigured
    THROTTLED = "throttled"
    ERROR = "error"  # a 5xx status, or a broken connection
    INVALID_RESULT = "invalid_result"
    TIMEOUT = "timeout"  # no response for much longer than the endpoint's usual latency

    __hash__ = str.__hash__  # Enum.__hash__ is pure Python, and this is hashed on every call


OK = Outcome.OK  # avoids a slow enum lookup on every call

HEALTH_SIGNAL_BY_OUTCOME = {
    Outcome.OK: HealthSignal.SUCCESS,
    Outcome.REJECTED: HealthSignal.NEUTRAL,
    Outcome.ABANDONED: HealthSignal.NEUTRAL,
    Outcome.UNREACHABLE: HealthSignal.OUTAGE,
    Outcome.MISADDRESSED: HealthSignal.OUTAGE,
    Outcome.THROTTLED: HealthSignal.FAILURE,
    Outcome.ERROR: HealthSignal.FAILURE,
    Outcome.INVALID_RESULT: HealthSignal.FAILURE,
    Outcome.TIMEOUT: HealthSignal.FAILURE,
}
FAULT_OUTCOMES = frozenset(
    outcome
    for outcome, signal in HEALTH_SIGNAL_BY_OUTCOME.items()
    if signal in (HealthSignal.FAILURE, HealthSignal.OUTAGE)
)
# The outcomes included in latency statistics. Failures are often fast, and would make an endpoint look fast.
TIMED_OUTCOMES = frozenset({Outcome.OK, Outcome.TIMEOUT})
# The problem codes of valid calls for which the relay could not get a result.
FAILED_CALL_CODES = frozenset(
    {"upstream_error", "invalid_result", "no_endpoint", "timeout", "overloaded", "unavailable"}
)

NO_RESULT = Raw(b"null")

GATEWAY_ERROR_STATUSES = (502, 503, 504)  # may come from a proxy, so they do not prove that the call was delivered


def classify_http_status(status: int, misconfiguration_reasons: Mapping[int, str]) -> tuple[Outcome, str]:
    """Return the outcome and the reason text for an HTTP `status` from an agent, a tool, or an MCP or A2A server.

    `misconfiguration_reasons` has the 4xx statuses that, in the upstream's protocol, indicate a misconfigured endpoint
    instead of an invalid call.
    """
    if 200 <= status < 300:
        return Outcome.OK, ""
    reason = f"returned HTTP {status}"
    if status == 429:
        return Outcome.THROTTLED, reason
    if status in misconfiguration_reasons or status < 400:
        return Outcome.MISADDRESSED, f"{reason}: {misconfiguration_reasons.get(status, 'redirects are not followed')}"
    return Outcome.REJECTED if status < 500 else Outcome.ERROR, reason
