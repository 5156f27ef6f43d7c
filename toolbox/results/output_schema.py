"""A tool's `output_schema`: validation of results, the list of result fields, and the effect of an output filter."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Raw

from agent_reach.json_schema.discriminators import COMBINATORS, guard_unions, resolve_ref
from agent_reach.json_schema.validator import CompiledSchema, SchemaViolation
from reach_common.errors import ValidationError
from toolbox.error_messages import format_names
from toolbox.results.output_filter import FilterTree

MAX_OUTPUT_FIELDS = 200


class OutputField(NamedTuple):
    path: str
    description: str
    is_leaf: bool


class OutputSchema(CompiledSchema):
    """A tool's compiled `output_schema`."""

    def __init__(self, schema: dict[str, Any], filter_tree: FilterTree) -> None:
        super().__init__(guard_unions(schema, detailed_errors=False))
        self._filter_tree = filter_tree

    def find_violation(self, text: bytes | Raw, root_name: str) -> SchemaViolation | None:
        """Return the first schema violation, or None.

        A violation's message can quote keys of the result. Unless the output filter keeps the whole invalid value,
        report only the schema rule.
        """
        violation = super().find_violation(text, root_name)
        if violation is None:
            return None
        subtree = self._filter_tree
        for field_name in re.sub(r"\[\d+\]", "", violation.field).split(".")[1:]:
            if field_name not in subtree:
                break
            subtree = subtree[field_name]
        if not subtree:
            return violation
        return SchemaViolation(root_name, f"violates output_schema at {violation.schema_path}", violation.schema_path)


def list_output_fields(schema: dict[str, Any], filter_tree: FilterTree | None) -> list[OutputField]:
    """Return the fields of `schema` that pass `filter_tree`, breadth first. List items have the path of their list."""
    fields_by_path: dict[str, OutputField] = {}
    queue: list[tuple[str, Any, FilterTree | None, frozenset[int]]] = [("", schema, filter_tree, frozenset())]
    for path, node, subtree, ancestor_ids in queue:
        subschemas = list(_iter_subschemas(node, schema, set()))
        new_subschemas = [subschema for subschema in subschemas if id(subschema) not in ancestor_ids]
        children = [child for subschema in new_subschemas for child in subschema.get("properties", {}).items()]
        if path and not (path in fields_by_path and fields_by_path[path].description):
            descriptions = (subschema["description"] for subschema in subschemas if subschema.get("description"))
            fields_by_path[path] = OutputField(path, next(descriptions, ""), is_leaf=not children)
        child_ancestor_ids = ancestor_ids | {id(subschema) for subschema in new_subschemas}
        for name, child in children:
            if (not subtree or name in subtree) and len(queue) <= MAX_OUTPUT_FIELDS:
                queue.append((f"{path}.{name}" if path else name, child, subtree and subtree[name], child_ancestor_ids))
    return list(fields_by_path.values())


def validate_filter_paths(schema: dict[str, Any], paths: list[str]) -> None:
    """Raise `ValidationError` if a filter path is not in `schema`, because a typo would silently drop a field."""
    for index, path in enumerate(paths):
        nodes = [schema]
        for name in path.split("."):
            subschemas = [subschema for node in nodes for subschema in _iter_subschemas(node, schema, set())]
            property_maps = [subschema.get("properties", {}) for subschema in subschemas]
            known_fields = [key for properties in property_maps for key in properties]
            nodes = [properties[name] for properties in property_maps if name in properties]
            allows_extra_fields = any(
                subschema.get("additionalProperties") or "patternProperties" in subschema for subschema in subschemas
            )
            if known_fields and not nodes and not allows_extra_fields:
                message = f"output_schema has no field {name}. The fields are: {format_names(known_fields)}."
                raise ValidationError(f"output_filter[{index}]", message)


def filter_schema(
    schema: dict[str, Any],
    filter_tree: FilterTree | None,
    root: dict[str, Any] | None = None,
    enclosing_array_ids: tuple[int, ...] = (),
) -> dict[str, Any]:
    """Return the schema of a result after `filter_tree` is applied.

    `enclosing_array_ids` holds the ids of the array schemas being expanded, and stops the recursion if an array
    contains itself.
    """
    if not filter_tree or not isinstance(schema, dict):
        return schema
    root_schema = root or schema
    subschemas = list(_iter_subschemas(schema, root_schema, set(), include_items=False))
    result = {
        key: subschema[key] for subschema in reversed(subschemas) for key in ("type", "description") if key in subschema
    }
    if any(key in subschema for subschema in subschemas for key in ("anyOf", "oneOf")):
        result.pop("type", None)
    for subschema in subschemas:
        if isinstance(subschema.get("items"), dict) and id(subschema) not in enclosing_array_ids:
            array_ids = (*enclosing_array_ids, *map(id, subschemas))
            result["items"] = filter_schema(subschema["items"], filter_tree, root_schema, array_ids)
        for name, child in subschema.get("properties", {}).items():
            if name in filter_tree:
                result.setdefault("properties", {})[name] = filter_schema(child, filter_tree[name], root_schema)
    if required := [name for name in schema.get("required", ()) if name in filter_tree]:
        result["required"] = required
    if root is None and "'$ref'" in repr(result):
        result |= {key: root_schema[key] for key in ("$defs", "definitions") if key in root_schema}
    return result


def _iter_subschemas(
    node: Any, root: dict[str, Any], visited_ids: set[int], include_items: bool = True
) -> Iterator[dict[str, Any]]:
    """Yield `node` and the schemas that it includes through `$ref`, combinators and, optionally, `items`."""
    if not isinstance(node, dict) or id(node) in visited_ids:
        return
    visited_ids.add(id(node))
    yield node
    children = [resolve_ref(node.get("$ref"), root), *(child for key in COMBINATORS for child in node.get(key, ()))]
    if include_items:
        children.append(node.get("items"))
    for child in children:
        yield from _iter_subschemas(child, root, visited_ids, include_items)
