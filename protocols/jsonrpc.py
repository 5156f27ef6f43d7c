"""JSON-RPC 2.0 over HTTP, shared by A2A and MCP. `params` and `result` stay raw JSON."""

from collections.abc import AsyncGenerator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from agent_reach.wire import json_validation, sse
from agent_reach.wire.types import MAX_BODY_BYTES
from routing.transports.agent_protocol import is_event_stream
from routing.transports.base import UpstreamResponse

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

RequestId = int | str | None

ABSENT = Raw()  # the default of an omitted member; empty, so falsy
EMPTY_PARAMS = Raw(b"{}")


class Request(Struct, omit_defaults=True):
    """A JSON-RPC request, or a notification if `id` is unset."""

    jsonrpc: Literal["2.0"]
    method: str
    params: Raw = EMPTY_PARAMS
    id: RequestId | UnsetType = UNSET


class ErrorObject(Struct, omit_defaults=True):
    """The `error` member of a response."""

    code: int
    message: str = ""
    data: Raw = ABSENT


class ServerMessage(Struct):
    """A message from a server: a response (`result` or `error`), or a request or notification (`method`)."""

    jsonrpc: Literal["2.0"]
    id: RequestId = None
    result: Raw = ABSENT
    error: ErrorObject | None = None
    method: str | None = None
    params: Raw = ABSENT


class JsonRpcError(Exception):
    """An error to return as a JSON-RPC response."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data

    def to_response(self, request_id: RequestId) -> dict[str, Any]:
        error = {"code": self.code, "message": self.message} | ({} if self.data is None else {"data": self.data})
        return {"jsonrpc": "2.0", "id": request_id, "error": error}


class MalformedResponse(ValueError):
    """A server's response violates the protocol.

    The message is a predicate such as "not JSON", which callers embed in a sentence. It never quotes the response.
    """


_decode_request = msgspec.json.Decoder(Request).decode
_decode_message = msgspec.json.Decoder(ServerMessage).decode
_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def is_null(value: Raw | None) -> bool:
    """Return whether a JSON member is omitted or null."""
    return not value or bytes(value) == b"null"


def parse_request(body: bytes) -> Request:
    """Parse `body` as one JSON-RPC request, or raise `JsonRpcError`."""
    try:
        return _decode_request(json_validation.check_encoding_and_depth(body))
    except msgspec.ValidationError as error:
        message = f"The request body is not a single JSON-RPC 2.0 request ({str(error)[:200]})."
        raise JsonRpcError(INVALID_REQUEST, message) from None
    except msgspec.DecodeError as error:
        raise JsonRpcError(PARSE_ERROR, f"The request body is not JSON ({error}).") from None
    except ValueError as error:
        raise JsonRpcError(PARSE_ERROR, f"The request body is {error}.") from None


def encode_request(method: str, params: Any, request_id: RequestId | UnsetType = UNSET) -> bytes:
    """Encode a request, or a notification if `request_id` is omitted."""
    return _encode_json(Request("2.0", method, params, request_id))


def build_success_response(request_id: RequestId, result: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def parse_message(raw_message: bytes) -> ServerMessage:
    """Parse one message from a server, or raise `MalformedResponse`."""
    try:
        message = _decode_message(json_validation.check_encoding_and_depth(raw_message))
    except msgspec.ValidationError:
        raise MalformedResponse("not a JSON-RPC message") from None
    except msgspec.DecodeError:
        raise MalformedResponse("not JSON") from None
    except ValueError as error:
        raise MalformedResponse(str(error)) from None
    if not (message.result or message.error or message.method):
        raise MalformedResponse("a JSON-RPC message with neither result nor error")
    return message


async def iter_messages(response: UpstreamResponse) -> AsyncGenerator[ServerMessage]:
    """Yield the single message of a JSON response, or each message of an SSE response as it arrives.

    Raises `MalformedResponse`, `BodyTooLargeError` or `ProtocolError`.
    """
    if not is_event_stream(response):
        yield parse_message(await response.read(MAX_BODY_BYTES))
        return
    framer = sse.SseFramer()
    while True:
        chunk = await response.read_chunk()
        # At EOF, terminate a last event that lacks its blank line. A truncated event then fails to parse.
        for _, data in sse.parse_events(framer.feed_chunk(chunk or b"\n\n\n")):
            if data.strip():  # an empty event only carries an id to resume from
                yield parse_message(data)
        if not chunk:
            return
