"""Primitives that let one coroutine serve both sync and async callers.

Shared logic is a coroutine with a `blocking` parameter. Async code awaits it with `blocking=False`. Sync code passes
`blocking=True`: every wait then blocks the thread instead of suspending, so `run_blocking` can run the coroutine to
completion without an event loop.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

CancelCallback = Callable[[], object]

MAX_BUFFERED_EVENTS = 8
POLL_INTERVAL_SECONDS = 0.01
CLOSING_MARKER = "closing"  # the value in `blocked_loops` for a loop that a sync `close` is blocking

# Event loops that a sync call is blocking, each with that call's marker. They cannot run work that the call waits for.
blocked_loops: dict[asyncio.AbstractEventLoop, str] = {}


class DeadlineExceeded(Exception):
    """A wait reached its deadline. Distinct from TimeoutError, which a handler can also raise."""


def run_blocking(coroutine: Coroutine[Any, Any, T], get_marker: Callable[[], str] = str) -> T:
    """Run `coroutine`, which must never suspend, and return its result.

    If this thread has a running event loop, record it in `blocked_loops` with the value of `get_marker()` meanwhile.
    """
    loop = asyncio._get_running_loop()
    if loop:
        blocked_loops[loop] = get_marker()
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        if loop:
            blocked_loops.pop(loop, None)
    raise AssertionError("A coroutine suspended although it was called with blocking=True.")


async def sleep(seconds: float, *, blocking: bool) -> None:
    if blocking:
        time.sleep(seconds)  # noqa: ASYNC251
    else:
        await asyncio.sleep(seconds)


async def run_callback(callback: Callable[[T], Any], argument: T, *, blocking: bool) -> Any:
    """Return `callback(argument)`. An async caller may pass an async `callback`."""
    result = callback(argument)
    return await result if isawaitable(result) and not blocking else result


async def wait_until(is_done: Callable[[], bool]) -> None:
    """Poll `is_done`, for a condition that other threads change without notification."""
    while not is_done():  # noqa: ASYNC110
        await asyncio.sleep(POLL_INTERVAL_SECONDS)


class ThreadSafeQueue(Generic[T]):
    """A multi-producer, single-consumer queue whose consumer can be sync or async. `get` raises queued exceptions."""

    __slots__ = ("_queue", "_wake_consumer")

    def __init__(self) -> None:
        self._queue: SimpleQueue[T | Exception] = SimpleQueue()
        self._wake_consumer: Callable[[], object] | None = None

    def put(self, item: T | Exception) -> None:
        self._queue.put(item)
        if wake_consumer := self._wake_consumer:
            with suppress(RuntimeError):  # the consumer's event loop is closed
                wake_consumer()

    async def get(self, deadline: float | None = None, *, blocking: bool) -> T:
        """Return the next item. Raise DeadlineExceeded at `deadline`, a `time.monotonic` value."""
        try:
            if blocking:
                item = self._queue.get(timeout=deadline and max(0, deadline - time.monotonic()))
            else:
                while self._queue.empty() and (deadline is None or time.monotonic() < deadline):
                    await self._wait_for_item(deadline)
                item = self._queue.get_nowait()
        except Empty:
            raise DeadlineExceeded from None
        if isinstance(item, Exception):
            raise item
        return item

    async def _wait_for_item(self, deadline: float | None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._wake_consumer = partial(loop.call_soon_threadsafe, resolve_future, waiter)
        timer = deadline and loop.call_later(deadline - time.monotonic(), resolve_future, waiter)
        try:
            if self._queue.empty():
                await waiter
        finally:
            self._wake_consumer = None
            if timer:
                timer.cancel()


class BoundedStream:
    """A stream's events, ended by None or an exception. The writer waits once `MAX_BUFFERED_EVENTS` are unread."""

    def __init__(self) -> None:
        self.events: ThreadSafeQueue[bytes | None] = ThreadSafeQueue()
        self._write_credits: ThreadSafeQueue[None] = ThreadSafeQueue()
        self._abort_error: Exception | None = None
        for _ in range(MAX_BUFFERED_EVENTS):
            self._write_credits.put(None)

    async def write_event(self, event: bytes, *, blocking: bool) -> None:
        await self._write_credits.get(blocking=blocking)
        self.events.put(event)

    async def read_event(self, deadline: float | None = None, *, blocking: bool) -> bytes | None:
        if self._abort_error:
            raise self._abort_error
        event = await self.events.get(deadline, blocking=blocking)
        self._write_credits.put(None)
        return event

    def abort(self, error: Exception) -> None:
        """Make the reader raise `error` instead of returning the buffered events. Thread-safe."""
        self._abort_error = error
        self.events.put(error)

    def close(self) -> None:
        """Close the reader's side. This unblocks a writer that runs in a thread, and so cannot be cancelled."""
        self._write_credits.put(DeadlineExceeded())


def resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
