"""Raw TCP clients, for requests that an HTTP library would not send."""

import http.client
import json
import socket
from contextlib import suppress
from pathlib import Path

TCP_ESTABLISHED = 1
CHUNKED_HEADERS = {"Transfer-Encoding": "chunked"}
WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "MDEyMzQ1Njc4OWFiY2RlZg==",
}


def format_head(method, path, headers=None, api_key=None):
    headers = {"Host": "127.0.0.1", **({"Authorization": f"Bearer {api_key}"} if api_key else {}), **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode()


def format_post(relay, path, fields, headers=None):
    body = json.dumps(fields).encode()
    return format_head("POST", path, {"Content-Length": len(body), **(headers or {})}, relay.api_key) + body


def open_socket(relay, data=b""):
    """Connect and send `data`. The receive buffer is small, so the relay's writes soon block if nothing reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
    client.settimeout(30)
    client.connect(("127.0.0.1", relay.port))
    client.sendall(data)
    return client


def read_response(client):
    """Return the status and the body."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def read_problem(client):
    status, body = read_response(client)
    return status, json.loads(body)["code"]


def read_until_closed(client):
    received = bytearray()
    with suppress(ConnectionResetError):
        while chunk := client.recv(2**20):
            received += chunk
    return bytes(received)


def is_open_in_relay(relay, client):
    """Return whether the relay's end is still established. The client cannot tell without reading."""
    ports = (relay.port, client.getsockname()[1])
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return any(
        (int(local[-4:], 16), int(remote[-4:], 16)) == ports and int(state, 16) == TCP_ESTABLISHED
        for _, local, remote, state, *_ in rows
    )
