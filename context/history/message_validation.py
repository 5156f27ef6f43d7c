"""Validates and normalizes new messages, and counts their tokens.

This is the slow part of an append, so it runs before any lock is acquired.
"""

import re
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from agent_reach.wire import json_validation
from context.formats.openai import (
    INSTRUCTION_ROLES,
    ChatFunction,
    ChatMessage,
    ChatToolCall,
    NewFunction,
    NewMessage,
    TextPart,
    count_message_tokens,
)
from context.window import truncation
from reach_common.errors import Problem, ValidationError, prefix_error_path

MAX_MESSAGE_BYTES = 2**20
EMPTY_REPLY_PLACEHOLDER = "..."

_KNOWN_FIELDS = NewMessage.__struct_fields__
_METADATA_FIELDS = ("pinned", "kind", "tags")
_FIELD_TYPO_PATTERN = re.compile(r"(is_?)?pin(n?e?d)?|tags?|kinds?|contents?|tool_?calls?", re.IGNORECASE)


class ValidatedMessage(NamedTuple):
    original: NewMessage
    body: str  # the JSON as sent, without _METADATA_FIELDS
    kind: str
    normalized: ChatMessage
    tokens: int
    truncated: ChatMessage | None
    truncated_tokens: int


def validate_messages(messages: list[NewMessage], raw_messages: list[dict[str, Any]]) -> list[ValidatedMessage]:
    """Validate `messages`. `raw_messages` has the same messages as sent, including unknown fields."""
    bodies = [
        msgspec.json.encode({name: raw_message[name] for name in raw_message if name not in _METADATA_FIELDS})
        for raw_message in raw_messages
    ]
    for index, (message, body) in enumerate(zip(messages, bodies, strict=True)):
        with prefix_error_path(field_path := f"messages[{index}]"):
            _check_unknown_fields(message, raw_messages[index])
            _check_role_constraints(message)
        if len(body) > MAX_MESSAGE_BYTES:
            raise Problem(
                "too_large",
                f"{field_path} has {len(body):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}. Split it, or send a "
                "reference to the data instead.",
                field=field_path,
            )
    return [_build_validated_message(message, body.decode()) for message, body in zip(messages, bodies, strict=True)]


def _check_unknown_fields(message: NewMessage, raw_message: dict[str, Any]) -> None:
    """Reject unknown fields, except in an assistant message, to which model servers and SDKs add their own.

    A likely typo, such as `pined`, is rejected in any message.
    """
    for name in raw_message:
        if name not in _KNOWN_FIELDS and (message.role != "assistant" or _FIELD_TYPO_PATTERN.fullmatch(name)):
            (closest_name,) = get_close_matches(name[:100].lower(), _KNOWN_FIELDS, n=1, cutoff=0)
            raise ValidationError(name[:100], f"is unknown. Did you mean {closest_name}?")


def _check_role_constraints(message: NewMessage) -> None:
    for name in ("tool_calls", "refusal"):
        if getattr(message, name) and message.role != "assistant":
            raise ValidationError(name, "is allowed only for the role assistant.")
    if message.role == "tool":
        if not message.tool_call_id:
            raise ValidationError("tool_call_id", "is required for the role tool.")
        if message.content is None:
            raise ValidationError("content", "is required. It may be empty.")
    elif message.tool_call_id:
        raise ValidationError("tool_call_id", "is allowed only for the role tool.")
    elif not (message.tool_calls or _normalize_content(message)):
        raise ValidationError("content", "must not be blank, because model APIs reject blank messages.")
    call_ids = [call.id for call in message.tool_calls or ()]
    if len(set(call_ids)) < len(call_ids):
        raise ValidationError("tool_calls", "must have unique ids.")


def _build_validated_message(original: NewMessage, body: str) -> ValidatedMessage:
    if original.role == "tool":
        kind = "tool_result"
        normalized = ChatMessage("tool", _normalize_content(original) or "", tool_call_id=original.tool_call_id)
    else:
        calls = [
            ChatToolCall(call.id, "function", _normalize_function(call.function)) for call in original.tool_calls or ()
        ]
        kind = "tool_call" if calls else "instruction" if original.role in INSTRUCTION_ROLES else "message"
        normalized = ChatMessage(original.role, _normalize_content(original), original.name, calls or None)
    token_count = count_message_tokens(normalized)
    is_tool_traffic = normalized.tool_calls or normalized.tool_call_id
    truncated = truncation.truncate_message(normalized, token_count) if is_tool_traffic else None
    return ValidatedMessage(
        original=original,
        body=body,
        kind=original.kind or kind,
        normalized=normalized,
        tokens=token_count,
        truncated=truncated,
        truncated_tokens=count_message_tokens(truncated) if truncated else token_count,
    )


def _normalize_content(message: NewMessage) -> str | list[TextPart] | None:
    """Return the content of `message` without blank text, which Anthropic rejects."""
    if isinstance(message.content, list) and (parts := [part for part in message.content if part.text.strip()]):
        return [TextPart("text", part.text) for part in parts]
    for text in (message.content, message.refusal):
        if isinstance(text, str) and text.strip():
            return text
    # A reply can be empty, for example if the model reaches its token limit while reasoning.
    has_replied = message.content is not None or message.reasoning or message.reasoning_content
    return EMPTY_REPLY_PLACEHOLDER if message.role == "assistant" and has_replied and not message.tool_calls else None


def _normalize_function(function: NewFunction) -> ChatFunction:
    """Return `function` with a valid name and arguments. A model can generate values that its own API rejects."""
    name, arguments = re.sub("[^A-Za-z0-9_-]", "_", function.name), function.arguments
    try:
        is_object = isinstance(msgspec.json.decode(json_validation.validate_json(arguments.encode())), dict)
    except ValueError:
        is_object = False
    if not is_object or arguments.startswith("\ufeff"):
        arguments = msgspec.json.encode({"arguments": arguments} if arguments.strip() else {}).decode()
    return ChatFunction(name, arguments)
