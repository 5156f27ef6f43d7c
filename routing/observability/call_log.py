"""Builds the rows of the call log."""

import time
from datetime import UTC, datetime
from hashlib import sha256
from random import getrandbits
from typing import Any, NamedTuple

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.explanation import describe_selection
from agent_reach.wire.types import Delivered
from routing.call import Call
from routing.pipeline.errors import describe_skip_reasons


class CallResult(NamedTuple):
    """The final outcome of a call. The field names are CallLogEntry columns and span attributes."""

    outcome: str
    status: int
    delivered: Delivered
    detail: str


def generate_sampled_trace_id() -> str:
    """Return a new trace id that every relay samples, at any sample rate."""
    return f"{getrandbits(96):024x}{0:08x}"


def build_call_row(call: Call, agent_id: str, result: CallResult) -> dict[str, Any]:
    latency_seconds = time.monotonic() - call.started_at
    return {
        **result._asdict(),
        "at": datetime.fromtimestamp(time.time() - latency_seconds, UTC),
        "call_id": call.id,
        "trace_id": call.trace_id,
        "parent_span": call.request.parent_span,
        "hops": call.hops,
        "caller": call.caller.name,
        "capability": call.capability,
        "schema_version": call.schema_version or "",
        "agent_id": agent_id,
        "in_doubt": result.delivered == "unknown" and result.outcome != "abandoned" and not call.state.is_idempotent,
        "latency_ms": round(latency_seconds * 1000, 3),
        "payload_sha256": sha256(call.payload).hexdigest(),
        "payload_bytes": len(call.payload),
        "attempts": [serialize_attempt(attempt, call) for attempt in call.state.attempts],
        "passed_over": describe_skip_reasons(call),
    }


def build_failed_attempt_row(call: Call, attempt: Attempt) -> dict[str, Any]:
    return {
        "at": datetime.now(UTC),
        "agent_id": attempt.agent_id,
        "capability": attempt.capability,
        "caller": call.caller.name,
        "trace_id": call.trace_id,
        "outcome": str(attempt.outcome),
        "reason": attempt.reason,
    }


def serialize_attempt(attempt: Attempt, call: Call) -> dict[str, Any]:
    # A losing attempt may still be running.
    latency_seconds = attempt.latency_seconds or time.monotonic() - attempt.started_at
    return {
        "agent_id": attempt.agent_id,
        "span": attempt.span_id,
        "chosen": describe_selection(call, attempt),
        "channel": attempt.channel,
        "outcome": str(attempt.outcome),
        "delivered": attempt.delivered,
        "reason": attempt.reason,
        "start_ms": round((attempt.started_at - call.started_at) * 1000, 3),
        "latency_ms": round(latency_seconds * 1000, 3),
        "timeout_ms": attempt.timeout_seconds and round(attempt.timeout_seconds * 1000),
        "slow": attempt.timeout_seconds is not None and latency_seconds > attempt.timeout_seconds,
    }
