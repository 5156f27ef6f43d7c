"""Decodes input into msgspec types, with errors that name the field and the expected value."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from agent_reach.wire import json_validation
from reach_common.errors import ValidationError

T = TypeVar("T")

# msgspec exposes the path of an error only in its message.
_ERROR_MESSAGE_PATTERN = re.compile(r"(?P<description>.*?)(?: - at (?P<key>`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_FIELD_ERROR_PATTERN = re.compile(r"Object (?P<kind>contains unknown|missing required) field `(?P<name>.*)`", re.DOTALL)
_PATH_SEGMENT_PATTERN = re.compile(r"\[[^]]*]|[^.[]+")


def decode_json(text: bytes, target_type: type[T]) -> T:
    try:
        return msgspec.json.decode(json_validation.check_encoding_and_depth(text), type=target_type)
    except msgspec.ValidationError as error:
        raise _translate_error(error, target_type) from None
    except msgspec.DecodeError as error:
        raise ValidationError("", f"The body is not JSON ({error}).") from None
    except ValueError as error:
        raise ValidationError("", f"The body is {error}.") from None


def convert_value(value: Any, target_type: type[T], *, path: str = "", strict: bool = True) -> T:
    """Convert `value` to `target_type`, or raise ValidationError. `path` locates `value` in the user's input."""
    try:
        return msgspec.convert(value, target_type, strict=strict)
    except msgspec.ValidationError as error:
        raise _translate_error(error, target_type, path) from None


def reject_nul_characters(value: Any, path: str = "") -> None:
    """Raise ValidationError if any string in `value` contains NUL.

    PostgreSQL cannot store NUL in text or JSON. It is rejected on SQLite too, so that both deployments behave alike.
    """
    if isinstance(value, str) and "\0" in value:
        raise ValidationError(path, "must not contain a NUL character.")
    if isinstance(value, dict):
        for key, item in value.items():
            reject_nul_characters(key, path)
            reject_nul_characters(item, join_path(path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            reject_nul_characters(item, f"{path}[{index}]")


def join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def get_types_at_path(root_type: type, path: str) -> list[inspect.Type]:
    """Return the types allowed at `path`, such as `channels[0].type`. A union contributes each of its members."""
    types = list(_iter_alternatives(_get_type_info(root_type)))
    for segment in _PATH_SEGMENT_PATTERN.findall(path):
        types = [
            alternative
            for parent in types
            for child in _get_child_types(parent, segment)
            for alternative in _iter_alternatives(child)
        ]
    return types


def get_field_names_at_path(root_type: type, path: str) -> list[str]:
    structs = [node for node in get_types_at_path(root_type, path) if isinstance(node, inspect.StructType)]
    return [field.encode_name for struct in structs for field in struct.fields]


@cache
def _get_type_info(root_type: type) -> inspect.Type:
    return inspect.type_info(root_type)


def _iter_alternatives(node: inspect.Type) -> Iterator[inspect.Type]:
    yield node
    if isinstance(node, inspect.UnionType):
        for member in node.types:
            yield from _iter_alternatives(member)
    elif isinstance(node, inspect.Metadata):
        yield from _iter_alternatives(node.type)


def _get_child_types(node: inspect.Type, segment: str) -> list[inspect.Type]:
    if isinstance(node, inspect.StructType):
        return [field.type for field in node.fields if field.encode_name == segment]
    if isinstance(node, inspect.CollectionType) and segment[1:-1].isdigit():
        return [node.item_type]
    if isinstance(node, inspect.DictType):
        return [node.key_type if segment == "[key]" else node.value_type]
    return []


def _translate_error(error: msgspec.ValidationError, root_type: type, path_prefix: str = "") -> ValidationError:
    match = _ERROR_MESSAGE_PATTERN.fullmatch(str(error))
    assert match
    description, path = match["description"], match["path"] or ""
    if field_match := _FIELD_ERROR_PATTERN.fullmatch(description):
        name = field_match["name"][:100]
        if field_match["kind"] == "missing required":
            return ValidationError(join_path(path_prefix, path, name), "is required.")
        suggestions = get_close_matches(name, get_field_names_at_path(root_type, path), n=1, cutoff=0)
        return ValidationError(
            join_path(path_prefix, path, name),
            "is unknown." + "".join(f" Did you mean {suggestion}?" for suggestion in suggestions),
        )

    message = description[0].lower() + description[1:200]
    for alternative in get_types_at_path(root_type, path + "[key]" if match["key"] else path):
        if (
            "matching regex" in description
            and isinstance(alternative, inspect.Metadata)
            and alternative.extra_json_schema
        ):
            message = f"{'each key ' if match['key'] else ''}must be {alternative.extra_json_schema['description']}"
        elif description.startswith("Invalid enum value") and isinstance(alternative, inspect.LiteralType):
            message = f"must be one of {', '.join(map(str, alternative.values))}"
    field_path = join_path(path_prefix, path)
    return ValidationError(field_path, f"{message}." if field_path else f"Invalid top-level value: {message}.")
