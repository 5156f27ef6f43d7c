"""Converts between A2A versions with the official SDK. Only `translation.py` imports this module, on first use."""

import re
from typing import Any

import msgspec
from a2a import types as types_v1
from a2a.compat.v0_3 import conversions
from a2a.compat.v0_3 import types as types_v03
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic import BaseModel

from protocols.a2a.wire import BARE_TASK_OPERATIONS, MESSAGE_OPERATIONS, Operation, Version

_NAIVE_TIMESTAMP = re.compile(r".*T[\d:.]+")
_INTERRUPTED_STATES = types_v03.TaskState.input_required, types_v03.TaskState.auth_required


def convert_params(raw_params: bytes, operation: Operation, target_version: Version) -> Any:
    params = msgspec.json.decode(raw_params)
    if operation not in MESSAGE_OPERATIONS:  # other operations have the same fields in both versions
        if target_version == "1.0" and params.get("historyLength") == 0:  # 0 means unlimited in 0.3, but none in 1.0
            del params["historyLength"]
        return params
    if target_version == "1.0":
        request = types_v03.SendMessageRequest(id=0, params=types_v03.MessageSendParams.model_validate(params))
        return MessageToDict(conversions.to_core_send_message_request(request))
    core_request = ParseDict(params, types_v1.SendMessageRequest(), ignore_unknown_fields=True)
    core_request.configuration.SetInParent()  # 1.0 blocks by default; 0.3 has no default, so it must be explicit
    return _dump_model(conversions.to_compat_send_message_request(core_request, 0).params)


def convert_result(raw_result: bytes, operation: Operation, target_version: Version, include_history: bool) -> Any:
    result, is_bare_task = msgspec.json.decode(raw_result), operation in BARE_TASK_OPERATIONS
    if target_version == "1.0":
        if not include_history:
            result.pop("history", None)
        response = types_v03.SendStreamingMessageSuccessResponse.model_validate({"result": result})
        status = getattr(response.result, "status", None)
        if status and _NAIVE_TIMESTAMP.fullmatch(status.timestamp or ""):  # valid in 0.3, but not in protobuf
            status.timestamp += "Z"
        core_response = conversions.to_core_stream_response(response)
        return MessageToDict(core_response.task if is_bare_task else core_response)
    envelope = {"task": result} if is_bare_task else result
    stream_response = ParseDict(envelope, types_v1.StreamResponse(), ignore_unknown_fields=True)
    compat_result = conversions.to_compat_stream_response(stream_response).result
    if isinstance(compat_result, types_v03.TaskStatusUpdateEvent) and operation is Operation.STREAM:
        # An interrupted state also ends the stream, but the SDK does not set `final`.
        compat_result.final |= compat_result.status.state in _INTERRUPTED_STATES
    return _dump_model(compat_result)


def _dump_model(model: BaseModel) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
