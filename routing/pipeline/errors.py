"""Builds the Problem that a caller receives when a call ends without a result."""

from itertools import islice

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.explanation import collect_skip_reasons
from agent_reach.dispatch.machine.failures import Failure, FailureCode
from agent_reach.dispatch.outcome import Outcome
from reach_common.errors import Problem
from routing.call import Call

MAX_REASONS_IN_DETAIL = 5
PROBLEM_CODE_BY_OUTCOME = {Outcome.REJECTED: "rejected", Outcome.INVALID_RESULT: "invalid_result"}


def build_failure_error(call: Call, failure: Failure) -> Exception:
    """Return the exception to raise for the state machine's `failure`."""
    if failure.error:
        return failure.error
    if failure.attempt:
        return _build_attempt_problem(call, failure.attempt)
    if failure.code is FailureCode.NO_ENDPOINT:
        return _build_no_endpoint_problem(call)
    if failure.code is FailureCode.THROTTLED:
        detail = (
            f"Every endpoint of {call.capability} returned 429, and the shortest Retry-After "
            f"({failure.retry_after_seconds:.1f} s) exceeds the remaining deadline. Retry later."
        )
        return Problem("rate_limited", detail, retry_after_seconds=failure.retry_after_seconds)
    if failure.code is FailureCode.QUEUE_TIMEOUT:
        detail = (
            f"After {call.queued_seconds:.2f} s in the queue, the remaining deadline was too short for the endpoint's "
            "recent latency. Send fewer concurrent calls."
        )
        return Problem("overloaded", detail, retry_after_seconds=1)
    return build_timeout_problem(call)


def build_timeout_problem(call: Call) -> Problem:
    attempts, delivered = call.state.attempts, call.state.delivered
    if delivered != "no":
        advice = "The call may have run, so check before you retry it."
    elif call.blocking_limit:
        advice = f"The call did not run: it was queued at the limit of {call.blocking_limit}."
    else:
        advice = "The call did not run."
    return Problem(
        "timeout",
        f"No response within the deadline of {(call.deadline - call.started_at) * 1000:.0f} ms. {advice}",
        delivered=delivered,
        agent_id=attempts[-1].agent_id if attempts else None,
        attempts=len(attempts),
    )


def build_load_shedding_problem(delay_seconds: float) -> Problem:
    detail = (
        f"This relay is overloaded: its estimated delay ({delay_seconds * 1000:.0f} ms) exceeds the remaining "
        "deadline. Send fewer calls, or add a relay."
    )
    return Problem("overloaded", detail, retry_after_seconds=1)


def describe_skip_reasons(call: Call) -> dict[str, str]:
    """Return the `passed_over` field of an error or a call log entry: why each endpoint did not run `call`."""
    return {agent_id: str(reason) for agent_id, reason in collect_skip_reasons(call, call.blocking_limit).items()}


def _build_attempt_problem(call: Call, attempt: Attempt) -> Problem:
    state = call.state
    summary = f"{attempt.agent_id} failed"
    if state.winner:
        advice = "The stream has ended and will not be resumed."
    elif attempt.outcome is Outcome.REJECTED:
        summary, advice = f"{attempt.agent_id} rejected the payload", "See upstream_body."
    elif state.is_idempotent:
        advice = " ".join([*call.logged_warnings[-1:], "It is safe to retry."])
    else:
        advice = "The call is not idempotent, so it was not retried."
    code = "timeout" if attempt.idle_timeout_seconds else PROBLEM_CODE_BY_OUTCOME.get(attempt.outcome, "upstream_error")
    return Problem(
        code,
        f"{summary}: {attempt.caller_detail or attempt.reason}. {advice}",
        log_detail=f"{summary}: {attempt.reason}. {advice}",
        delivered=state.delivered,
        retry_after_seconds=attempt.retry_after_seconds,
        agent_id=attempt.agent_id,
        attempts=len(state.attempts),
        upstream_status=attempt.upstream_status,
        upstream_body=attempt.upstream_body,
    )


def _build_no_endpoint_problem(call: Call) -> Problem:
    if reasons := describe_skip_reasons(call):
        shown_reasons = islice(reasons.items(), MAX_REASONS_IN_DETAIL)
        reasons_text = "; ".join(f"{agent_id}: {reason}" for agent_id, reason in shown_reasons)
        detail = f"No endpoint of {call.capability} is available ({reasons_text}). It is safe to retry."
    else:
        detail = f"No endpoint provides {call.capability}. Start an agent that registers it."
    return Problem("no_endpoint", detail, passed_over=reasons, attempts=len(call.state.attempts))
