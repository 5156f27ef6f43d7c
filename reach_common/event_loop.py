"""An event loop on which a hung DNS lookup blocks only the connections to that hostname.

Other event loops run every lookup in a small shared thread pool, and uvloop does so even for a literal IP address. Two
hung lookups would then make every agent appear unreachable.
"""

import asyncio
import errno
import socket
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import uvloop

from agent_reach.concurrency.thread_pool import TaskNotStartedError, start_daemon_thread

_pending_lookups: dict[tuple[Any, ...], Future[Any]] = {}  # shared by all loops, since a lookup can outlive its loop


class DnsIsolatingEventLoop(uvloop.Loop):
    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        with suppress(socket.gaierror):
            return socket.getaddrinfo(host, port, family, type, proto, flags | socket.AI_NUMERICHOST)
        return await asyncio.wrap_future(_start_lookup(host, port, family, type, proto, flags))


def _start_lookup(*arguments: Any) -> Future[Any]:
    """Run `getaddrinfo(*arguments)` in a new thread, or return the future of an identical lookup in progress."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the others
    if (pending_future := _pending_lookups.setdefault(arguments, future)) is not future:
        return pending_future
    future.add_done_callback(lambda _: _pending_lookups.pop(arguments))

    def run_lookup() -> None:
        try:
            future.set_result(socket.getaddrinfo(*arguments))
        except Exception as error:
            future.set_exception(error)

    try:
        start_daemon_thread(run_lookup)
    except TaskNotStartedError:
        future.set_exception(OSError(errno.ENOMEM, "no thread can be started"))
    return future
