"""The listening socket. It accepts connections only while the relay can serve them, so callers can fail over."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from agent_reach.concurrency.background_tasks import BackgroundTasks

MAX_EXTRA_ACCEPTS = 4  # unbounded, an overloaded relay would spend all its time rejecting requests
SO_BINDTOIFINDEX = 62  # from <asm-generic/socket.h>; the socket module has it only from Python 3.12
UNUSED_INTERFACE_INDEX = 2**31 - 1
# Inherited by each connection. By default the kernel queues megabytes of unsent data, which a caller that does not read
# would hold, and which would hide a slow reader's progress from the write timeout.
MAX_UNSENT_BYTES = 64 * 1024


def bind_listener(host: str, port: int) -> socket.socket:
    """Return a socket that is bound but not listening, or exit.

    During start-up, connections are refused, so callers fail over to another relay and do not wait.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
        if ":" in host:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        sys.exit(format_listen_error(host, port, error))
    return listener


def format_listen_error(host: str, port: int, error: Exception) -> str:
    return f"Cannot listen on {host}:{port}. Choose another --host or --port. {error}"


class BatchAcceptor:
    """A protocol factory that accepts up to MAX_EXTRA_ACCEPTS more connections for each one that the loop accepts.

    uvloop accepts one connection per iteration. Under load iterations are long, so new connections would wait for
    seconds in the accept queue, where no deadline applies, while established ones are served immediately.
    """

    def __init__(self, listener: socket.socket, protocol_factory: Callable[..., asyncio.Protocol]) -> None:
        self._listener, self._protocol_factory = listener, protocol_factory
        self._connect_tasks = BackgroundTasks()
        listener.setblocking(False)

    def __call__(self, **arguments: Any) -> asyncio.Protocol:
        create_protocol = partial(self._protocol_factory, **arguments)
        with suppress(OSError):  # an empty accept queue; or no free descriptor, which the loop's own accept handles
            for _ in range(MAX_EXTRA_ACCEPTS):
                connection, _ = self._listener.accept()
                self._connect_tasks.start(_attach_protocol(connection, create_protocol))
        return create_protocol()


async def _attach_protocol(connection: socket.socket, protocol_factory: Callable[[], asyncio.Protocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol_factory, connection)
    except OSError:  # the client has already disconnected
        connection.close()


def refuse_new_connections(listener: socket.socket) -> None:
    """Refuse new handshakes, while those that have begun can still complete and be accepted.

    Closing a port resets the connections in its accept queue, and their callers cannot know that nothing was read.
    A listener that is bound to a nonexistent interface matches no new SYN, so the kernel refuses those.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # before Linux 5.7 it needs CAP_NET_RAW, and the accept queue is then reset
            listener.setsockopt(socket.SOL_SOCKET, SO_BINDTOIFINDEX, UNUSED_INTERFACE_INDEX)
