"""The transport for tool calls: runs the tool's adapter, then validates and filters the result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Raw

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import PoolMember
from agent_reach.wire import json_validation
from agent_reach.wire.types import MAX_BODY_BYTES, MAX_DEPTH
from reach_common.errors import Problem
from reach_common.redaction import TextKind, redact_secrets
from routing import validation
from routing.call import Call
from toolbox.adapters.base import AdapterContext, ArgumentMismatch, ToolAttempt, UpstreamError, UpstreamRejection
from toolbox.cache import PreparedToolRequest, ToolRoute
from toolbox.credentials import CredentialCache
from toolbox.json_codec import encode_json
from toolbox.results.output_filter import apply_filter

logger = logging.getLogger(__name__)


class ToolTransport:
    """The `Transport` of every member of a tool's pool, whether the tool's own endpoint or an MCP server's replica."""

    def __init__(self, context: AdapterContext, credential_cache: CredentialCache) -> None:
        self._context, self._credential_cache = context, credential_cache

    async def send(self, call: Call, member: PoolMember, attempt: Attempt) -> None:
        prepared: PreparedToolRequest = call.prepared_request  # an edit of the tool does not affect this call
        definition = prepared.tool.definition
        credential = self._credential_cache.credentials.get(definition.spec.auth or "")
        tool_attempt = ToolAttempt(call, attempt, member.host, credential, self._context)
        result = None
        with record_adapter_outcome(tool_attempt):
            result = await definition.adapter.send(prepared.request, tool_attempt)
        if result is not None:
            _record_result(result, prepared.tool, call, attempt)


@contextmanager
def record_adapter_outcome(tool_attempt: ToolAttempt) -> Iterator[None]:
    """Record the outcome of the block, which runs an adapter, in `tool_attempt.attempt`.

    A failure becomes an outcome and its exception is suppressed, except that `ArgumentMismatch` becomes a `Problem`.
    """
    attempt = tool_attempt.attempt
    try:
        yield
    except ArgumentMismatch as mismatch:
        # Raise, because the dispatcher would treat an undelivered attempt as an outage and try the fallback.
        attempt.mark_failed(Outcome.REJECTED, "the arguments do not match the service's schema")
        summary = f"The arguments do not match the schema of the service behind {attempt.agent_id}. Nothing was sent."
        message = redact_secrets(mismatch.body, tool_attempt.secrets, TextKind.ERROR)
        raise Problem(
            "rejected", f"{summary} {message}", log_detail=summary, agent_id=attempt.agent_id, upstream_body=message
        ) from None
    except UpstreamRejection as rejection:
        attempt.mark_acknowledged()
        attempt.upstream_status, attempt.upstream_body = rejection.status, Raw(encode_json(rejection.body))
        reason = f"returned HTTP {rejection.status}" if rejection.status else "rejected the arguments"
        attempt.mark_failed(Outcome.REJECTED, reason)
    except UpstreamError as failure:
        if failure.has_response:
            attempt.mark_acknowledged()
        attempt.mark_failed(failure.outcome, failure.reason)
    except Exception as error:  # log only the type: the message may contain an argument or a secret
        logger.error("The adapter of %s raised %s", attempt.capability, type(error).__qualname__)
        attempt.mark_failed(Outcome.ERROR, f"the adapter raised {type(error).__name__}")
    else:
        attempt.mark_acknowledged()
        attempt.outcome = Outcome.OK
    finally:
        attempt.secrets = tool_attempt.secrets  # last, because the adapter may have fetched an OAuth token


def _record_result(result: Raw, tool: ToolRoute, call: Call, attempt: Attempt) -> None:
    """Redact, validate and filter `result`, and store it in `attempt`. An invalid result fails the attempt."""
    if len(result) > MAX_BODY_BYTES or json_validation.is_too_deep(bytes(result)):
        reason = f"the result exceeds {MAX_BODY_BYTES // 2**20} MiB or {MAX_DEPTH} levels of nesting"
        attempt.mark_failed(Outcome.INVALID_RESULT, reason)
        return
    # Redact first, because a schema error could quote part of a secret.
    result = redact_secrets(result, attempt.secrets, TextKind.RESULT)
    schema = tool.definition.output_validator
    if schema and (violation := validation.enforce_schema(schema, result, "result", call, tool.pool)):
        attempt.mark_failed(Outcome.INVALID_RESULT, f"the result violates output_schema at {violation.schema_path}")
        attempt.caller_detail = str(violation)
    else:
        attempt.result = apply_filter(result, tool.definition.filter_tree)
