"""Redacts and validates what an endpoint returned, before the state machine judges the attempt."""

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import OK, Outcome
from reach_common.redaction import TextKind, redact_secrets
from routing.call import Call
from routing.validation import enforce_schema


def inspect_attempt(call: Call, attempt: Attempt) -> None:
    if attempt.outcome is OK and not attempt.has_response:  # a stream's events were redacted as they passed
        if attempt.secrets:
            attempt.result = redact_secrets(attempt.result, attempt.secrets, TextKind.RESULT)
        if call.schema_version and attempt.native_response is None:
            _validate_result(call, attempt, call.schema_version)
    if attempt.outcome is not OK:
        _redact_failure(attempt)


def _validate_result(call: Call, attempt: Attempt, version: str) -> None:
    pool = call.state.visited_pools[attempt.capability]
    schemas = pool.schemas_by_version.get(version)
    if (
        schemas
        and schemas.result
        and (violation := enforce_schema(schemas.result, attempt.result, "result", call, pool))
    ):
        attempt.mark_failed(Outcome.INVALID_RESULT, f"the result violates the schema at {violation.schema_path}")
        attempt.caller_detail = str(violation)


def _redact_failure(attempt: Attempt) -> None:
    """Redact the fields that supply the text of problems, the call log, traces, findings and alerts."""
    attempt.reason = redact_secrets(attempt.reason, attempt.secrets)
    attempt.caller_detail = redact_secrets(attempt.caller_detail, attempt.secrets, TextKind.ERROR)
    attempt.upstream_body = redact_secrets(attempt.upstream_body, attempt.secrets, TextKind.ERROR)
