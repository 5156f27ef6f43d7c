"""Request header handling and response building, shared by every view that dispatches calls."""

import re
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec import Raw

from agent_reach.dispatch.call import CallRequest
from agent_reach.wire.types import ReachResponse
from reach_common.errors import ValidationError
from reach_common.http.asgi import ApiResponse
from reach_common.services import Inject
from registry.api.base import ApiView
from routing.call import Call
from routing.dispatcher import Dispatcher
from routing.idempotency.service import IdempotencyService
from routing.validation import CallValidator

_IDEMPOTENCY_KEY_PATTERN = re.compile(rb"[ -~]{1,255}")


class CallView(ApiView):
    dispatcher = Inject(Dispatcher)
    call_validator = Inject(CallValidator)
    idempotency_service = Inject(IdempotencyService)

    request_headers = {
        "Idempotency-Key": "Runs the call at most once, and replays its response for 24 hours",
        "Reach-Attempts": "From the client library: the attempts that failed in the caller's own process",
        "Reach-Hops": "From an agent: the value of this header in the call that it is serving",
        "Reach-Timeout-Ms": "From an agent: the remaining deadline of the call that it is serving",
        "traceparent": "The W3C trace that the call belongs to",
    }

    def guard_access(self) -> AbstractContextManager[None]:
        return nullcontext()  # the dispatcher guards each call, since it knows the delivery state

    def build_call(self, capability: str, payload: Raw, **options: Any) -> Call:
        """Return a call from this request's caller and headers. `options` are further fields of `CallRequest`."""
        request = self.api_request
        headers = request.raw_headers
        if b"reach-hops" in headers:
            options["hops"] = _parse_integer_header("Reach-Hops", headers[b"reach-hops"])
        if b"reach-attempts" in headers:
            options["in_process_attempts"] = _parse_integer_header("Reach-Attempts", headers[b"reach-attempts"])
        if b"reach-timeout-ms" in headers:
            options["parent_remaining_ms"] = _parse_integer_header("Reach-Timeout-Ms", headers[b"reach-timeout-ms"])
        call_request = CallRequest(
            self.caller.name, capability, payload, request.trace_id, request.trace_flags, request.parent_span, **options
        )
        return Call(call_request, time.monotonic(), caller=self.caller)

    def run_with_idempotency(
        self, call: Call, operation: Callable[[], Awaitable[ReachResponse]]
    ) -> Awaitable[ReachResponse | ApiResponse]:
        """Run `operation`. If the request has an Idempotency-Key, store its response or replay the stored one."""
        idempotency_key = self.get_idempotency_key()
        if idempotency_key is None:
            return operation()
        return self.idempotency_service.run_or_replay(call, idempotency_key, operation)

    def get_idempotency_key(self) -> str | None:
        if (header_value := self.api_request.raw_headers.get(b"idempotency-key")) is None:
            return None
        if not _IDEMPOTENCY_KEY_PATTERN.fullmatch(header_value):
            raise ValidationError("Idempotency-Key", "must be 1 to 255 printable ASCII characters.")
        return header_value.decode()


async def execute_call(dispatcher: Dispatcher, call: Call) -> ReachResponse:
    attempt = await dispatcher.dispatch_call(call)
    request, latency_microseconds = call.request, round((time.monotonic() - call.started_at) * 1e6)
    return ReachResponse(
        attempt.result,
        attempt.agent_id,
        attempt.channel,
        len(call.state.attempts),
        latency_microseconds / 1000,
        request.trace_id,
        call.warnings or None,
        attempt.capability if attempt.capability != request.capability else None,
    )


def _parse_integer_header(header_name: str, value: bytes) -> int:
    if not value.isdigit() or len(value) > 9:
        raise ValidationError(header_name, "must be a non-negative integer of up to 9 digits.")
    return int(value)
