"""The adapter for `protocol: mcp` tools, whether defined by URL or imported from a registered server."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import NO_RESULT, Outcome
from agent_reach.wire import json_validation
from protocols.lazy_import import LazyModule
from protocols.mcp import wire
from protocols.mcp.client import sessions
from protocols.mcp.client.http_clients import CallHttpClient, progress_listener
from protocols.mcp.client.rpc import RpcResponse
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from reach_common.redaction import TextKind, redact_secrets
from routing.transports.agent_protocol import MAX_ERROR_BYTES
from toolbox import schemas
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError, UpstreamRejection
from toolbox.json_codec import encode_json
from toolbox.specs import ToolSpec

MAX_TOOL_NAME_LENGTH = 128
REPLICA_FIELDS = "auth", "max_concurrency", "rate_per_second"  # each replica's registration sets its own
INPUT_REQUIRED_MESSAGE = "The tool returned input_required. The relay does not support input requests during a call."

_header_rules = LazyModule("mcp.shared.inbound")
_decode_content_blocks = msgspec.json.Decoder(list[wire.ContentBlock]).decode


class McpSpec(ToolSpec, frozen=True, kw_only=True):
    """An MCP tool. `tool` is its name on the server, and `digest` is the hash of the server's approved definition."""

    tool: Annotated[str, Meta(min_length=1, max_length=MAX_TOOL_NAME_LENGTH)] | None = None
    digest: Annotated[str, Meta(max_length=64)] | None = None


class ToolInvocation:
    """The arguments of one tool call.

    `content_by_span` keeps the content blocks of each attempt, for MCP callers.
    """

    __slots__ = ("arguments", "content_by_span")

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments
        self.content_by_span: dict[str, Raw] = {}


class McpAdapter(Adapter[McpSpec, ToolInvocation]):
    Spec = McpSpec

    def __init__(self, spec: McpSpec, input_schema: dict[str, Any]) -> None:
        super().__init__(spec, input_schema)
        if spec.endpoint.startswith(wire.SERVER_PREFIX):
            self.server_name = spec.endpoint.removeprefix(wire.SERVER_PREFIX)

    @cached_property
    def _has_header_arguments(self) -> bool:
        return wire.has_header_arguments(self.input_schema)

    @cached_property
    def _needs_structured_result(self) -> bool:
        output_schema = self.spec.output_schema
        schema = schemas.expand_shorthand(output_schema, "output_schema", is_input=False) if output_schema else {}
        return bool(self.spec.output_filter) or schema.get("type") in ("object", "array")

    def validate_spec(self) -> None:
        if self._has_header_arguments:
            error_message = _header_rules.load_blocking().find_invalid_x_mcp_header(self.input_schema)
            if error_message:
                raise ValidationError("input_schema", f"{error_message[:300]}.")
        for field_name in REPLICA_FIELDS if self.server_name else ():
            if getattr(self.spec, field_name):
                raise ValidationError(field_name, "cannot be set on an imported tool. Set it on each replica.")

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        if not self.server_name:
            super().validate_address(denied_networks)

    def prepare_request(self, arguments: dict[str, Any]) -> ToolInvocation:
        return ToolInvocation(arguments)

    async def send(self, prepared: ToolInvocation, tool_attempt: ToolAttempt) -> Raw:
        headers = {}
        if self._has_header_arguments:
            header_rules = await _header_rules.load()
            header_map = header_rules.x_mcp_header_map(self.input_schema)
            headers = header_rules.mcp_param_headers(header_map, prepared.arguments)
        if self.server_name:
            client = CallHttpClient.for_replica(tool_attempt)
        else:
            client = CallHttpClient(self.spec.endpoint, None, tool_attempt)
        name = self.spec.tool or self.spec.name
        return await call_tool(client, name, prepared, headers, needs_structured_result=self._needs_structured_result)


async def call_tool(
    client: CallHttpClient,
    name: str,
    invocation: ToolInvocation,
    headers: dict[str, str],
    *,
    needs_structured_result: bool = False,
) -> Raw:
    """Call the tool `name`, and return its structured content.

    If there is none, return its text, or all its content blocks if any is not text. With `needs_structured_result`,
    text that is valid JSON is returned as JSON.
    """
    tool_attempt = client.tool_attempt
    is_header_safe = name.isascii() and name.replace("-", "_").replace(".", "_").isidentifier()
    headers["Mcp-Name"] = name if is_header_safe else (await _header_rules.load()).encode_header_value(name)
    meta = {"traceparent": tool_attempt.traceparent}
    if progress_listener.get():
        meta["progressToken"] = tool_attempt.attempt.span_id
    params = {"name": name, "arguments": invocation.arguments, "_meta": meta}
    response = await sessions.send_request(client, "tools/call", params, headers)
    if response.is_from_origin_server and not response.is_session_suspect:
        tool_attempt.attempt.mark_acknowledged()
    if not response.result:
        raise _build_call_error(response, tool_attempt.attempt)
    result = response.decode_result(wire.CallToolResult)
    if result.result_type != "complete":
        raise UpstreamRejection(INPUT_REQUIRED_MESSAGE)
    # An MCP caller gets these blocks in place of `attempt.result`, so they are redacted here.
    content = redact_secrets(result.content or Raw(b"[]"), tool_attempt.secrets, TextKind.RESULT)
    structured_content = result.structured_content or NO_RESULT
    try:
        blocks = _decode_content_blocks(content)
    except (ValueError, msgspec.ValidationError):
        raise UpstreamError("the result's content is not a list of content blocks", Outcome.INVALID_RESULT) from None
    invocation.content_by_span[tool_attempt.attempt.span_id] = content
    texts = [block.text for block in blocks if block.type == "text"]
    if result.is_error:
        raise UpstreamRejection("\n".join(texts)[:MAX_ERROR_BYTES] or "The tool returned an error with no text.")
    if structured_content != NO_RESULT:
        return structured_content
    if len(texts) != len(blocks):
        return content
    if needs_structured_result and texts:
        with suppress(ValueError):  # many servers return JSON as text, and a list as one block per item
            values = [json_validation.validate_json(text.encode()) for text in texts]
            return Raw(encode_json(values)) if len(values) > 1 else values[0]
    return Raw(encode_json("\n".join(texts)))


def _build_call_error(response: RpcResponse, attempt: Attempt) -> UpstreamError | UpstreamRejection:
    """Return `UpstreamRejection` if the error concerns this call, or `UpstreamError` if it concerns the server."""
    attempt.upstream_status = response.status if response.status >= 300 else None
    attempt.retry_after_seconds = response.retry_after_seconds
    outcome, reason = response.classify_failure()
    if outcome is not Outcome.REJECTED:
        return UpstreamError(reason, outcome)
    message = response.error.message[:MAX_ERROR_BYTES] if response.error else "The server returned no error message."
    return UpstreamRejection(message, attempt.upstream_status)
