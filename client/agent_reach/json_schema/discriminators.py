"""Rewrites a schema into an equivalent one whose `anyOf` and `oneOf` fail fast.

The validator reports every error in every alternative of a failed union. With recursive alternatives, as in a tree of
conditions, the cost is exponential in the depth, and a 200-byte value takes minutes. After the rewrite, an alternative
is evaluated only if its discriminator matches, such as `op: and`. Recursive alternatives that no discriminator
distinguishes report failure without details.
"""

import re
from typing import Any, NamedTuple

from agent_reach.json_schema.pointer import resolve_pointer

COMBINATORS = ("allOf", "anyOf", "oneOf")
SUBSCHEMA_KEYWORDS = ("items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "then", "else")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# Matches drafts that have no `if`, and references into a union, which the rewrite would invalidate.
UNSAFE_TO_REWRITE = re.compile(r"json-schema\.org/draft-0[346]|'\$ref': '[^']*/(any|one)Of/")


class DiscriminatorInfo(NamedTuple):
    discriminators: dict[str, list[Any]]  # the allowed values of each required `const` or `enum` field
    recursive_fields: set[str]  # fields that contain a $ref, and so may recurse


def guard_unions(schema: dict[str, Any], *, detailed_errors: bool) -> dict[str, Any]:
    """Return `schema` with each union alternative guarded by its discriminators, or unchanged if that is unsafe.

    With `detailed_errors=False`, no alternative reports why it failed.
    """
    text = repr(schema)
    if "Of'" not in text or UNSAFE_TO_REWRITE.search(text) or text.count("'$id': '") > ("$id" in schema):
        return schema

    def rewrite_node(node: Any) -> Any:
        if isinstance(node, list):
            return [rewrite_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        new_node = node | {
            keyword: rewrite_node(node[keyword])
            for keyword in (*SUBSCHEMA_KEYWORDS, "prefixItems", *COMBINATORS)
            if keyword in node
        }
        for keyword in SCHEMA_MAP_KEYWORDS:
            if isinstance(node.get(keyword), dict):
                new_node[keyword] = {name: rewrite_node(subschema) for name, subschema in node[keyword].items()}
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                infos = [_collect_discriminator_info(alternative, schema) for alternative in node[keyword]]
                new_node[keyword] = [
                    _guard_alternative(*pair, infos, detailed_errors)
                    for pair in zip(new_node[keyword], infos, strict=True)
                ]
        return new_node

    try:
        return dict(rewrite_node(schema))
    except (TypeError, AttributeError):  # a malformed keyword that the schema's draft ignores
        return schema


def get_discriminators(alternative: Any) -> dict[str, list[Any]]:
    """Return the discriminators of an `alternative` that `guard_unions` has rewritten."""
    try:
        return {
            name: subschema["enum"]
            for name, subschema in alternative["if"]["properties"].items()
            if alternative["then"]
        }
    except (LookupError, TypeError):
        return {}


def resolve_ref(ref: Any, root: dict[str, Any]) -> Any:
    """Return the schema in `root` that `ref` points to, or None if `ref` is not a valid local JSON Pointer."""
    try:
        return resolve_pointer(ref[1:], root) if ref == "#" or str(ref).startswith("#/") else None
    except LookupError:
        return None


def _guard_alternative(
    node: Any, info: DiscriminatorInfo, all_infos: list[DiscriminatorInfo], detailed_errors: bool
) -> Any:
    other_infos = [other for other in all_infos if other is not info]
    without_details = {"if": node, "else": False}
    if not detailed_errors:
        node = without_details
    elif any(
        info.recursive_fields & other.recursive_fields and not _are_disjoint(info, other) for other in other_infos
    ):
        node = {"if": {"type": "object"}, "then": {"allOf": [without_details]}, "else": node}
    if not any(_are_disjoint(info, other) for other in other_infos):
        return node
    guard = {
        "required": list(info.discriminators),
        "properties": {name: {"enum": values} for name, values in info.discriminators.items()},
    }
    return {"if": guard, "then": node, "else": False}


def _are_disjoint(first: DiscriminatorInfo, second: DiscriminatorInfo) -> bool:
    common_fields = first.discriminators.keys() & second.discriminators.keys()
    return any(
        all(value not in second.discriminators[name] for value in first.discriminators[name]) for name in common_fields
    )


def _collect_discriminator_info(node: Any, root: dict[str, Any]) -> DiscriminatorInfo:
    conjuncts, info = _collect_conjuncts(node, root), DiscriminatorInfo({}, set())
    required = {name for conjunct in conjuncts for name in conjunct.get("required", ())}
    for name, field in (pair for conjunct in conjuncts for pair in conjunct.get("properties", {}).items()):
        for field_schema in _collect_conjuncts(field, root) if name in required else ():
            if values := [field_schema["const"]] if "const" in field_schema else field_schema.get("enum"):
                info.discriminators[name] = min(info.discriminators.get(name, values), values, key=len)
        if name not in info.discriminators and "'$ref'" in repr(field):
            info.recursive_fields.add(name)
    return info


def _collect_conjuncts(node: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas that apply whenever `node` does, through `$ref` and `allOf`.

    Keywords beside a `$ref` are excluded, since older drafts ignore them.
    """
    schemas_by_id: dict[int, dict[str, Any]] = {}
    worklist = [node]
    for schema in worklist:
        if isinstance(schema, dict) and id(schema) not in schemas_by_id:
            schemas_by_id[id(schema)] = schema
            worklist += [resolve_ref(schema["$ref"], root)] if "$ref" in schema else schema.get("allOf", [])
    return [schema for schema in schemas_by_id.values() if "$ref" not in schema]
