"""The text that a summarizer receives and returns, and the message that holds a summary in a window."""

from typing import Literal, NamedTuple

import msgspec

from context.formats.openai import ChatMessage, count_message_tokens

HEADING = "[Summary of the earlier conversation]"
MAX_OVERSIZE_FACTOR = 2  # a summary may have this many times the requested tokens
MIN_TOKEN_LIMIT = 100
MAX_CHARS_PER_TOKEN = 100  # longer text is rejected without tokenizing it


class InvalidSummary(Exception):
    """The summarizer's result cannot be stored. The error message never quotes the result."""

    def __init__(self, code: Literal["blank", "too_long"], detail: str) -> None:
        super().__init__(detail)
        self.code = code


class ParsedSummary(NamedTuple):
    text_json: str
    token_count: int  # of its message in a window


def build_summary_message(text_json: str) -> ChatMessage:
    """Return the summary as a user message. It paraphrases users and tools, so it must not have system authority."""
    return ChatMessage("user", f"{HEADING}\n{msgspec.json.decode(text_json)}")


def format_transcript_line(message: ChatMessage) -> str:
    prefix = " ".join(filter(None, (message.role, message.name, message.tool_call_id)))
    calls = [
        f"[{call.id} calls {call.function.name} with {call.function.arguments}]" for call in message.tool_calls or ()
    ]
    return f"{prefix}: {' '.join([*message.texts, *calls])}"


def parse_summary(result: bytes, max_tokens: int, agent_id: str) -> ParsedSummary:
    """Parse the `result` of a call that requested `max_tokens`: a JSON string, or an object with one in `summary`."""
    try:
        decoded_result = msgspec.json.decode(result)
    except ValueError:
        decoded_result = None
    text = decoded_result.get("summary") if isinstance(decoded_result, dict) else decoded_result
    if not isinstance(text, str) or not text.strip():
        raise InvalidSummary("blank", f'{agent_id} returned no summary. Its result must be {{"summary": "some text"}}.')
    token_limit = max(MAX_OVERSIZE_FACTOR * max_tokens, MIN_TOKEN_LIMIT)
    if len(text) <= MAX_CHARS_PER_TOKEN * token_limit:
        text_json = msgspec.json.encode(text.strip()).decode()
        token_count = count_message_tokens(build_summary_message(text_json))
        if token_count <= token_limit:
            return ParsedSummary(text_json, token_count)
    detail = f"{agent_id} returned a summary of more than {token_limit} tokens for max_tokens={max_tokens}."
    raise InvalidSummary("too_long", detail)
