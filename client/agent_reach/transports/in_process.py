"""The transport of the in-process channel: invokes a handler, and records the outcome in the attempt."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec import Raw

from agent_reach.call_context import Call
from agent_reach.concurrency.sync_bridge import DeadlineExceeded
from agent_reach.concurrency.thread_pool import TaskNotStartedError
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.outcome import OK, Outcome
from agent_reach.dispatch.pool import PoolMember
from agent_reach.errors import Reject
from agent_reach.handlers.active_calls import AbortSignal, CallAbortedError
from agent_reach.handlers.handler import Handler, log_handler_error
from agent_reach.handlers.results import InvalidResultError

if TYPE_CHECKING:  # a client that validates no schema does not load jsonschema
    from agent_reach.json_schema.validator import CompiledSchema

ActiveAttempts = dict[AbortSignal, tuple[str, str]]  # each with its caller's API key digest and its capability


class InProcessCall(BaseCall):
    id: str = ""
    key_digest: str = ""  # of the caller's API key
    blocking: bool = False  # see `concurrency.sync_bridge`
    error: Exception | None = None  # what the handler raised in the latest failed attempt


class InProcessTransport:
    """Invokes `handler` for one capability. It enforces the deadline itself, so its driver needs no timer.

    While an attempt runs it is in `active_attempts`, through which a revocation makes it raise CallAbortedError.
    """

    def __init__(
        self,
        handler: Handler,
        active_attempts: ActiveAttempts,
        get_result_schema: Callable[[str], "CompiledSchema | None"],
    ) -> None:
        self._handler, self._active_attempts, self._get_result_schema = handler, active_attempts, get_result_schema

    async def send(self, call: InProcessCall, member: PoolMember, attempt: Attempt) -> None:
        handler_call, abort_signal = self._begin_attempt(call, member, attempt)
        try:
            result = await self._handler.run_call(
                call.request.payload, handler_call, abort_signal, blocking=call.blocking
            )
            schema = self._get_result_schema(call.schema_version) if call.schema_version else None
            if schema and (violation := schema.find_violation(result, "result")):
                raise InvalidResultError(str(violation))
        except Exception as error:
            _record_error(call, attempt, handler_call, error)
        else:
            attempt.mark_acknowledged()
            attempt.outcome, attempt.result = OK, Raw(result)
        finally:
            del self._active_attempts[abort_signal]

    async def stream_events(self, call: InProcessCall, member: PoolMember, attempt: Attempt) -> AsyncGenerator[bytes]:
        """The streaming form of `send`. The caller pulls the events, and reports the first one to the driver."""
        handler_call, abort_signal = self._begin_attempt(call, member, attempt)
        try:
            events = self._handler.stream_events(
                call.request.payload, handler_call, abort_signal, blocking=call.blocking
            )
            async with aclosing(events):
                async for event in events:
                    attempt.mark_acknowledged()
                    yield event
        except Exception as error:
            _record_error(call, attempt, handler_call, error)
        else:
            attempt.mark_acknowledged()
            attempt.outcome = OK
        finally:
            del self._active_attempts[abort_signal]

    def _begin_attempt(self, call: InProcessCall, member: PoolMember, attempt: Attempt) -> tuple[Call, AbortSignal]:
        request, abort_signal = call.request, AbortSignal()
        self._active_attempts[abort_signal] = call.key_digest, attempt.capability
        attempt.mark_sent()
        handler_call = Call(
            member.tag,
            request.caller_name,
            call.id,
            call.schema_version,
            call.deadline,
            request.hops + 1,
            request.trace_id,
            attempt.span_id,
            request.trace_flags,
            request.stream,
        )
        return handler_call, abort_signal


def _record_error(call: InProcessCall, attempt: Attempt, handler_call: Call, error: Exception) -> None:
    if isinstance(error, CallAbortedError):
        raise error
    if isinstance(error, TaskNotStartedError):
        attempt.mark_declined()
        attempt.reason = "no thread could be started for the handler"
        return
    call.error = error
    if isinstance(error, DeadlineExceeded):  # the state machine decides whether that is the endpoint's fault
        if attempt.has_response:
            attempt.idle_timeout_seconds = call.deadline - attempt.started_at
        else:  # an event loop's timer can fire slightly early
            call.deadline = min(call.deadline, time.monotonic())
        return
    attempt.mark_acknowledged()
    if isinstance(error, Reject) and not attempt.has_response:
        attempt.outcome, attempt.upstream_body = Outcome.REJECTED, error.body
        return
    log_handler_error(error, handler_call)
    if isinstance(error, InvalidResultError):
        attempt.mark_failed(Outcome.INVALID_RESULT, "the result is invalid")
        attempt.caller_detail = str(error)
    else:
        attempt.mark_failed(Outcome.ERROR, f"handler raised {type(error).__name__}")
