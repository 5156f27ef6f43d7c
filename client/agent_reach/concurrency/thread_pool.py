"""Daemon threads, and helpers that run work in another thread or event loop.

Daemon threads do not keep the program alive, and unlike a ThreadPoolExecutor they accept work during interpreter
shutdown.
"""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from agent_reach.concurrency import fork
from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.concurrency.sync_bridge import CancelCallback, DeadlineExceeded, ThreadSafeQueue

T = TypeVar("T")

Job = Callable[[], object]

IDLE_TIMEOUT_SECONDS = 60
MAX_THREADS_PER_POOL_KEY = 64

_scheduled_tasks = BackgroundTasks()


class TaskNotStartedError(Exception):
    """The task never ran: no thread could be started, or it was cancelled before its first step."""


class TaskInterruptedError(Exception):
    """The task raised a BaseException that is not an Exception, such as SystemExit or CancelledError."""


def to_exception(error: BaseException) -> Exception:
    return error if isinstance(error, Exception) else TaskInterruptedError(repr(error))


def start_daemon_thread(target: Job) -> None:
    try:
        threading.Thread(target=target, name="agent-reach", daemon=True).start()
    except RuntimeError as error:
        raise TaskNotStartedError from error


def schedule_on_loop(
    loop: asyncio.AbstractEventLoop,
    coroutine: Coroutine[Any, Any, T],
    on_done: Callable[[T | Exception], object],
    context: Context | None = None,
) -> CancelCallback:
    """Schedule `coroutine` on `loop` from any thread, and return a function that cancels it.

    `on_done` receives its result or exception.
    """
    task: asyncio.Task[None]

    async def run_coroutine() -> None:
        try:
            on_done(await coroutine)
        except BaseException as error:
            on_done(to_exception(error))

    def start_task() -> None:
        nonlocal task
        task = _scheduled_tasks.start(run_coroutine())
        task.add_done_callback(on_task_done)

    def on_task_done(task: asyncio.Task[None]) -> None:
        if task.cancelled():  # cancelled before its first step
            coroutine.close()
            on_done(TaskNotStartedError())

    def cancel_task() -> None:
        with suppress(RuntimeError):  # the event loop is closed
            loop.call_soon_threadsafe(lambda: task.cancel())

    loop.call_soon_threadsafe(start_task, context=context)
    return cancel_task


class DaemonThreadPool:
    """A pool that starts threads on demand. Idle threads are reused in LIFO order, for warm CPU caches."""

    def __init__(self, max_threads: int) -> None:
        self.pending_jobs: deque[Job] = deque()
        self._spare_thread_count = max_threads
        self._idle_worker_queues: list[SimpleQueue[Job]] = []
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._idle_worker_queues:
                self._idle_worker_queues.pop().put(job)
            elif self._spare_thread_count:
                worker_queue: SimpleQueue[Job] = SimpleQueue()
                worker_queue.put(job)
                start_daemon_thread(lambda: self._run_worker(worker_queue))
                self._spare_thread_count -= 1
            else:
                self.pending_jobs.append(job)

    def _run_worker(self, worker_queue: SimpleQueue[Job]) -> None:
        while True:
            try:
                worker_queue.get(timeout=IDLE_TIMEOUT_SECONDS)()
            except Empty:
                with self._lock:
                    if worker_queue.empty():
                        self._idle_worker_queues.remove(worker_queue)
                        self._spare_thread_count += 1
                        return
                continue
            with self._lock:
                if self.pending_jobs:
                    worker_queue.put(self.pending_jobs.popleft())
                else:
                    self._idle_worker_queues.append(worker_queue)


async def run_in_thread(
    function: Callable[[], T], pool_key: object = None, deadline: float | None = None, *, blocking: bool = False
) -> T:
    """Run the short blocking `function` in the thread pool for `pool_key`. Raise TimeoutError at `deadline`."""
    result_queue: ThreadSafeQueue[T] = ThreadSafeQueue()

    def run_function() -> None:
        try:
            if deadline is None or time.monotonic() < deadline:
                result_queue.put(function())
        except BaseException as error:
            result_queue.put(to_exception(error))

    try:
        _pools_by_key[pool_key].submit(run_function)
    except TaskNotStartedError:
        run_function()
    try:
        return await result_queue.get(deadline, blocking=blocking)
    except DeadlineExceeded:
        raise TimeoutError("timed out") from None


_pools_by_key: defaultdict[object, DaemonThreadPool] = defaultdict(lambda: DaemonThreadPool(MAX_THREADS_PER_POOL_KEY))
fork.register_reset_hook(_pools_by_key.clear)
