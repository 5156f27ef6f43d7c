"""Builds the MCP tool result for a call. A failure is also a tool result, with text that a model can act on."""

from typing import Any

import msgspec
from msgspec import Raw

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import NO_RESULT
from agent_reach.json_schema.validator import CompiledSchema
from protocols.mcp.client.tool_adapter import ToolInvocation
from protocols.mcp.server.catalog import JsonSchema
from reach_common.errors import Problem
from routing.call import Call
from toolbox.cache import PreparedToolRequest

META_KEY = "agent-reach/call"
UNDECODABLE = object()
SCHEMA_MISMATCH_MESSAGE = "The call succeeded, so do not retry it. Its result does not match the output schema:"


def build_success_result(
    call: Call, attempt: Attempt, output_schema: JsonSchema | None, *, only_objects: bool
) -> dict[str, Any]:
    """Return the tool result for `attempt`, or an error result if it violates the advertised `output_schema`."""
    value, meta = _decode_json(attempt.result), {"agent_id": attempt.agent_id, "trace_id": call.trace_id}
    text = value if isinstance(value, str) else bytes(attempt.result).decode()
    # The dispatcher has validated every result against this schema, except an absent one or a fallback's.
    needs_validation = attempt.result is NO_RESULT or attempt.capability != call.capability
    if output_schema:
        violation = needs_validation and CompiledSchema(output_schema).find_violation(attempt.result, "result")
        if violation or value is UNDECODABLE:
            return _build_text_result(f"{SCHEMA_MISMATCH_MESSAGE} {text}", meta, is_error=True)
    result = _build_text_result(text, meta, is_error=False)
    if isinstance(value, dict) or (output_schema and not only_objects):
        result["structuredContent"] = value
    return result


def get_upstream_content_blocks(call: Call, attempt: Attempt) -> Any:
    """Return the upstream MCP server's original content blocks, including images, or None.

    A tool with an output filter gets None, because the filter is not applied to the blocks.
    """
    prepared_request = call.prepared_request
    if not (isinstance(prepared_request, PreparedToolRequest) and isinstance(prepared_request.request, ToolInvocation)):
        return None
    if prepared_request.tool.definition.filter_tree:
        return None
    content = prepared_request.request.content_by_span.get(attempt.span_id)
    return blocks if content and isinstance(blocks := _decode_json(content), list) else None


def build_problem_result(problem: Problem, trace_id: str) -> dict[str, Any]:
    text, upstream_body = problem.detail, problem.extensions.get("upstream_body")
    if upstream_body is not None and problem.delivered != "no":
        upstream_text = _decode_json(upstream_body) if isinstance(upstream_body, Raw) else upstream_body
        upstream_text = upstream_text if isinstance(upstream_text, str) else msgspec.json.encode(upstream_body).decode()
        text = f"The tool returned an error: {upstream_text}"
    if problem.retry_after_seconds:
        text += f" Retry after {max(1, round(problem.retry_after_seconds))} s."
    meta = {"code": problem.code, "delivered": problem.delivered, "trace_id": trace_id}
    return _build_text_result(text, meta, is_error=True)


def _build_text_result(text: str, meta: dict[str, Any], *, is_error: bool) -> dict[str, Any]:
    content = [{"type": "text", "text": text}]
    return {"resultType": "complete", "content": content, "isError": is_error, "_meta": {META_KEY: meta}}


def _decode_json(raw_json: Raw) -> Any:
    try:
        return msgspec.json.decode(raw_json)
    except (ValueError, msgspec.DecodeError):  # a number is out of range
        return UNDECODABLE
