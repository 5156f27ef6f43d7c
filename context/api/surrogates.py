"""Locates the message that contains a lone UTF-16 surrogate, typically from text truncated inside an emoji.

Model APIs reject lone surrogates. So does the JSON parser, but its error gives neither the cause nor the message index.
"""

import re

import msgspec

from reach_common.errors import ValidationError

_SURROGATE_PAIR_PATTERN = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]..")
_SURROGATE_PATTERN = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_MARKER = b"(lone surrogate)"


class _UnparsedMessages(msgspec.Struct):
    messages: list[msgspec.Raw] = []


def reject_lone_surrogates(body: bytes) -> None:
    """Raise ValidationError if `body`, which failed to parse, contains a lone surrogate."""
    # Remove escaped backslashes and complete pairs, so that only lone surrogates remain. Mark the first.
    unpaired_body = _SURROGATE_PAIR_PATTERN.sub(b"", body.replace(b"\\\\", b""))
    marked_body, match_count = _SURROGATE_PATTERN.subn(_MARKER, unpaired_body, count=1)
    if not match_count:
        return
    try:
        messages = msgspec.json.decode(_SURROGATE_PATTERN.sub(b"", marked_body), type=_UnparsedMessages).messages
    except (ValueError, RecursionError):
        return
    field_path = next((f"messages[{index}]" for index, message in enumerate(messages) if _MARKER in bytes(message)), "")
    verb = "contains" if field_path else "The body contains"
    raise ValidationError(field_path, f"{verb} a lone UTF-16 surrogate, which is not valid Unicode text. Remove it.")
