"""Serves an ASGI application on loopback, from a thread with its own event loop."""

import asyncio
import socket
import threading
from concurrent.futures import Future

import uvicorn

TIMEOUT_SECONDS = 30


class AsgiServer:
    """It listens when the constructor returns."""

    def __init__(self, application, port):
        self._listener = socket.create_server(("127.0.0.1", port))
        self._server = uvicorn.Server(uvicorn.Config(application, interface="asgi3", log_config=None, ws="none"))
        self._started, self._kill_requested, self._killed = Future(), Future(), Future()
        threading.Thread(target=asyncio.run, args=[self._serve_until_killed()], daemon=True).start()
        self._started.result(TIMEOUT_SECONDS)

    def kill(self):
        """Close the port and abort every connection, which is what a peer sees when a process is killed."""
        if not self._kill_requested.done():
            self._kill_requested.set_result(None)
        self._killed.result(TIMEOUT_SECONDS)

    async def _serve_until_killed(self):
        """Use the steps of `uvicorn.Server.serve` without its main loop and graceful shutdown, which both sleep."""
        server, config = self._server, self._server.config
        config.load()
        server.lifespan = config.lifespan_class(config)
        await server.startup([self._listener])
        self._started.set_result(None)
        await asyncio.wrap_future(self._kill_requested)
        for tcp_server in server.servers:
            tcp_server.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # an aborted transport closes its socket in the next iteration
        self._killed.set_result(None)
        await server.lifespan.shutdown()
