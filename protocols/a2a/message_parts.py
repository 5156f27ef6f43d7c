"""Converts between A2A parts and the JSON payload or result of a call.

Text parts correspond to `{"text": …}`, and a single data part to its value.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any
from uuid import uuid4

import msgspec
from msgspec import Meta, Raw, Struct

from agent_reach.wire.types import StrictStruct
from protocols.a2a.wire import A2aResult, Version
from protocols.jsonrpc import ABSENT, MalformedResponse, is_null
from reach_common import validation

AGENT_ROLES = "ROLE_AGENT", "agent", 2  # the 1.0 name, the 0.3 name and the protobuf enum value

_encode_json = msgspec.json.encode


class FileContentV03(Struct, rename="camel"):
    """The `file` member of an A2A 0.3 part."""

    bytes: str | None = None
    uri: str | None = None
    name: str | None = None
    mime_type: str | None = None


class Part(Struct, rename="camel", omit_defaults=True):
    """A message part. Decodes from either version, and encodes as A2A 1.0."""

    text: str | None = None
    data: Raw = ABSENT
    raw: str | None = None
    url: str | None = None
    filename: str | None = None
    media_type: str | None = None
    file: FileContentV03 | None = None

    def __post_init__(self) -> None:
        if file := self.file:
            self.raw, self.url, self.filename, self.media_type = file.bytes, file.uri, file.name, file.mime_type
            self.file = None


class PartContainer(Struct):
    """A message or an artifact."""

    parts: list[Part] = []
    role: str | int | None = None


class InboundMessage(Struct):
    parts: Annotated[list[Part], Meta(min_length=1)]


class TextPayload(StrictStruct, frozen=True):
    text: str


def extract_payload(message: dict[str, Raw]) -> Raw:
    """Return the call payload for a caller's `message`, or raise `ValidationError`."""
    return _merge_parts([[part] for part in validation.decode_json(_encode_json(message), InboundMessage).parts])


def extract_result(result: A2aResult) -> Raw | None:
    """Return the call result for the parts or artifacts in `result`, if any. Raises `MalformedResponse`."""
    with _translate_decode_errors():
        if result.parts:
            part_groups = [[part] for part in msgspec.json.decode(result.parts, type=list[Part])]
        elif result.artifact:
            part_groups = [msgspec.json.decode(result.artifact, type=PartContainer).parts]
        else:
            artifacts = msgspec.json.decode(result.artifacts or b"null", type=list[PartContainer] | None)
            part_groups = [artifact.parts for artifact in artifacts or ()]
    return _merge_parts(part_groups) if any(part_groups) else None


def extract_last_agent_message(result: A2aResult) -> Raw | None:
    """Return the content of the task's status message, or else of the last agent message in its history.

    Raises `MalformedResponse`.
    """
    with _translate_decode_errors():
        if result.status and not is_null(result.status.message):
            messages = [msgspec.json.decode(result.status.message, type=PartContainer)]
        else:
            history = msgspec.json.decode(result.history or b"null", type=list[PartContainer] | None)
            messages = [message for message in history or () if message.role in AGENT_ROLES]
    return _merge_parts([[part] for part in messages[-1].parts]) if messages and messages[-1].parts else None


def build_message(values: Sequence[Raw], role: str, version: Version, *, accepts_data: bool = True) -> dict[str, Any]:
    """Return a message with one part per value. Unless `accepts_data`, JSON values are sent as text parts."""
    message = {"messageId": str(uuid4()), "parts": [_build_part(value, version, accepts_data) for value in values]}
    return message | ({"role": f"ROLE_{role.upper()}"} if version == "1.0" else {"role": role, "kind": "message"})


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except msgspec.DecodeError as error:
        raise MalformedResponse(f"not a list of valid A2A parts ({str(error)[:200]})") from None


def _merge_parts(part_groups: list[list[Part]]) -> Raw:
    """Merge parts into one JSON value.

    Text within a group, such as the chunks of a streamed artifact, is concatenated. Groups are joined with newlines.
    """
    parts = [part for group in part_groups for part in group]
    if all(part.text is not None for part in parts):
        group_texts = ("".join(part.text or "" for part in group) for group in part_groups)
        return Raw(_encode_json({"text": "\n".join(group_texts)}))
    return parts[0].data if len(parts) == 1 and parts[0].data else Raw(_encode_json({"parts": parts}))


def _build_part(value: Raw, version: Version, accepts_data: bool) -> dict[str, Any]:
    kind: str
    content: str | Raw
    if (text := _extract_text(value)) is not None:
        kind, content = "text", text
    elif accepts_data and (version == "1.0" or bytes(value).lstrip().startswith(b"{")):  # 0.3 requires an object
        kind, content = "data", value
    else:
        kind, content = "text", bytes(value).decode()
    return {kind: content} if version == "1.0" else {"kind": kind, kind: content}


def _extract_text(value: Raw) -> str | None:
    """Return the text if `value` is a JSON string or `{"text": …}`, otherwise None."""
    with suppress(msgspec.DecodeError):
        decoded_value: str | TextPayload = msgspec.json.decode(value, type=str | TextPayload)
        return decoded_value if isinstance(decoded_value, str) else decoded_value.text
    return None
