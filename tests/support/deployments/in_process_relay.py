"""Relays inside the test process.

Django has one database setting per process, so only the relays of the active deployment run. Those of another
deployment are suspended: they stop, and restart with new services when that deployment is next used.
"""

import asyncio
import inspect
import logging
import threading
from functools import partial

import uvicorn
from django.core.management import call_command
from uvicorn.server import ServerState

from reach_common.http.websocket_protocol import WebSocketProtocol
from reach_project import bootstrap
from reach_project.application import RelayApplication
from reach_project.container import build_services
from reach_project.server.http_protocol import HttpProtocol
from registry.replication.follower import JournalFollower
from routing.lifecycle import RelayLifecycle
from routing.observability.recorder import Recorder
from tests.support.clients.api_client import ApiClient
from tests.support.clients.asgi_transport import AsgiExchange, build_scope
from tests.support.clients.http_transport import Transport
from tests.support.deployments.deployment import Deployment
from tests.support.deployments.relay_loop import RelayLogHandler, relay_loop
from tests.support.environment import ADMIN_API_KEY
from tests.support.ports import reserve_port

DISCONNECT_TIMEOUT_SECONDS = 0.5  # for a handler to end after its client disconnects; then it is cancelled

logger = logging.getLogger(__name__)


class InProcessServer(Transport):
    """Serves one `RelayApplication` in memory, and also on a loopback port once `get_url` is called."""

    def __init__(self, deployment, port):
        self._deployment, self._port = deployment, port
        self.origin = f"http://127.0.0.1:{port}"
        self.application = None
        self._should_listen = False
        self._tcp_server = None
        self._tcp_state = ServerState()
        self._exchanges_by_task = {}

    def get_url(self):
        self._deployment.activate()
        if not self._should_listen:
            self._should_listen = True
            relay_loop.run_coroutine(self._listen())
        return self.origin

    def open_stream(self, method, path, body, headers, timeout):
        self._deployment.activate()
        if not self.application:
            raise ConnectionRefusedError(f"The relay at {self.origin} is stopped.")
        exchange = AsgiExchange(relay_loop.loop, build_scope(self.origin, method, path, body, headers), body, timeout)
        asyncio.run_coroutine_threadsafe(self._handle_exchange(exchange), relay_loop.loop)
        return exchange

    async def start(self):
        application = RelayApplication(build_services())
        await application.services.get(RelayLifecycle).start()
        self.application = application
        if self._should_listen:
            await self._listen()

    async def stop(self):
        """Disconnect every client, then stop the lifecycle."""
        if not self.application:
            return
        lifecycle, self.application = self.application.services.get(RelayLifecycle), None
        lifecycle.is_ready = False
        lifecycle.shutdown_event.set()
        if self._tcp_server:
            self._tcp_server.close()
        for connection in list(self._tcp_state.connections):
            connection.transport.abort()
        for exchange in self._exchanges_by_task.values():
            exchange.close()
        if handler_tasks := {*self._exchanges_by_task, *self._tcp_state.tasks}:
            _, pending_tasks = await asyncio.wait(handler_tasks, timeout=DISCONNECT_TIMEOUT_SECONDS)
            await _cancel_tasks(pending_tasks)
        await lifecycle.stop()

    async def _handle_exchange(self, exchange):
        task = asyncio.current_task()
        self._exchanges_by_task[task] = exchange
        try:
            await exchange.run_application(self.application)
        except Exception:
            logger.exception("The ASGI application raised an exception")
        finally:
            del self._exchanges_by_task[task]

    async def _listen(self):
        if not self.application:
            return
        config = uvicorn.Config(
            self.application,
            http=HttpProtocol,
            ws=WebSocketProtocol,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws_max_size=4096,
        )
        config.load()
        create_protocol = partial(HttpProtocol, config=config, server_state=self._tcp_state, app_state={})
        self._tcp_server = await relay_loop.loop.create_server(create_protocol, "127.0.0.1", self._port, backlog=1024)


class InProcessRelay(ApiClient):
    """A relay in this process, and a client with its admin API key."""

    def __init__(self, deployment, port):
        super().__init__(InProcessServer(deployment, port or reserve_port()), ADMIN_API_KEY)
        self._deployment = deployment
        self._first_message_index = len(deployment.log_handler.messages)

    @property
    def services(self):
        """The relay's `Services`. They belong to its event loop, so change them only through `run_on_loop`."""
        self._deployment.activate()
        return self.transport.application.services

    @property
    def output(self):
        """What the deployment's relays have logged since this one started."""
        return "".join(f"{message}\n" for message in self._deployment.log_handler.messages[self._first_message_index :])

    def run_on_loop(self, function, *args, **kwargs):
        """Call `function`, which may be async, on the relay's event loop, and return its result."""

        async def call_function():
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        self._deployment.activate()
        return relay_loop.run_coroutine(call_function())

    def flush_recorder(self):
        self.run_on_loop(self.services.get(Recorder).flush)

    def sync_journal(self):
        self.run_on_loop(self.services.get(JournalFollower).sync_journal)

    def stop(self):
        self._deployment.stop_relay(self)

    def restart(self):
        """Replace the relay's in-memory state. Its port and its clients stay valid."""
        self._deployment.activate()
        relay_loop.run_coroutine(self.transport.stop())
        relay_loop.run_coroutine(self.transport.start())


class InProcessDeployment(Deployment):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.relays = []  # those that are running or suspended
        self.log_handler = RelayLogHandler()
        self._activation_lock = threading.RLock()
        self._applied_environment = None

    def start_relay(self, *, config=None, port=None):
        """Start a relay. `config` is the text of a relay.yaml."""
        if self.environment != self._applied_environment:
            self.deactivate()
        config_path = None if config is None else self.write_config(config)
        if not self.is_from_template:
            self.run_in_thread(bootstrap.prepare_deployment, config_path)
        elif config_path:
            self.run_in_thread(call_command, "apply", config_path, verbosity=0)
        self.activate()
        relay = InProcessRelay(self, port)
        relay_loop.run_coroutine(relay.transport.start())
        self.relays.append(relay)
        return relay

    def stop_relay(self, relay):
        self.relays.remove(relay)
        relay_loop.run_coroutine(relay.transport.stop())

    def activate(self):
        with self._activation_lock:
            if Deployment.active is self:
                return
            super().activate()
            self._applied_environment = dict(self.environment)
            logging.root.addHandler(self.log_handler)
            self._activation.callback(logging.root.removeHandler, self.log_handler)
            self._activation.callback(self._suspend_relays)
            for relay in self.relays:
                relay_loop.run_coroutine(relay.transport.start())

    def flush_recorders(self):
        for relay in self.relays:
            relay.flush_recorder()

    def sync_journal(self):
        for relay in self.relays:
            relay.sync_journal()

    def take_tracebacks(self):
        tracebacks, self.log_handler.tracebacks = self.log_handler.tracebacks, []
        return tracebacks

    def _suspend_relays(self):
        """Leave nothing running that could write to the next deployment's database."""

        async def stop_relays():
            await asyncio.gather(*(relay.transport.stop() for relay in self.relays))
            await _cancel_tasks(asyncio.all_tasks() - {asyncio.current_task()})

        relay_loop.run_coroutine(stop_relays())
        relay_loop.loop.wait_for_executor_jobs()


async def _cancel_tasks(tasks):
    while running_tasks := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running_tasks, timeout=0.5)
