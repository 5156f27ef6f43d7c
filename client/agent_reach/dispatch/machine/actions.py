"""The actions that the state machine returns. Each docstring names the event that the driver sends back."""

from msgspec import Struct

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.interfaces import PermitRequest
from agent_reach.dispatch.machine.failures import Failure
from agent_reach.dispatch.pool import Pool, PoolMember


class StartAttempt(Struct):
    """Send the call to `member`, and then call `handle_attempt_result`, even after a cancellation.

    If `hedge_at` is set and the attempt is still in flight at that time, call `handle_attempt_timeout`. Such an attempt
    can run concurrently with others, and can outlive the call.
    """

    attempt: Attempt
    member: PoolMember
    hedge_at: float | None = None


class AcquirePermit(Struct):
    """Pass `request` to the `Admission`, and then call `handle_permit` or `handle_refusal`."""

    request: PermitRequest


class ReadAffinity(Struct):
    """Read the session's endpoint from the `AffinityStore`, and then call `handle_affinity` or `handle_refusal`."""

    pool: Pool


class AssignAffinity(Struct):
    """Assign the session in the `AffinityStore`, and then call `handle_affinity` or `handle_refusal`."""

    pool: Pool
    expected_agent_id: str | None
    agent_id: str


class Wait(Struct):
    """Call `handle_timer` at the time `until`."""

    until: float


class Complete(Struct):
    """The call succeeded with the result or stream of `attempt`. This action is terminal."""

    attempt: Attempt


class Fail(Struct):
    """The call failed. This action is terminal."""

    failure: Failure


# The actions that precede an attempt. At most one of them is outstanding at a time.
PreparatoryAction = AcquirePermit | ReadAffinity | AssignAffinity | Wait
TerminalAction = Complete | Fail
Action = StartAttempt | PreparatoryAction | TerminalAction
