"""Derives a readable argument list and a JSON skeleton from a tool's input schema."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import msgspec

from agent_reach.json_schema.discriminators import resolve_ref
from console import formatting

MAX_DEPTH, MAX_VALUES, MAX_SHOWN_CHOICES = 5, 200, 8
PLACEHOLDER_BY_TYPE = {"string": "", "integer": 0, "number": 0, "boolean": False}

Schema = dict[str, Any]


class Argument(NamedTuple):
    name: str
    type_description: str
    is_required: bool
    description: str


def list_arguments(schema: Schema) -> list[Argument]:
    flattened_root = _flatten_schema(schema, schema)
    return [
        Argument(
            name, _describe_type(flattened), name in flattened_root["required"], str(flattened.get("description", ""))
        )
        for name, property_schema in flattened_root["properties"].items()
        for flattened in [_flatten_schema(property_schema, schema)]
    ]


def build_skeleton(schema: Schema) -> str:
    """Return JSON with placeholders for the required arguments, or for all arguments if none is required."""
    return msgspec.json.format(
        msgspec.json.encode(_build_placeholder(schema, schema, 0, count()) or {}), indent=2
    ).decode()


def _build_placeholder(schema: Any, root: Schema, depth: int, value_counter: Iterator[int]) -> Any:
    if depth > MAX_DEPTH or next(value_counter) > MAX_VALUES:  # a schema may be recursive
        return None
    node = _flatten_schema(schema, root)
    suggested_values = (
        [node[key] for key in ("const", "default") if key in node] or node.get("examples") or node.get("enum")
    )
    if isinstance(suggested_values, list) and suggested_values:
        return suggested_values[0]
    json_type, properties = next(iter(_get_types(node)), ""), node["properties"]
    if json_type == "array":
        return [_build_placeholder(node["items"], root, depth + 1, value_counter)] if "items" in node else []
    if json_type == "object" or properties:
        names = [name for name in properties if name in node["required"] or not (depth or node["required"])]
        return {name: _build_placeholder(properties[name], root, depth + 1, value_counter) for name in names}
    return node.get("minimum", PLACEHOLDER_BY_TYPE.get(json_type))


def _flatten_schema(schema: Any, root: Schema) -> Schema:
    """Merge `schema` with its `$ref` target, its `allOf` members and its first non-null alternative."""
    merged: Schema = {}
    properties: Schema = {}
    required: list[str] = []
    queue, visited_ids = [schema], set()
    for node in queue:
        if not isinstance(node, dict) or id(node) in visited_ids:
            continue
        visited_ids.add(id(node))
        merged, properties = node | merged, properties | node.get("properties", {})
        required += node["required"] if isinstance(node.get("required"), list) else []
        alternatives = [
            alternative
            for key in ("anyOf", "oneOf")
            for alternative in node.get(key, ())
            if alternative != {"type": "null"}
        ]
        queue += [resolve_ref(node.get("$ref", ""), root), *node.get("allOf", ()), *alternatives[:1]]
    return merged | {"properties": properties, "required": required}


def _get_types(node: Schema) -> list[str]:
    """Return the JSON types of `node`, with "null" last."""
    json_types = node.get("type", [])
    return sorted(
        [json_types] if isinstance(json_types, str) else json_types, key=lambda json_type: json_type == "null"
    )


def _describe_type(node: Schema) -> str:
    if choices := node.get("enum"):
        return "one of " + formatting.format_list(
            (msgspec.json.encode(choice).decode() for choice in choices), MAX_SHOWN_CHOICES
        )
    if "anyOf" in node or "oneOf" in node:
        return "one of several schemas"
    return (" or ".join(_get_types(node)) or "any") + (f" ({node['format']})" if "format" in node else "")
