"""The HTTP server of a relay, and its graceful shutdown."""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from django.conf import settings

from reach_common.errors import Problem
from reach_common.http.timeouts import TimeoutMonitor, Timeouts
from reach_common.http.websocket_protocol import WebSocketProtocol
from reach_project.application import RelayApplication
from reach_project.secret_key.fencing import RotationWatcher
from reach_project.server.http_protocol import HttpProtocol
from reach_project.server.listener import BatchAcceptor, refuse_new_connections
from reach_project.server.process import schedule_exit
from routing.lifecycle import RelayLifecycle

LISTEN_BACKLOG = 4096
LAME_DUCK_SECONDS = 3  # in production, /readyz fails this long before the port closes, so that proxies fail over
ACCEPT_DRAIN_SECONDS = 0.5  # the end of that period, in which clients that have connected send their requests
FLUSH_RESERVE_SECONDS = 10  # reserved for flushing after calls are interrupted; at most half the grace period
EXIT_MARGIN_SECONDS = 1  # the process ends this long before the grace period does, and so before a SIGKILL
CANCELLATION_SECONDS = 1  # for interrupted requests to record their outcome
THREAD_JOIN_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.1

logger = logging.getLogger(__name__)


class RelayServer(uvicorn.Server):
    """uvicorn's server with connection timeouts, a start-up banner and a bounded graceful shutdown."""

    def __init__(
        self,
        application: RelayApplication,
        listener: socket.socket,
        timeouts: Timeouts,
        grace_seconds: float,
        banner: str,
        may_print_banner: Callable[[], bool],
    ) -> None:
        config = uvicorn.Config(
            application,
            loop="reach_common.event_loop:DnsIsolatingEventLoop",
            http=BatchAcceptor(listener, HttpProtocol),  # type: ignore[arg-type]
            ws=WebSocketProtocol,
            lifespan="on",
            backlog=LISTEN_BACKLOG,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws_max_size=4096,
        )
        super().__init__(config)
        self._listener, self._banner, self._may_print_banner = listener, banner, may_print_banner
        self._lifecycle = application.services.get(RelayLifecycle)
        self._rotation_watcher = application.services.get(RotationWatcher)
        self._timeout_monitor = TimeoutMonitor(self.server_state.connections, timeouts)  # type: ignore[arg-type]
        self._grace_seconds = grace_seconds
        self._drain_deadline = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._listener.dup()])
        try:
            self._listener.listen(LISTEN_BACKLOG)  # uvloop has already called listen(), but ignores a failure
        except OSError:
            await self.lifespan.shutdown()
            raise
        self._timeout_monitor.schedule_check()
        while not (self._may_print_banner() or self.should_exit):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        print(self._banner, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start a graceful shutdown, or exit immediately on a second signal.

        uvicorn's handler would re-raise the signal afterwards, and the child processes would not be stopped.
        """
        if self.should_exit:
            os._exit(self._get_exit_status())
        self._lifecycle.is_ready, self.should_exit = False, True
        grace_seconds = self._grace_seconds
        self._drain_deadline = time.monotonic() + grace_seconds - min(FLUSH_RESERVE_SECONDS, grace_seconds / 2)
        reason = f"the shutdown grace period of {grace_seconds:g} s is ending."
        schedule_exit(grace_seconds - EXIT_MARGIN_SECONDS, reason, self._get_exit_status())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain requests until the deadline, then interrupt the rest.

        uvicorn's method would log a traceback and send a plain 500.
        """
        self._lifecycle.shutdown_event.set()
        self._timeout_monitor.timeouts = self._timeout_monitor.timeouts.shorten_for_shutdown()
        await self._stop_accepting()
        try:
            async with asyncio.timeout(self._drain_deadline - time.monotonic()):
                await self._wait_for_requests()
        except TimeoutError:
            await self._interrupt_requests()
        await self.lifespan.shutdown()
        if self.server_state.tasks:  # blocked in threads; closing the loop would log a traceback for each
            os._exit(self._get_exit_status())
        schedule_exit(THREAD_JOIN_SECONDS, "a thread is still waiting for a store or a tool.", self._get_exit_status())

    async def _stop_accepting(self) -> None:
        self.server_state.lame_duck = True  # a connection that is accepted from now on serves one request
        if settings.PRODUCTION:
            for caller_connection in list(self.server_state.connections):
                caller_connection.retire(within=LAME_DUCK_SECONDS)
            await asyncio.sleep(LAME_DUCK_SECONDS - ACCEPT_DRAIN_SECONDS)
            refuse_new_connections(self._listener)
            await asyncio.sleep(ACCEPT_DRAIN_SECONDS)
        for server in self.servers:
            server.close()
        self._listener.close()
        for caller_connection in list(self.server_state.connections):
            caller_connection.shutdown()

    async def _wait_for_requests(self) -> None:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)  # for connections that were accepted and have no protocol yet
        while self.server_state.connections or self.server_state.tasks:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        await self._lifecycle.wait_for_detached_work()

    async def _interrupt_requests(self) -> None:
        """Disconnect the remaining HTTP requests, which cancels their calls."""
        grace_setting = f"REACH_SHUTDOWN_GRACE_SECONDS={self._grace_seconds:g}"
        logger.warning("Interrupting the remaining requests, to exit within %s.", grace_setting)
        detail = f"The relay shut down before this request finished ({grace_setting}). It may have run."
        for caller_connection in list(self.server_state.connections):
            if isinstance(caller_connection, HttpProtocol):
                caller_connection.interrupt_response(Problem("unavailable", detail, delivered="unknown"))
        await asyncio.sleep(CANCELLATION_SECONDS)

    def _get_exit_status(self) -> int:
        """Return 1 after a rotation of the secret key, so that a process manager restarts the relay."""
        return 1 if self._rotation_watcher.has_stopped_relay else 0
