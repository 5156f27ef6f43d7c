"""Parses a caller's A2A request as far as routing and ownership checks need. All other values stay raw JSON."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from protocols import jsonrpc
from protocols.a2a import wire
from protocols.a2a.wire import A2aId, A2aResult, Operation, Version
from protocols.jsonrpc import JsonRpcError, is_null
from reach_common import validation
from reach_common.errors import ValidationError, prefix_error_path

MAX_REFERENCE_TASK_IDS = 100
PUSH_NOT_SUPPORTED_MESSAGE = "Push notifications are not supported. Subscribe to the task, or poll it."

RawObject = dict[str, Raw]

_OPERATION_BY_METHOD = {
    (operation.get_method_name(version), version): operation for operation in Operation for version in wire.VERSIONS
}
_PUSH_FIELDS = "pushNotificationConfig", "taskPushNotificationConfig"
_CHECKED_FIELDS = "id", "message", "configuration", "tenant", "taskId", "contextId", "referenceTaskIds", *_PUSH_FIELDS
_CANONICAL_FIELD_NAMES = {name.casefold(): name for name in _CHECKED_FIELDS}
_decode_object = msgspec.json.Decoder(RawObject).decode


class A2aResponse(NamedTuple):
    """One result from an agent: the JSON to forward, and the fields that the relay parsed from it."""

    raw_result: Raw
    result: A2aResult


class A2aRequest(Struct):
    """A caller's request, with the ids that determine its route."""

    operation: Operation
    version: Version
    id: jsonrpc.RequestId
    params: dict[str, Any]
    task_id: str | None = None
    context_id: str | None = None
    reference_task_ids: list[str] = []
    extensions: str = ""  # the value of the caller's A2A-Extensions header
    on_stream_event: Callable[[str, A2aResponse], Awaitable[None]] | None = None  # called with agent_id

    @property
    def is_history_excluded(self) -> bool:
        options = self.params.get("configuration") if self.operation in wire.MESSAGE_OPERATIONS else self.params
        return isinstance(options, dict) and msgspec.json.encode(options.get("historyLength")) == b"0"


class _MessageIds(Struct, rename="camel"):
    task_id: A2aId | None = None
    context_id: A2aId | None = None
    reference_task_ids: Annotated[list[A2aId], Meta(max_length=MAX_REFERENCE_TASK_IDS)] | None = None


class _TaskIdParams(Struct):
    id: A2aId


def parse_request(rpc_request: jsonrpc.Request, declared_version: str) -> A2aRequest:
    """Parse `rpc_request`, or raise `JsonRpcError` or `ValidationError`. An empty `declared_version` means 0.3."""
    if rpc_request.id is msgspec.UNSET:
        raise JsonRpcError(jsonrpc.INVALID_REQUEST, "The request has no id. A2A does not use notifications.")
    version = wire.parse_version(declared_version or "0.3")
    if version is None:
        raise JsonRpcError(wire.VERSION_NOT_SUPPORTED, f"A2A-Version must be {' or '.join(wire.VERSIONS)}.")
    operation = _resolve_operation(rpc_request.method, version)
    with prefix_error_path("params"):
        request = A2aRequest(operation, version, rpc_request.id, parse_object(rpc_request.params, ""))
        request.params.pop("tenant", None)  # the relay has no tenants; an agent's tenant comes from its card
        if operation in wire.MESSAGE_OPERATIONS:
            _parse_message(request)
        elif operation not in (Operation.LIST, Operation.CARD):
            request.task_id = validation.decode_json(msgspec.json.encode(request.params), _TaskIdParams).id
    return request


def parse_object(raw_object: Raw, field_path: str) -> RawObject:
    """Decode a JSON object, and normalize the names of the fields that the relay checks.

    Agents' parsers also accept `task_id` or `TaskID` for `taskId`, and disagree on which duplicate wins. The forwarded
    request is encoded from the returned fields, so an agent cannot read an id that the relay did not check.
    """
    try:
        fields = _decode_object(raw_object)
    except msgspec.DecodeError:
        raise ValidationError(field_path, "must be an object.") from None
    return {
        _CANONICAL_FIELD_NAMES.get(name.replace("_", "").replace("-", "").casefold(), name): fields[name]
        for name in fields
    }


def _resolve_operation(method: str, version: Version) -> Operation:
    if method and (operation := _OPERATION_BY_METHOD.get((method, version))):
        return operation
    if "pushnotificationconfig" in method.lower():
        raise JsonRpcError(wire.PUSH_NOT_SUPPORTED, PUSH_NOT_SUPPORTED_MESSAGE)
    for other_version in wire.VERSIONS:
        if method and (method, other_version) in _OPERATION_BY_METHOD:
            message = f"The method {method} requires the header `A2A-Version: {other_version}`."
            raise JsonRpcError(wire.VERSION_NOT_SUPPORTED, message)
    known_methods = ", ".join(filter(None, (candidate.get_method_name(version) for candidate in Operation)))
    raise JsonRpcError(jsonrpc.METHOD_NOT_FOUND, f"Unknown method. The A2A {version} methods are {known_methods}.")


def _parse_message(request: A2aRequest) -> None:
    """Normalize the message and configuration in `request.params`, and copy the message's ids to `request`."""
    params = request.params
    message = params["message"] = parse_object(params.get("message", jsonrpc.ABSENT), "message")
    if not is_null(params.get("configuration")):
        configuration = params["configuration"] = parse_object(params["configuration"], "configuration")
        if not all(is_null(configuration.get(name)) for name in _PUSH_FIELDS):
            raise JsonRpcError(wire.PUSH_NOT_SUPPORTED, PUSH_NOT_SUPPORTED_MESSAGE)
    if id_fields := {name: message[name] for name in _MessageIds.__struct_encode_fields__ if name in message}:
        with prefix_error_path("message"):
            ids = validation.decode_json(msgspec.json.encode(id_fields), _MessageIds)
        request.task_id, request.context_id = ids.task_id, ids.context_id
        request.reference_task_ids = ids.reference_task_ids or []
