"""Forwards an agent's server-sent events to the caller as they arrive."""

import asyncio
import re

from msgspec import Raw

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire import json_validation
from agent_reach.wire.sse import BodyTooLargeError, SseFramer
from agent_reach.wire.types import MAX_BODY_BYTES
from reach_common.redaction import MAX_ERROR_LENGTH, TextKind, may_contain_secret, redact_secrets
from reach_common.secret_forms import Secrets
from routing.call import Call
from routing.transports.base import UpstreamResponse
from routing.transports.http_client import ProtocolError

_FIELD_LINE_PATTERN = re.compile(rb"^[^:\n]", re.MULTILINE)  # a line that is not a comment
_TERMINAL_EVENT_PATTERN = re.compile(rb"^event: ?reach\.(done|error)$", re.MULTILINE)
_ERROR_EVENT_PATTERN = re.compile(rb"^event: ?error$", re.MULTILINE)


async def forward_events(response: UpstreamResponse, call: Call, attempt: Attempt) -> None:
    """Forward the events in `response` to `call.event_sink`.

    The next chunk is read only after the caller accepts the previous one, which applies backpressure to the agent.
    """
    assert call.event_sink
    assert attempt.begin_stream
    attempt.mark_acknowledged()
    framer, has_started, terminal_event = SseFramer(), False, None
    try:
        while not terminal_event:
            if (chunk := await read_next_chunk(response, call, attempt)) is None:
                return
            if not chunk:
                if framer.buffer.strip() and not framer.buffer.endswith(b"\n"):
                    raise ProtocolError("the stream ended with an incomplete event")
                chunk, terminal_event = b"\n\n" if framer.buffer.strip() else b"", b"done"
            events = framer.feed_chunk(chunk)
            # The agent may be forwarding a relay's stream. Handle its terminal event, but send only this relay's own.
            if terminal_match := _TERMINAL_EVENT_PATTERN.search(events):
                terminal_event = terminal_match[1]
                events = b"".join(events[: terminal_match.start()].rpartition(b"\n\n")[:2])
            if not has_started and _FIELD_LINE_PATTERN.search(events) and not (has_started := attempt.begin_stream()):
                return
            if has_started and events:
                await call.event_sink(_redact_events(events, attempt.secrets))
    except BodyTooLargeError:
        attempt.mark_failed(Outcome.INVALID_RESULT, f"an event is larger than {MAX_BODY_BYTES // 2**20} MiB")
    else:
        if terminal_event == b"error":
            raise ProtocolError("the stream ended with a reach.error event")
        if has_started or attempt.begin_stream():
            attempt.outcome = Outcome.OK


async def read_next_chunk(response: UpstreamResponse, call: Call, attempt: Attempt) -> bytes | None:
    """Return the next chunk, or None after recording an idle timeout in `attempt`.

    The idle timeout applies after the first event is forwarded, and equals the call's original timeout.
    """
    idle_timeout_seconds = call.deadline - call.started_at
    try:
        async with asyncio.timeout(idle_timeout_seconds if call.state.winner is attempt else None):
            return await response.read_chunk()
    except TimeoutError:
        attempt.idle_timeout_seconds = idle_timeout_seconds
        attempt.reason = f"the stream was idle for {idle_timeout_seconds:g} s"
        return None


def _redact_events(events: bytes, secrets: Secrets) -> bytes:
    """Redact `secrets` from complete events. An `error` event is an error body, and any other is a result."""
    if b"error\n" not in events and not may_contain_secret(events, secrets):
        return events
    redacted_events = []
    for event in events.split(b"\n\n"):
        is_error = len(event) <= MAX_ERROR_LENGTH and _ERROR_EVENT_PATTERN.search(event)
        kind = TextKind.ERROR if is_error else TextKind.RESULT
        if kind is TextKind.RESULT and not may_contain_secret(event, secrets):
            redacted_events.append(event)
            continue
        redacted_events.append(b"\n".join(_redact_line(line, secrets, kind) for line in event.split(b"\n")))
    return b"\n\n".join(redacted_events)


def _redact_line(line: bytes, secrets: Secrets, kind: TextKind) -> bytes:
    field, separator, value = line.partition(b":")
    if field not in (b"data", b"event", b"id"):
        field, separator, value = b"", b"", line
    try:
        json_validation.validate_json(value)
    except ValueError:
        value = redact_secrets(value.decode(errors="surrogateescape"), secrets, kind).encode(errors="surrogateescape")
    else:
        value = bytes(redact_secrets(Raw(value), secrets, kind))
    return field + separator + value
