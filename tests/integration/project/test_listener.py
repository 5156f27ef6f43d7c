import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack

import uvloop

from reach_project.server.listener import BatchAcceptor

CONNECTION_COUNT = 80
UNPRIVILEGED_SHUTDOWN = """
import os, socket
from reach_project.server.listener import bind_listener, refuse_new_connections

if os.geteuid() == 0:
    os.setuid(65534)
listener = bind_listener("127.0.0.1", 0)
listener.listen()
queued = socket.socket()
queued.connect(listener.getsockname())
refuse_new_connections(listener)
queued.sendall(b"request")
print(listener.accept()[0].recv(100).decode(), os.strerror(socket.socket().connect_ex(listener.getsockname())))
"""


def test_several_queued_connections_are_accepted_per_loop_iteration():
    nodelay_flags = []

    class FakeProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            nodelay_flags.append(transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
            transport.close()

    async def count_iterations_until_accepted():
        acceptor = BatchAcceptor(listener, FakeProtocol)
        server = await asyncio.get_running_loop().create_server(acceptor, sock=listener.dup())
        iteration_count = 0
        while len(nodelay_flags) < CONNECTION_COUNT and iteration_count < 1000:
            await asyncio.sleep(0)
            iteration_count += 1
        server.close()
        return iteration_count

    with socket.create_server(("127.0.0.1", 0), backlog=100) as listener, ExitStack() as clients:
        for _ in range(CONNECTION_COUNT):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        assert uvloop.run(count_iterations_until_accepted()) < 30
    assert len(nodelay_flags) == CONNECTION_COUNT
    assert all(nodelay_flags)


def test_unprivileged_listener_refuses_new_connections_and_keeps_queued_ones():
    output = subprocess.check_output([sys.executable, "-c", UNPRIVILEGED_SHUTDOWN], text=True, timeout=30)
    assert output == "request Connection refused\n"
