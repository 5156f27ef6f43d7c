"""`python -m benchmarks.soak.agent NAME LOG_PATH TOOL_PORT`: an agent that uses the client library and logs each
execution.

A payload is {"id", "seconds", "fails"}.
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from agent_reach import AgentEndpoint, Client, Message
from benchmarks.soak.event_log import ExecutionLogWriter
from benchmarks.soak.fixtures import STREAM_EVENT_COUNT, SUBSCRIBERS, TOOL_AGENT, TOPIC


async def handle_call(writer: ExecutionLogWriter, payload: dict[str, Any]) -> dict[str, str]:
    execution_id = writer.record_execution(payload["id"])
    await asyncio.sleep(payload["seconds"])
    if payload["fails"]:
        raise RuntimeError("the payload asked for a failure")
    return {"run": execution_id}


async def handle_stream(writer: ExecutionLogWriter, payload: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    execution_id = writer.record_execution(payload["id"])
    for index in range(STREAM_EVENT_COUNT):
        yield {"run": execution_id, "number": index}
        await asyncio.sleep(payload["seconds"])
        if payload["fails"]:
            raise RuntimeError("the payload asked for a failure")


def handle_message(writer: ExecutionLogWriter, subscription: str, message: Message) -> None:
    time.sleep(message.payload["seconds"])
    writer.record_execution(message.id, subscription)


def create_tool_server(writer: ExecutionLogWriter, port: int) -> ThreadingHTTPServer:
    class ToolHandler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps({"run": writer.record_execution(payload["id"])}).encode()
            time.sleep(payload["seconds"])
            with suppress(ConnectionError):
                self.send_response_only(500 if payload["fails"] else 200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), ToolHandler)


def main(name: str, log_path: str, tool_port: str) -> None:
    writer, client = ExecutionLogWriter(Path(log_path), name), Client()
    if name == TOOL_AGENT:
        Thread(target=create_tool_server(writer, int(tool_port)).serve_forever, daemon=True).start()
    for subscription, consumers in SUBSCRIBERS.items():
        if name in consumers:
            subscribe = client.subscribe(TOPIC, name=subscription, concurrency=4, lease_seconds=10)
            subscribe(partial(handle_message, writer, subscription))
    client.register(AgentEndpoint(f"{name}-stream", ["stream"]), handler=partial(handle_stream, writer))
    client.register(
        AgentEndpoint(f"{name}-limited", ["limited"], max_concurrency=1), handler=partial(handle_call, writer)
    )
    client.register(AgentEndpoint(name, ["plain", "idempotent"]), handler=partial(handle_call, writer)).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
