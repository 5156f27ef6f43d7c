"""The library's event loop, which runs in a dedicated thread.

Registrations, their HTTP servers and their consumers run on it. User code never does, so heartbeats and health checks
continue while the program is busy.
"""

import asyncio
import os
import selectors
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from agent_reach.concurrency import fork
from agent_reach.concurrency.sync_bridge import CancelCallback, ThreadSafeQueue
from agent_reach.concurrency.thread_pool import run_in_thread, schedule_on_loop, start_daemon_thread

T = TypeVar("T")


class BackgroundEventLoop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> Any:
        """Resolve in a daemon thread. The default executor rejects work once the main thread has exited."""
        return await run_in_thread(partial(socket.getaddrinfo, *args, **kwargs))


class BackgroundLoopThread:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.loop = BackgroundEventLoop(self._selector)
        start_daemon_thread(self.loop.run_forever)

    def start_task(
        self, coroutine: Coroutine[Any, Any, T], on_done: Callable[[T | Exception], object] = lambda _: None
    ) -> CancelCallback:
        """Schedule `coroutine` with an empty context. `on_done` receives its result or exception."""
        return schedule_on_loop(self.loop, coroutine, on_done, Context())

    async def run_task(self, coroutine: Coroutine[Any, Any, T], *, blocking: bool) -> T:
        """Run `coroutine` on the background loop, and return its result."""
        result_queue: ThreadSafeQueue[T] = ThreadSafeQueue()
        cancel_task = self.start_task(coroutine, result_queue.put)
        try:
            return await result_queue.get(blocking=blocking)
        except BaseException:  # such as KeyboardInterrupt
            cancel_task()
            raise

    def release_inherited_sockets(self) -> None:
        """In a forked child, release the sockets that would keep the parent's connections and port open.

        The descriptors are redirected to `os.devnull` rather than closed, because their socket objects still exist.
        """
        devnull_fd = os.open(os.devnull, os.O_RDWR)
        for fd in list(self._selector.get_map()):
            with suppress(OSError):
                os.dup2(devnull_fd, fd, inheritable=False)  # type: ignore[arg-type]
        os.close(devnull_fd)
        self.loop.set_exception_handler(lambda loop, context: None)


_lock = threading.Lock()
_instance: BackgroundLoopThread | None = None


def get_background_loop() -> BackgroundLoopThread:
    global _instance
    if _instance is None:
        with _lock:
            _instance = _instance or BackgroundLoopThread()
    return _instance


@fork.register_reset_hook
def _discard_inherited_loop() -> None:
    global _instance, _lock
    if _instance:
        _instance.release_inherited_sockets()
        fork.prevent_finalization(_instance)
    _instance, _lock = None, threading.Lock()
