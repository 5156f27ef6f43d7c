"""Sends one attempt's JSON-RPC requests to an A2A agent, and classifies its errors."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from copy import copy
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import PoolMember
from protocols import jsonrpc
from protocols.a2a import wire
from protocols.a2a.card_parser import Interface
from protocols.a2a.request_parser import A2aResponse
from protocols.a2a.wire import Operation, Version
from protocols.transport_errors import TRANSPORT_ERRORS
from reach_common.redaction import TextKind, redact_secrets
from routing.call import Call
from routing.transports.agent_protocol import MAX_ERROR_BYTES, build_request_headers, read_response
from routing.transports.base import UpstreamResponse
from routing.transports.connector import UpstreamConnector
from routing.transports.sse_forwarding import read_next_chunk

RESERVED_ERROR_CODES = range(-32768, -31999)  # reserved by JSON-RPC; any other code is an application-level rejection
CALLER_ERROR_CODES = {
    jsonrpc.PARSE_ERROR,
    jsonrpc.INVALID_REQUEST,
    jsonrpc.METHOD_NOT_FOUND,
    jsonrpc.INVALID_PARAMS,
    wire.TASK_NOT_FOUND,
    wire.TASK_NOT_CANCELABLE,
    wire.PUSH_NOT_SUPPORTED,
    wire.UNSUPPORTED_OPERATION,
    wire.CONTENT_TYPE_NOT_SUPPORTED,
    wire.EXTENDED_AGENT_CARD_NOT_CONFIGURED,
    wire.EXTENSION_SUPPORT_REQUIRED,
}


class AttemptFinished(Exception):
    """The attempt cannot continue. Its outcome has already been recorded."""


RPC_ERRORS = AttemptFinished, *TRANSPORT_ERRORS


def build_headers(version: Version, token: str | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json", "Accept": "application/json", "A2A-Version": version}
    return headers | ({"Authorization": f"Bearer {token}"} if token else {})


def add_tenant(params: dict[str, Any], interface: Interface) -> dict[str, Any]:
    return params | {"tenant": interface.tenant} if interface.tenant else params


class A2aRpcClient:
    """A JSON-RPC client for one attempt at one agent. Its requests raise `RPC_ERRORS`."""

    def __init__(
        self,
        connector: UpstreamConnector,
        call: Call,
        member: PoolMember,
        attempt: Attempt,
        version: Version,
        interface: Interface,
    ) -> None:
        self._connector, self._call, self.attempt = connector, call, attempt
        self.version, self._interface = version, interface
        self.headers = build_request_headers(call, member, attempt) | build_headers(version, member.host.token)

    def detach_from_call(self, timeout_seconds: float) -> None:
        """Record all further outcomes in a copy of the attempt, so that they affect neither call nor endpoint."""
        now = time.monotonic()
        self._call = replace(self._call, deadline=now + timeout_seconds)
        self.attempt = replace(self.attempt, started_at=now, outcome=Outcome.ABANDONED)

    def create_detached_copy(self, timeout_seconds: float) -> "A2aRpcClient":
        """Return a detached client for the same agent, for a request that is not part of the attempt."""
        client = copy(self)
        client.detach_from_call(timeout_seconds)
        # The call's deadline does not apply to this request.
        client.headers = {name: value for name, value in self.headers.items() if name != "Reach-Timeout-Ms"}
        return client

    async def send_request(
        self, operation: Operation, params: dict[str, Any], request_id: jsonrpc.RequestId = 1
    ) -> A2aResponse:
        """Send a request, and return its first response."""
        async with aclosing(self.iter_responses(operation, params, request_id)) as responses:
            return await anext(responses)

    async def iter_responses(
        self, operation: Operation, params: dict[str, Any], request_id: jsonrpc.RequestId = 1
    ) -> AsyncGenerator[A2aResponse]:
        """Send a request, and yield its responses, of which there is at least one."""
        method = operation.get_method_name(self.version)
        body = jsonrpc.encode_request(method, add_tenant(params, self._interface), request_id)
        is_streaming = operation in wire.STREAMING_OPERATIONS
        connection = await self._connector.open_connection(self._interface.url, self._call.deadline, self.attempt)
        if connection is None:
            raise AttemptFinished
        try:
            self.attempt.mark_sent()
            headers = self.headers | {"Accept": "text/event-stream"} if is_streaming else self.headers
            response: UpstreamResponse = await connection.send("POST", headers, body)
            if not 200 <= response.status < 300:
                await self._record_http_error(response, operation)
                raise AttemptFinished
            self.attempt.mark_acknowledged()
            is_empty = True
            body_reader = _IdleTimeoutResponse(response, self._call, self.attempt) if is_streaming else response
            async for message in jsonrpc.iter_messages(body_reader):
                if message.error:
                    self._record_rpc_error(message.error, operation)
                    raise AttemptFinished
                is_empty = False
                result = redact_secrets(message.result, self.attempt.secrets, TextKind.RESULT)
                yield A2aResponse(result, wire.parse_result(result, operation, self.version))
            if is_empty:
                raise jsonrpc.MalformedResponse("a stream with no events")
        finally:
            connection.close()

    def begin_stream(self) -> None:
        """Claim the caller's stream, or raise `AttemptFinished` if another attempt has it. Call before each event."""
        attempt = self.attempt
        assert attempt.begin_stream
        if self._call.state.winner is not attempt and not attempt.begin_stream():
            raise AttemptFinished

    async def _record_http_error(self, response: UpstreamResponse, operation: Operation) -> None:
        attempt = self.attempt
        await read_response(response, self._call, attempt)
        # Some servers send a JSON-RPC error with an HTTP error status. A 404 for an unknown task is not a wrong URL.
        with suppress(jsonrpc.MalformedResponse):
            body = await response.read(MAX_ERROR_BYTES) if response.status == 404 else attempt.upstream_body
            if isinstance(body, bytes | Raw) and (error := jsonrpc.parse_message(bytes(body)).error):
                self._record_rpc_error(error, operation)

    def _record_rpc_error(self, error: jsonrpc.ErrorObject, operation: Operation) -> None:
        attempt, reason = self.attempt, f"returned JSON-RPC error {error.code}"
        is_send_unsupported = error.code == jsonrpc.METHOD_NOT_FOUND and operation in wire.MESSAGE_OPERATIONS
        if is_send_unsupported or error.code == wire.VERSION_NOT_SUPPORTED:
            reason += f": the agent does not support A2A {self.version}, which its card lists"
            attempt.mark_failed(Outcome.MISADDRESSED, reason)
        elif error.code in CALLER_ERROR_CODES or error.code not in RESERVED_ERROR_CODES:
            attempt.mark_failed(Outcome.REJECTED, reason)
            message = redact_secrets(error.message, attempt.secrets, TextKind.ERROR)
            data = redact_secrets(error.data, attempt.secrets, TextKind.ERROR)
            # omit_defaults compares by identity.
            error = jsonrpc.ErrorObject(error.code, message, data or jsonrpc.ABSENT)
            attempt.native_response, attempt.upstream_body = error, Raw(msgspec.json.encode(error))
        else:  # withhold the text, as for a 5xx: the official server puts any exception's message in it
            attempt.mark_failed(Outcome.ERROR, reason)
            attempt.upstream_body = None


class _IdleTimeoutResponse:
    """Wraps a streaming response, and ends the attempt when the idle timeout expires."""

    def __init__(self, response: UpstreamResponse, call: Call, attempt: Attempt) -> None:
        self._response, self._call, self._attempt = response, call, attempt
        self.status: int = response.status
        self.headers: Mapping[str, str] = response.headers

    async def read(self, max_bytes: int) -> bytes:
        return await self._response.read(max_bytes)

    async def read_chunk(self) -> bytes:
        if (chunk := await read_next_chunk(self._response, self._call, self._attempt)) is None:
            raise AttemptFinished
        return chunk
