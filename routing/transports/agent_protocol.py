"""The relay-to-agent protocol over HTTP and Kafka: request headers, and the mapping of responses to outcomes."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import GATEWAY_ERROR_STATUSES, Outcome, classify_http_status
from agent_reach.dispatch.pool import PoolMember
from agent_reach.wire import json_validation
from agent_reach.wire.sse import BodyTooLargeError
from agent_reach.wire.types import MAX_BODY_BYTES
from routing.call import Call
from routing.transports import sse_forwarding
from routing.transports.base import UpstreamResponse
from routing.transports.http_client import ProtocolError

MAX_ERROR_BYTES = 64 * 1024
MAX_RETRY_AFTER_SECONDS = 300
MISCONFIGURATION_REASONS = {401: "auth_token is invalid", 404: "url was not found", 405: "url does not accept POST"}


def build_request_headers(call: Call, member: PoolMember, attempt: Attempt) -> dict[str, str]:
    request = call.request
    headers = {
        "Content-Type": "application/json",
        "Reach-Capability": member.tag,
        "Reach-Caller": call.caller.name,
        "Reach-Call-Id": call.id,
        "Reach-Timeout-Ms": str(max(1, int((call.deadline - time.monotonic()) * 1000))),
        "Reach-Hops": str(request.hops + 1),
        "traceparent": f"00-{request.trace_id}-{attempt.span_id}-{request.trace_flags}",
    }
    if call.event_sink:
        headers["Accept"] = "text/event-stream, application/json"
    if call.schema_version:
        headers["Reach-Schema-Version"] = call.schema_version
    return headers


def is_event_stream(response: UpstreamResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/event-stream")


async def read_response(response: UpstreamResponse, call: Call, attempt: Attempt) -> None:
    """Read `response`, and record its outcome in `attempt`. Raise ProtocolError if it is incomplete."""
    if not 200 <= response.status < 300:
        await _read_error_response(response, attempt)
    elif call.event_sink and is_event_stream(response):
        await sse_forwarding.forward_events(response, call, attempt)
    else:
        await _read_result(response, attempt)


async def _read_result(response: UpstreamResponse, attempt: Attempt) -> None:
    attempt.mark_acknowledged()
    try:
        body = await response.read(MAX_BODY_BYTES)
        if body and not body.isspace():
            attempt.result = json_validation.validate_json(body)
        attempt.outcome = Outcome.OK
    except BodyTooLargeError:
        attempt.mark_failed(Outcome.INVALID_RESULT, f"the result is larger than {MAX_BODY_BYTES // 2**20} MiB")
    except ValueError as error:
        attempt.mark_failed(Outcome.INVALID_RESULT, f"the result is {error}")


async def _read_error_response(response: UpstreamResponse, attempt: Attempt) -> None:
    status = attempt.upstream_status = response.status
    outcome, reason = classify_http_status(status, MISCONFIGURATION_REASONS)
    if response.headers.get("Reach-Delivered", "").lower() == "no":
        attempt.mark_declined()
        reason = f"declined the call and {reason}"
    elif status not in GATEWAY_ERROR_STATUSES:
        attempt.mark_acknowledged()
    attempt.retry_after_seconds = get_retry_after_seconds(status, response.headers)
    attempt.mark_failed(outcome, reason)
    # The body of a 5xx is not forwarded: it can be a stack trace that contains the agent's secrets.
    if attempt.outcome is Outcome.REJECTED:
        attempt.upstream_body = await _read_error_body(response)


def get_retry_after_seconds(status: int, headers: Mapping[str, str]) -> float | None:
    return parse_retry_after(headers.get("Retry-After", "")) if status == 429 else None


async def _read_error_body(response: UpstreamResponse) -> Any:
    try:
        body = await response.read(MAX_ERROR_BYTES)
    except (BodyTooLargeError, ProtocolError):
        return f"(incomplete, or larger than {MAX_ERROR_BYTES // 1024} KiB)"
    try:
        return json_validation.validate_json(body)
    except ValueError:
        return body.decode(errors="replace")


def parse_retry_after(header: str) -> float | None:
    """Return the delay in seconds, or None if `header` is invalid. RFC 9110 allows a number of seconds or a date."""
    with suppress(ValueError, OverflowError):
        seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)
    return None
