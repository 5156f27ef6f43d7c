"""TCP ports on loopback."""

import secrets
import socket
from collections import deque

PORT_RANGE = range(10_000, 32_000)  # below the kernel's ephemeral ports
MAX_RESERVED_PORTS = 200

_reserved_sockets: deque[socket.socket] = deque()


def reserve_port() -> int:
    """Return a free TCP port. Other test processes skip it, because this one binds the UDP port of that number."""
    while True:
        port, reservation = secrets.choice(PORT_RANGE), socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
            continue
        _reserved_sockets.append(reservation)
        if len(_reserved_sockets) > MAX_RESERVED_PORTS:
            _reserved_sockets.popleft().close()
        return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
