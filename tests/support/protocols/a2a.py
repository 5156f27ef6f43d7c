"""A2A as plain JSON: a caller's requests, and a stub agent whose responses a test configures."""

import asyncio
import json
from dataclasses import dataclass
from uuid import uuid4

from aiohttp import web

from protocols.a2a.wire import TASK_NOT_FOUND
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import StubAgent

CARD_PATH = "/.well-known/agent-card.json"
REQUEST_ID = 7


def open_rpc_stream(client, capability, method, params, headers=None):
    """Send a request without waiting. `method` determines the version. `params` of type bytes is the whole body."""
    request = {"jsonrpc": "2.0", "id": REQUEST_ID, "method": method, "params": params}
    version_header = {} if "/" in method else {"A2A-Version": "1.0"}
    body = params if isinstance(params, bytes) else request
    return client.open_stream("POST", f"/a2a/{capability}", body, version_header | (headers or {}))


def send_rpc(client, capability, method, params, headers=None):
    with open_rpc_stream(client, capability, method, params, headers) as stream:
        return stream.read_response()


def build_message_params(text="hello", **fields):
    return {"message": {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **fields}}


def build_v03_message_params(text="hello", **fields):
    parts = [{"kind": "text", "text": text}]
    return {"message": {"kind": "message", "messageId": str(uuid4()), "role": "user", "parts": parts, **fields}}


def send_message(client, capability, text="hello", **fields):
    return send_rpc(client, capability, "SendMessage", build_message_params(text, **fields))


def stream_message(client, capability, headers=None):
    """Send SendStreamingMessage, and return all its events."""
    return parse_events(send_rpc(client, capability, "SendStreamingMessage", build_message_params(), headers))


def create_task(client, capability, text="hello", **fields):
    response = send_message(client, capability, text, **fields)
    assert "result" in response.json(), response
    return response["result"]["task"]


def get_task(client, capability, task_id):
    return send_rpc(client, capability, "GetTask", {"id": task_id})


def list_tasks(client, capability, **params):
    return send_rpc(client, capability, "ListTasks", params)["result"]["tasks"]


def iter_events(lines):
    return (json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:"))


def parse_events(response):
    assert response.headers["Content-Type"] == "text/event-stream", response
    return list(iter_events(response.data.splitlines()))


def get_error_metadata(response):
    """Return the relay's `code`, `delivered` and `trace_id` from a JSON-RPC error."""
    return response["error"]["data"][0]["metadata"]


def build_task(state="TASK_STATE_COMPLETED", **fields):
    return {"id": str(uuid4()), "contextId": str(uuid4()), "status": {"state": state}, **fields}


def build_result_response(result):
    return web.json_response({"jsonrpc": "2.0", "id": REQUEST_ID, "result": result})


def build_error_response(code, status=200, **fields):
    return web.json_response({"jsonrpc": "2.0", "id": REQUEST_ID, "error": {"code": code, **fields}}, status=status)


async def stream_results(request, *results):
    """Start an SSE response with one event per result, and return it unfinished."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for result in results:
        await response.write(b"data: %s\r\n\r\n" % build_result_response(result).body)
    return response


def respond_with_result(result):
    """Return a handler that always responds with `result`."""

    async def handle_request(request):
        return build_result_response(result)

    return handle_request


def respond_with_task(task):
    """Return a handler that responds to every 1.0 method with `task`. A stream has one event, and never ends."""

    async def handle_request(request):
        method = (await request.json())["method"]
        if method in ("SendStreamingMessage", "SubscribeToTask"):
            await stream_results(request, {"task": task})
            await asyncio.Event().wait()
        return build_result_response({"task": task} if method == "SendMessage" else task)

    return handle_request


class EndlessTaskHandler:
    """The handler of an agent whose one task runs until it is cancelled. `barrier` delays the task's id."""

    def __init__(self, state="TASK_STATE_WORKING", barrier=None, failing_cancel_count=0):
        self.task, self.barrier = build_task(state), barrier
        self._failing_cancel_count, self._cancelled_ids = failing_cancel_count, []

    async def __call__(self, request):
        body = await request.json()
        if body["method"] != "CancelTask":
            if self.barrier:
                await self.barrier.wait()
            return await respond_with_task(self.task)(request)
        if self._failing_cancel_count:
            self._failing_cancel_count -= 1
            return web.Response(status=503)
        self._cancelled_ids.append(body["params"]["id"])
        return build_result_response(self.task | {"status": {"state": "TASK_STATE_CANCELED"}})

    def wait_until_cancelled(self):
        assert wait_until(lambda: self._cancelled_ids) == [self.task["id"]]


@dataclass
class ReceivedRpc:
    id: object
    method: str
    params: dict
    headers: object
    text: str


class StubA2aAgent:
    """By default it creates an A2A 1.0 task for each message. `handler` is an aiohttp handler that replaces that."""

    def __init__(self, handler=None, version="1.0", card_path=CARD_PATH, **card_fields):
        self.handler, self.card_path = handler, card_path
        self.requests = []  # the `ReceivedRpc` of each request but health probes
        self.tasks, self.task_state = {}, "TASK_STATE_COMPLETED"
        self.probe_status = None  # if set, the JSON-RPC health probe gets this status and no body
        self.server = StubAgent(
            make_unique_name("agent"), handler=self._handle_request, path="", route_pattern="/{path:.*}"
        ).start()
        self.id, self.url, self.stop = self.server.id, self.server.url, self.server.stop
        self.interface = {"url": f"{self.url}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": version}
        self.card = {"supportedInterfaces": [self.interface], "capabilities": {"streaming": True}} | card_fields

    @property
    def methods(self):
        return [request.method for request in self.requests]

    async def _handle_request(self, request):
        if request.method == "GET":
            return web.json_response(self.card) if request.path == self.card_path else web.Response(status=404)
        body = await request.json()
        params = body["params"]
        if params.get("id", "").startswith("health-check"):
            return web.Response(status=self.probe_status) if self.probe_status else build_error_response(TASK_NOT_FOUND)
        self.requests.append(ReceivedRpc(body["id"], body["method"], params, request.headers, await request.text()))
        if self.handler:
            return await self.handler(request)
        if "message" in params:
            return build_result_response({"task": self._store_message(params["message"])})
        task = self.tasks.get(params["id"])
        return build_result_response(task) if task else build_error_response(TASK_NOT_FOUND)

    def _store_message(self, message):
        """Return the message's task, whose artifact is this agent's id."""
        artifacts = [{"parts": [{"text": self.id}]}]
        task = self.tasks.get(message.get("taskId")) or build_task(self.task_state, artifacts=artifacts)
        task.update(contextId=message.get("contextId", task["contextId"]), history=[message])
        self.tasks[task["id"]] = task
        return task
