"""Expansion of the schema shorthand to JSON Schema.

The shorthand maps field names to types, such as `{quantity: integer}`. The docs call it the short form.
"""

from typing import Any

from agent_reach.json_schema.discriminators import COMBINATORS
from reach_common.errors import ValidationError

JSON_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"
JSON_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
}
SCHEMA_KEYWORDS = frozenset(
    {"type", "title", "description", "default", "examples", "format", "enum", "const", "required", "properties"}
    | {"additionalProperties", "items", "pattern", "minimum", "maximum", "minLength", "maxLength"}
    | {"minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"}
)


def expand_shorthand(schema: dict[str, Any], error_path: str, *, is_input: bool) -> dict[str, Any]:
    """Return `schema` as JSON Schema. If it already is JSON Schema, return the same object."""
    return schema if is_json_schema(schema, is_input) else _expand_object(schema, error_path, is_input)


def add_schema_dialect(schema: dict[str, Any], *, is_input: bool) -> dict[str, Any]:
    """Return the JSON Schema `schema`, with `$schema` added if it would otherwise be parsed as shorthand."""
    return schema if is_json_schema(schema, is_input) else {"$schema": JSON_SCHEMA_DIALECT, **schema}


def is_json_schema(schema: dict[str, Any], is_input: bool) -> bool:
    """Return whether `schema` is JSON Schema and not shorthand.

    Shorthand may have a field named `type` or `description`, so a single keyword is not conclusive.
    """
    if any(key.startswith("$") or (key in COMBINATORS and isinstance(value, list)) for key, value in schema.items()):
        return True
    if _has_keywords_as_field_names(schema):
        return False
    schema_type, has_only_keywords = schema.get("type"), schema.keys() <= SCHEMA_KEYWORDS
    if schema_type in ("object", "array") or (isinstance(schema_type, list) and len(schema_type) > 1):
        return has_only_keywords or any(
            isinstance(schema.get(key), dict) for key in ("properties", "items", "additionalProperties")
        )
    if schema_type is None:
        properties = schema.get("properties")
        return (
            has_only_keywords
            and isinstance(properties, dict)
            and all(isinstance(property_schema, dict) for property_schema in properties.values())
        )
    return has_only_keywords and not is_input and schema_type in JSON_TYPES


def _has_keywords_as_field_names(schema: dict[str, Any]) -> bool:
    """Return whether the keywords in `schema` are shorthand field names.

    An example is `{type: string, title: string}`: no JSON Schema has a type name as its title.
    """
    conclusive_keywords = schema.keys() & SCHEMA_KEYWORDS - {"type", "items", "default", "const"}
    return bool(conclusive_keywords) and all(_is_type_name(schema[key]) for key in conclusive_keywords)


def _expand_object(shorthand: dict[str, Any], error_path: str, is_input: bool) -> dict[str, Any]:
    properties = {name: _expand_field(value, f"{error_path}.{name}", is_input) for name, value in shorthand.items()}
    extra_keywords = {"additionalProperties": False} if is_input else {}
    return {"type": "object", "properties": properties, "required": list(shorthand), **extra_keywords}


def _expand_field(shorthand: Any, error_path: str, is_input: bool) -> dict[str, Any]:
    if isinstance(shorthand, list) and len(shorthand) == 1:
        return {"type": "array", "items": _expand_field(shorthand[0], f"{error_path}[0]", is_input)}
    if isinstance(shorthand, dict):
        if _has_keywords_as_field_names(shorthand):
            return _expand_object(shorthand, error_path, is_input)
        if isinstance(shorthand.get("type"), str) and (
            shorthand.keys() <= SCHEMA_KEYWORDS or not all(map(_is_type_name, shorthand.values()))
        ):
            other_keywords = {key: value for key, value in shorthand.items() if key != "type"}
            if "items" in other_keywords:
                other_keywords["items"] = _expand_field(other_keywords["items"], f"{error_path}.items", is_input)
            return _expand_field(shorthand["type"], f"{error_path}.type", is_input) | other_keywords
        is_schema = is_json_schema(shorthand, False) or isinstance(shorthand.get("enum"), list)
        return shorthand if is_schema else _expand_object(shorthand, error_path, is_input)
    if not _is_type_name(shorthand):
        raise ValidationError(
            error_path, "must be string, integer, float, boolean, object, array or any; [TYPE] for a list; or a schema."
        )
    return {} if shorthand == "any" else {"type": TYPE_ALIASES.get(shorthand, shorthand)}


def _is_type_name(value: Any) -> bool:
    return value in (*JSON_TYPES, *TYPE_ALIASES, "any")
