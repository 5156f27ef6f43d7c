"""Converts a window to the format of Anthropic's Messages API."""

from typing import Any

import msgspec

from context.formats.openai import INSTRUCTION_ROLES, ChatMessage

JsonObject = dict[str, Any]


def convert_window(window: list[ChatMessage]) -> tuple[str, list[JsonObject]]:
    """Return the `system` and `messages` parameters. Adjacent messages are merged so that roles alternate."""
    turns: list[JsonObject] = []
    for message in window:
        if message.role not in INSTRUCTION_ROLES:
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += _build_content_blocks(message)
    if turns[-1]["role"] == "assistant":  # a prefill, in which the API rejects trailing whitespace
        last_block = turns[-1]["content"][-1]
        last_block["text"] = last_block["text"].rstrip()
    return "\n\n".join(message.text for message in window if message.role in INSTRUCTION_ROLES), turns


def _build_content_blocks(message: ChatMessage) -> list[JsonObject]:
    if message.role == "tool":
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.text}]
    tool_use_blocks = [
        {"type": "tool_use", "id": call.id, "name": call.function.name, "input": msgspec.Raw(call.function.arguments)}
        for call in message.tool_calls or ()
    ]
    return [*({"type": "text", "text": text} for text in message.texts), *tool_use_blocks]
