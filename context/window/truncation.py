"""Truncates tool calls and tool results.

A truncated message keeps its role, so that a model never mistakes tool output for user input.
"""

import msgspec
from msgspec.structs import replace

from context import tokenizer
from context.formats.openai import ChatMessage, ChatToolCall, count_message_tokens

TRUNCATED_TEXT_TOKENS = 32  # excluding the truncation marker
MARKER_TOKENS = 12
TRUNCATION_THRESHOLD_TOKENS = 64


def truncate_message(message: ChatMessage, token_count: int) -> ChatMessage | None:
    """Return a truncated copy of `message`, which has `token_count` tokens, or None if it is already short."""
    if token_count <= TRUNCATION_THRESHOLD_TOKENS:
        return None
    calls = message.tool_calls and [_truncate_tool_call(call) for call in message.tool_calls]
    truncated = replace(message, content=message.content and _truncate_if_long(message.text), tool_calls=calls)
    return truncated if count_message_tokens(truncated) < token_count else None


def truncate_exchange(exchange: list[ChatMessage], max_tokens: int) -> list[ChatMessage]:
    """Truncate `exchange` to about `max_tokens`. Its results share the tokens, and a short result stays intact."""
    call, *results = exchange
    if (token_count := count_message_tokens(call)) > max_tokens // 2:
        call = truncate_message(call, token_count) or call
    remaining_tokens = max_tokens - count_message_tokens(call)
    result_token_counts = [count_message_tokens(result) for result in results]
    indexes_by_size = sorted(range(len(results)), key=result_token_counts.__getitem__)
    for processed_count, index in enumerate(indexes_by_size):
        share_tokens, result = remaining_tokens // (len(results) - processed_count), results[index]
        if result_token_counts[index] > share_tokens:
            text_tokens = share_tokens - count_message_tokens(replace(result, content="")) - MARKER_TOKENS
            truncated = replace(result, content=truncate_text(result.text, text_tokens))
            # The marker can exceed the removed text.
            if (token_count := count_message_tokens(truncated)) < result_token_counts[index]:
                results[index], result_token_counts[index] = truncated, token_count
        remaining_tokens -= result_token_counts[index]
    return [call, *results]


def truncate_text(text: str, max_tokens: int) -> str:
    prefix = tokenizer.get_prefix(text, max_tokens)
    return text if prefix == text else f"{prefix} [{len(text) - len(prefix)} more characters left out]"


def _truncate_if_long(text: str) -> str:
    is_short = tokenizer.get_prefix(text, TRUNCATED_TEXT_TOKENS + MARKER_TOKENS) == text
    return text if is_short else truncate_text(text, TRUNCATED_TEXT_TOKENS)


def _truncate_tool_call(call: ChatToolCall) -> ChatToolCall:
    truncated_arguments = _truncate_if_long(call.function.arguments)
    if truncated_arguments == call.function.arguments:
        return call
    arguments = msgspec.json.encode({"shortened": truncated_arguments}).decode()
    return replace(call, function=replace(call.function, arguments=arguments))
