"""Converts a handler's outcome to the HTTP response that the relay expects, for both the HTTP and mq channels."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from agent_reach.call_context import Call
from agent_reach.concurrency.thread_pool import TaskNotStartedError
from agent_reach.errors import Reject
from agent_reach.handlers.handler import Handler, log_handler_error
from agent_reach.wire.sse import encode_event

JSON_HEADERS = {"Content-Type": "application/json"}
SSE_HEADERS = {"Content-Type": "text/event-stream"}
NOT_DELIVERED_HEADERS = {"Reach-Delivered": "no"}


class HandlerResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes = b""


async def serve_call(
    handler: Handler, payload: bytes, call: Call, send_event: Callable[[bytes], Awaitable[None]]
) -> HandlerResponse:
    """Run `handler` on `payload`, and return the response.

    A stream's events go to `send_event`, which must use status 200 and `SSE_HEADERS`. The returned body is then the
    remainder of the stream.
    """
    has_sent_events = False
    try:
        if not call.is_stream:
            return HandlerResponse(200, JSON_HEADERS, await handler.run_call(payload, call, blocking=False))
        events: AsyncGenerator[bytes] = handler.stream_events(payload, call, blocking=False)
        async with aclosing(events):
            async for data in events:
                has_sent_events = True
                await send_event(encode_event(data))
        return HandlerResponse(200, SSE_HEADERS)
    except TaskNotStartedError:
        return HandlerResponse(503, NOT_DELIVERED_HEADERS)
    except Exception as error:
        if isinstance(error, Reject) and not has_sent_events:
            return HandlerResponse(422, JSON_HEADERS, msgspec.json.encode(error.body, enc_hook=str))
        log_handler_error(error, call)
        return build_failure_response(has_sent_events=has_sent_events)


def build_failure_response(*, has_sent_events: bool) -> HandlerResponse:
    """Return a 500 response, or an error event if the status has already been sent with a stream's first event."""
    if has_sent_events:
        return HandlerResponse(200, SSE_HEADERS, encode_event(b"null", "reach.error"))
    return HandlerResponse(500, {})
