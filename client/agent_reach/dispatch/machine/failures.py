"""Why a call ended without a result. The dispatcher renders a `Failure` as its own kind of error."""

from enum import Enum, auto

from msgspec import Struct

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import CallState
from agent_reach.dispatch.outcome import Outcome


class FailureCode(Enum):
    NO_ENDPOINT = auto()  # no endpoint was eligible, or no attempt was delivered
    ATTEMPT_FAILED = auto()
    THROTTLED = auto()  # every endpoint's Retry-After exceeds the remaining deadline
    QUEUE_TIMEOUT = auto()  # queueing left too little of the deadline for the endpoint to respond
    REFUSED = auto()  # by the Admission or the AffinityStore
    DEADLINE_EXCEEDED = auto()
    CANCELLED = auto()


class Failure(Struct, frozen=True):
    code: FailureCode
    attempt: Attempt | None = None  # for ATTEMPT_FAILED: the attempt to report
    retry_after_seconds: float | None = None  # for THROTTLED
    error: Exception | None = None  # for REFUSED
    should_defer: bool = False  # with `can_defer`: the call should continue at the other dispatcher


def select_reported_attempt(state: CallState) -> Attempt:
    """Return the broken stream, else the first rejection, else the last attempt that may have been delivered."""
    delivered_attempts = [attempt for attempt in state.attempts if attempt.delivered != "no"]
    rejections = (attempt for attempt in delivered_attempts if attempt.outcome is Outcome.REJECTED)
    return state.winner or next(rejections, delivered_attempts[-1])
