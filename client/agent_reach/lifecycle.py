"""Lifecycle of registrations and subscriptions: graceful shutdown on `close`, SIGTERM or exit, and fork handling."""

import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401  # (must register its exit hook before ours; see `_handle_sigterm`)
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Protocol, Self

from agent_reach.call_context import Call, current_call
from agent_reach.concurrency import fork
from agent_reach.concurrency.background_loop import get_background_loop
from agent_reach.concurrency.sync_bridge import CLOSING_MARKER, run_blocking
from agent_reach.concurrency.thread_pool import start_daemon_thread
from agent_reach.errors import InvalidRequest
from agent_reach.service_status import ServiceStatus

EXIT_POLL_INTERVAL_SECONDS = 0.2


class BackgroundService(Protocol):
    """A registration or subscription that runs on the background loop."""

    status: ServiceStatus
    is_started: bool

    async def drain(self, excluded_call_id: str | None, *, accept_nested_calls: bool) -> None: ...

    async def stop(self) -> None: ...

    def copy_for_child_process(self) -> Self | None: ...


_open_handles: list["ServiceHandle"] = []
_terminating_pids: set[int] = set()  # by PID, so that a forked child does not inherit the state


class ServiceHandle:
    """Controls a BackgroundService, which runs until `close` or process exit even if the handle is dropped."""

    default_close_timeout_seconds: float | None = None

    def __init__(self, service: BackgroundService) -> None:
        self._service = service
        self._is_context_managed = False
        _open_handles.append(self)
        _install_sigterm_handler()

    def wait_ready(self, timeout: float | None = 30) -> Self:
        """Wait up to `timeout` seconds until the service can receive work. Raise ReachError if it was rejected."""
        self._service.status.wait_ready(timeout)
        return self

    def serve_forever(self) -> None:
        """Block until Ctrl-C, or until another thread calls `close`."""
        try:
            while self in _open_handles or os.getpid() in _terminating_pids:  # on SIGTERM, wait for the process to exit
                time.sleep(EXIT_POLL_INTERVAL_SECONDS)
        except KeyboardInterrupt:
            self.close()

    def close(self, timeout: float | None = None) -> None:
        """Stop accepting work, wait for the work in flight, and deregister.

        Wait for each call until its deadline, or for `timeout` seconds if that is shorter.
        """
        _check_timeout(timeout)
        closing = _close_handles([self], current_call(), timeout)
        run_blocking(get_background_loop().run_task(closing, blocking=True), lambda: CLOSING_MARKER)

    async def aclose(self, timeout: float | None = None) -> None:  # noqa: ASYNC109
        """Async version of `close`."""
        _check_timeout(timeout)
        await get_background_loop().run_task(_close_handles([self], current_call(), timeout), blocking=False)

    def __enter__(self) -> Self:
        self._is_context_managed = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _keep_in_process_calls(self) -> None:
        """Keep serving in-process calls after the next close, for the requests that the host server still drains."""


def get_open_handles() -> list[ServiceHandle]:
    return list(_open_handles)


def register_multiprocessing_finalizer() -> None:
    """Close all handles when a multiprocessing child exits, since it does not run `atexit` hooks."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        util = import_module("multiprocessing.util")
        if multiprocessing.parent_process():
            util.Finalize(None, _close_all_handles, exitpriority=0)
        else:  # a forkserver child imports the main module first, and then discards its finalizers
            util.register_after_fork(
                _close_all_handles, lambda _: util.Finalize(None, _close_all_handles, exitpriority=0)
            )


def _check_timeout(timeout: object) -> None:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise InvalidRequest(f"timeout must be None or a number of seconds >= 0, not {timeout!r}.", "invalid_request")


async def _close_handles(
    handles: list[ServiceHandle], closing_call: Call | None, timeout_seconds: float | None = None
) -> None:
    """Drain all `handles` before stopping any, because a call in flight on one may call another.

    `closing_call` is the call whose handler requested the close, and is not waited for.
    """
    handles = [handle for handle in handles if handle in _open_handles]
    excluded_call_id = closing_call.id if closing_call else None

    async def drain_service(handle: ServiceHandle) -> None:
        drain_timeout_seconds = handle.default_close_timeout_seconds if timeout_seconds is None else timeout_seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_timeout_seconds):
                await handle._service.drain(excluded_call_id, accept_nested_calls=len(handles) > 1)

    await asyncio.gather(*map(drain_service, handles))
    await asyncio.gather(*(handle._service.stop() for handle in handles))
    for handle in handles:
        if handle in _open_handles:
            _open_handles.remove(handle)


@atexit.register
def _close_all_handles() -> None:
    if handles := [handle for handle in _open_handles if handle._service.is_started]:
        run_blocking(get_background_loop().run_task(_close_handles(handles, None), blocking=True))


def _install_sigterm_handler() -> None:
    """Handle SIGTERM, unless the program set a handler outside an event loop: then `atexit` closes the handles."""
    if threading.current_thread() is not threading.main_thread():
        return
    handler = signal.getsignal(signal.SIGTERM)
    if handler is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _handle_sigterm)
        return
    is_installed = handler is _handle_sigterm or isinstance(handler, _ChainedSigtermHandler)
    if callable(handler) and not is_installed and asyncio._get_running_loop():
        signal.signal(signal.SIGTERM, _ChainedSigtermHandler(handler))


class _ChainedSigtermHandler:
    """Closes the open handles, and then forwards SIGTERM to the handler of an async server.

    uvicorn imports the application inside its event loop. After its shutdown it restores the default action and raises
    the signal again, which runs no exit hook. Closing first also keeps the loop and the lifespan's resources available
    to the calls in flight.
    """

    def __init__(self, server_handler: Callable[[int, FrameType | None], object]) -> None:
        self.server_handler = server_handler
        self._is_closing = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_closing:  # a worker gets one signal from the service manager, and one from its parent
            return
        loop = asyncio._get_running_loop()
        handles = [handle for handle in _open_handles if handle._service.is_started and not handle._is_context_managed]
        if not (loop and handles):
            self.server_handler(signal_number, frame)
            return

        def forward_signal(_: object) -> None:
            self._is_closing = False
            with suppress(RuntimeError):  # the event loop is closed, so the server has stopped
                loop.call_soon_threadsafe(self.server_handler, signal_number, None)

        self._is_closing = True
        for handle in handles:
            handle._keep_in_process_calls()
        get_background_loop().start_task(_close_handles(handles, None), forward_signal)


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    """Close all handles before the process terminates. A second SIGTERM terminates it immediately."""

    def close_and_exit() -> None:
        try:
            _close_all_handles()
        finally:
            os.kill(os.getpid(), signal_number)
            os._exit(128 + signal_number)  # PID 1 of a container ignores the signal

    signal.signal(signal_number, signal.SIG_DFL)
    start_daemon_thread(close_and_exit)
    _terminating_pids.add(os.getpid())
    # If the main thread exits meanwhile, as uvicorn's does, block it before Python shuts down the thread pools that
    # handlers use. `atexit` runs too late for that, and there is no public hook. `close_and_exit` ends the process.
    with suppress(RuntimeError):  # the interpreter is already shutting down
        threading._register_atexit(_wait_for_termination)  # type: ignore[attr-defined]


def _wait_for_termination() -> None:
    while os.getpid() in _terminating_pids:  # false in a child that a handler has forked
        time.sleep(EXIT_POLL_INTERVAL_SECONDS)


@fork.register_restore_hook
def _detach_from_parent() -> None:
    """Detach the child from the parent's services. It can still call its own copy of an endpoint's handler."""
    for handle in list(_open_handles):
        fork.prevent_finalization(handle._service)
        if child_service := handle._service.copy_for_child_process():
            handle._service = child_service
        else:
            _open_handles.remove(handle)
    if (handler := signal.getsignal(signal.SIGTERM)) is _handle_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    elif isinstance(handler, _ChainedSigtermHandler):
        signal.signal(signal.SIGTERM, handler.server_handler)
