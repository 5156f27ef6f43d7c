"""The adapter for tools that agents serve. It calls the capability that the tool's `endpoint` names."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.types import Tag
from reach_common import validation
from reach_common.errors import Problem
from reach_common.http import ssrf
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from routing.call import create_call
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError, UpstreamRejection
from toolbox.json_codec import encode_json
from toolbox.specs import ToolSpec


class CapabilityAdapter(Adapter[ToolSpec, Raw]):
    credential_types = ()
    fixed_policy = {"max_attempts": 1}  # the nested call does its own retries, across the capability's pool

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        validation.convert_value(self.spec.endpoint, Tag, path="endpoint")

    def prepare_request(self, arguments: dict[str, Any]) -> Raw:
        return Raw(encode_json(arguments))

    async def send(self, prepared: Raw, tool_attempt: ToolAttempt) -> Raw:
        outer_call, capability = tool_attempt.call, self.spec.endpoint
        # The tool's grant authorizes the capability, and the outer call already holds the API key's permit.
        caller = Caller(outer_call.caller.name, "agent", Grants(reaches=(capability,)))
        outer_request = outer_call.request
        nested_call = create_call(
            caller,
            capability,
            prepared,
            outer_request.trace_id,
            trace_flags=outer_request.trace_flags,
            parent_span=tool_attempt.attempt.span_id,
            timeout_ms=max(1, int(tool_attempt.remaining_seconds * 1000) + 50),
            hops=outer_request.hops + 1,
            priority=outer_request.priority,
            idempotent=self.spec.idempotent if outer_request.idempotent is None else outer_request.idempotent,
        )
        tool_attempt.mark_sent()
        try:
            return (await tool_attempt.context.dispatcher.dispatch_call(nested_call)).result
        except Problem as problem:
            if problem.delivered == "no":
                tool_attempt.attempt.mark_declined()
            elif problem.delivered == "yes":
                tool_attempt.attempt.mark_acknowledged()
            if problem.code in ("rejected", "invalid_payload"):
                body = problem.extensions.get("upstream_body", problem.detail)
                raise UpstreamRejection(body, problem.extensions.get("upstream_status")) from None
            # The capability's endpoints have their own breakers, and an empty pool is not the tool's fault.
            outcome = Outcome.ABANDONED if problem.delivered == "no" else Outcome.ERROR
            raise UpstreamError(problem.log_detail.removesuffix("."), outcome) from None
