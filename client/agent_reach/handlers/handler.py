"""Runs a user's handler function for a call from any channel. The payload and the result are encoded JSON.

A sync function runs in a thread. An async function always runs on the same event loop, because its resources may be
bound to it: the loop in which `register` was called, or else one that the library shares among such handlers.
"""

import asyncio
import inspect
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import copy_context
from types import CoroutineType
from typing import Any

import msgspec
from msgspec.structs import replace

from agent_reach import call_context
from agent_reach.call_context import Call
from agent_reach.concurrency.deadline_scope import DeadlineScope
from agent_reach.concurrency.shared_loops import select_loop
from agent_reach.concurrency.sync_bridge import (
    CLOSING_MARKER,
    BoundedStream,
    CancelCallback,
    ThreadSafeQueue,
    blocked_loops,
    run_blocking,
)
from agent_reach.concurrency.thread_pool import DaemonThreadPool, schedule_on_loop, to_exception
from agent_reach.errors import Reject
from agent_reach.handlers.active_calls import AbortSignal, ActiveCalls, CallAbortedError
from agent_reach.handlers.results import JSON_TYPES, consume_result, encode_result

HandlerFunction = Callable[[Any], Any]
JsonBytes = bytes | msgspec.Raw
DoneCallback = Callable[[bytes | Exception | None], object]

MAX_THREADS = 256

logger = logging.getLogger("agent_reach")

_decode_json = msgspec.json.Decoder().decode


class Handler:
    """Wraps `function`. Its home loop is the event loop that is running at construction, if any.

    With `may_use_caller_loop`, an async `function` may run on the loop of its caller while no home loop is running.
    """

    def __init__(self, function: HandlerFunction, *, may_use_caller_loop: bool, max_threads: int = MAX_THREADS) -> None:
        self._function, self._may_use_caller_loop = function, may_use_caller_loop
        self.thread_pool = DaemonThreadPool(max_threads)
        self.active_calls: ActiveCalls = {}
        self._home_loop = asyncio._get_running_loop()
        self._is_async = any(
            inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
            for candidate in (function, type(function).__call__)
        )

    @property
    def is_blocked_by_close(self) -> bool:
        """Whether a sync `close` is blocking the handler's event loop, so that its calls cannot finish."""
        return self._is_async and self._home_loop is not None and blocked_loops.get(self._home_loop) == CLOSING_MARKER

    def copy_for_child_process(self) -> "Handler":
        """Return a handler for the same function, without the threads, loop and calls of the parent process."""
        return Handler(self._function, may_use_caller_loop=self._may_use_caller_loop)

    async def run_call(
        self, payload: JsonBytes, call: Call, abort_signal: AbortSignal | None = None, *, blocking: bool
    ) -> bytes:
        """Return the encoded result. Raise the function's exception, InvalidResultError or TaskNotStartedError.

        An in-process call has no channel to cancel it, so it passes `abort_signal`. It can then also raise
        CallAbortedError, or DeadlineExceeded at `call.deadline`.
        """
        deadline = call.deadline if abort_signal else None
        self.active_calls[entry_key := object()] = call
        try:
            if abort_signal and self._is_async and not blocking:
                loop = asyncio.get_running_loop()
                if self._can_run_on(loop, call):
                    return await self._run_inline(loop, payload, call, abort_signal)
            result_queue: ThreadSafeQueue[Any] = ThreadSafeQueue()
            if abort_signal:
                abort_signal.set_listener(result_queue.put)
            cancel_call = self._start_call(payload, call, None, result_queue.put)
            try:
                return await result_queue.get(deadline, blocking=blocking)  # type: ignore[no-any-return]
            except BaseException:
                cancel_call()
                raise
        finally:
            del self.active_calls[entry_key]

    async def stream_events(
        self, payload: JsonBytes, call: Call, abort_signal: AbortSignal | None = None, *, blocking: bool
    ) -> AsyncGenerator[bytes]:
        """Yield the encoded events. With `abort_signal`, the time until `call.deadline` is the per-event timeout."""
        idle_timeout_seconds = call.deadline - time.monotonic() if abort_signal and call.deadline else None
        event_stream = BoundedStream()
        cancel_call = self._start_call(payload, call, event_stream, event_stream.events.put)
        self.active_calls[event_stream] = call

        def abort_stream(error: CallAbortedError) -> None:
            """Also stop the generator, because the consumer may not be reading."""
            event_stream.abort(error)
            event_stream.close()
            cancel_call()

        if abort_signal:
            abort_signal.set_listener(abort_stream)
        try:
            while True:
                deadline = idle_timeout_seconds and time.monotonic() + idle_timeout_seconds
                event = await event_stream.read_event(deadline, blocking=blocking)
                if event is None:
                    return
                yield event
        finally:
            del self.active_calls[event_stream]
            event_stream.close()
            cancel_call()

    def _can_run_on(self, loop: asyncio.AbstractEventLoop, call: Call) -> bool:
        home_loop = self._home_loop
        return (
            loop is home_loop
            or (self._may_use_caller_loop and not (home_loop and home_loop.is_running()))
            or loop is self._select_loop(call)
        )

    async def _run_inline(
        self, loop: asyncio.AbstractEventLoop, payload: JsonBytes, call: Call, abort_signal: AbortSignal
    ) -> bytes:
        """Await the async function directly in the caller's task."""
        assert call.deadline
        token = call_context.current_call_var.set(call)
        try:
            with DeadlineScope(loop, call.deadline) as scope:
                abort_signal.set_listener(scope.abort_threadsafe)
                result = self._call_function(payload)
                if type(result) is CoroutineType:
                    result = await result
                if type(result) in JSON_TYPES:
                    return encode_result(result)
                return await consume_result(result, None, blocking=False)  # type: ignore[return-value]
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise to_exception(error) from error  # something that the handler awaited was cancelled, not its caller
        except SystemExit as error:
            raise to_exception(error) from error
        finally:
            call_context.current_call_var.reset(token)

    def _start_call(
        self, payload: JsonBytes, call: Call, event_stream: BoundedStream | None, on_done: DoneCallback
    ) -> CancelCallback:
        """Start the function on its event loop or in a worker thread, and return a function that cancels it."""
        context = copy_context()
        context.run(call_context.current_call_var.set, call)
        if self._is_async:
            return schedule_on_loop(
                self._select_loop(call), self._invoke_async(payload, event_stream), on_done, context
            )
        cancel_callbacks: list[CancelCallback] = []
        is_cancelled = False

        def run_sync_handler() -> None:
            if is_cancelled:
                return
            # The thread may outlive its caller. A stream with no reader cannot renew its deadline, so track it as a
            # plain call.
            self.active_calls[entry_key := object()] = replace(call, is_stream=False) if event_stream else call
            try:
                result = context.run(self._call_function, payload)
                if type(result) in JSON_TYPES and not event_stream:
                    on_done(encode_result(result))
                elif isinstance(result, Awaitable | AsyncGenerator):  # from a lambda or a decorator, for example
                    coroutine = consume_result(result, event_stream, blocking=False)
                    loop = self._select_loop(call)
                    cancel_callbacks.append(schedule_on_loop(loop, coroutine, on_done, context.copy()))
                else:
                    on_done(context.run(run_blocking, consume_result(result, event_stream, blocking=True)))
            except BaseException as error:
                on_done(to_exception(error))
            finally:
                del self.active_calls[entry_key]

        def cancel_call() -> None:
            nonlocal is_cancelled
            is_cancelled = True
            for cancel_callback in cancel_callbacks:
                cancel_callback()

        self.thread_pool.submit(run_sync_handler)
        return cancel_call

    async def _invoke_async(self, payload: JsonBytes, event_stream: BoundedStream | None) -> bytes | None:
        return await consume_result(self._call_function(payload), event_stream, blocking=False)

    def _call_function(self, payload: JsonBytes) -> Any:
        try:
            value = _decode_json(payload)
        except msgspec.DecodeError as error:  # such as a number that is out of range
            raise Reject(str(error)) from None
        return self._function(value)

    def _select_loop(self, call: Call) -> asyncio.AbstractEventLoop:
        return select_loop(self._home_loop, call.trace_id)


def log_handler_error(error: Exception, call: Call) -> None:
    logger.error("Handler failed: capability=%s trace_id=%s", call.capability, call.trace_id, exc_info=error)
