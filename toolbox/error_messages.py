"""Building blocks for error messages about tools and their arguments, which a language model can act on."""

from collections.abc import Iterable
from typing import Any

from reach_common.errors import Problem, find_similar_names
from toolbox.json_codec import encode_json

MAX_LISTED_NAMES = 30
MAX_QUOTED_LENGTH = 100


class ArgumentError(Problem):
    """An `invalid_payload` problem for the argument `name`, or for all arguments if `name` is empty."""

    def __init__(self, name: str, message: str) -> None:
        field = f"arguments.{name}"[:300] if name else "arguments"
        super().__init__("invalid_payload", f"{field}: {message}", log_detail="An argument is invalid.", field=field)


def describe_value(value: Any) -> str:
    """Return a short description of `value`."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else f"a list of length {len(value)}"
    text = encode_json(value[: MAX_QUOTED_LENGTH + 1] if isinstance(value, str) else value).decode()
    if len(text) > MAX_QUOTED_LENGTH:
        text = f"{text[:MAX_QUOTED_LENGTH]}…"
    return f"the string {text}" if isinstance(value, str) else text


def format_names(names: list[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names` with commas."""
    return ", ".join(names[:MAX_LISTED_NAMES]) + (", …" if names[MAX_LISTED_NAMES:] else "") or "none"


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest of `known_names`, or an empty string if none resembles `name`."""
    suggestions = find_similar_names(name[:MAX_QUOTED_LENGTH], known_names)
    return f" Did you mean {suggestions[0]}?" if suggestions else ""
