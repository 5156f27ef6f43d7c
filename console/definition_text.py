"""Rendering of upstream definitions for an operator's review."""

from typing import Any

from toolbox.admin.base import format_yaml

MODEL_VISIBLE_FIELDS = ("description", "input_schema", "output_schema")


def format_definition(values: dict[str, Any]) -> str:
    """Return the non-empty `values` as YAML. Unprintable characters, which a model would still read, are escaped."""
    text = format_yaml({key: value for key, value in values.items() if value}) if any(values.values()) else ""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1] for character in text
    )


def format_tool(values: dict[str, Any]) -> str:
    return format_definition({key: values.get(key) for key in MODEL_VISIBLE_FIELDS})
