"""Conversion of OpenAPI schemas to JSON Schema 2020-12."""

import re
from typing import Any, Literal, NamedTuple

import msgspec

from agent_reach.wire.types import MAX_DEPTH
from toolbox.openapi.ref_resolver import RefResolver, UnsupportedOperation
from toolbox.schemas import JSON_TYPES

NUMERIC_KEYWORDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
)
VERBATIM_KEYWORDS = (
    NUMERIC_KEYWORDS
    | {"type", "format", "enum", "const", "default", "pattern", "deprecated", "uniqueItems"}
    | {"dependentRequired", "contentMediaType", "contentEncoding"}
)
SUBSCHEMA_KEYWORDS = frozenset({"items", "additionalProperties", "propertyNames"})
SUBSCHEMA_LIST_KEYWORDS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
SUBSCHEMA_MAP_KEYWORDS = frozenset({"properties", "patternProperties", "dependentSchemas"})
# Loosening a nested or sibling schema can make these keywords reject more, so a truncated bundle omits them.
NON_MONOTONIC_KEYWORDS = frozenset(
    {"not", "if", "then", "else", "contains", "unevaluatedProperties", "unevaluatedItems"}
)
STRUCTURAL_KEYWORDS = (
    SUBSCHEMA_KEYWORDS | SUBSCHEMA_LIST_KEYWORDS | SUBSCHEMA_MAP_KEYWORDS | NON_MONOTONIC_KEYWORDS | {"$ref"}
)
REF_KEYWORDS_3_0 = ("$ref", "description", "nullable", "default")
MAX_INLINE_ENUM_VALUES = 30
MAX_EXAMPLE_BYTES = 300


class ConvertedSchema(NamedTuple):
    schema: Any
    dependencies: tuple[str, ...]  # the names in $defs that `schema` refers to
    size_bytes: int


class SchemaConverter:
    """Converts the schemas of one direction: requests omit `readOnly` properties, and responses omit `writeOnly` ones.

    Results are cached, so a schema that many operations share is converted once.
    """

    def __init__(
        self, resolver: RefResolver, exclusion_keyword: Literal["readOnly", "writeOnly"], is_openapi_3_0: bool
    ) -> None:
        self.resolver, self._exclusion_keyword, self._is_openapi_3_0 = resolver, exclusion_keyword, is_openapi_3_0
        self.source_schemas: dict[str, Any] = {}  # unconverted schemas, keyed by name in $defs
        self._def_names_by_id: dict[int, str] = {}
        self._stripped_cache: dict[str, ConvertedSchema] = {}
        self._conversion_cache: dict[tuple[int, bool, int], tuple[Any, ConvertedSchema]] = {}

    def convert_schema(self, node: Any, is_complete: bool, max_depth: int = MAX_DEPTH) -> ConvertedSchema:
        """Convert `node`, reducing the schemas at `max_depth` to their types.

        If `is_complete` is false, the result accepts every value that `node` accepts, whichever of its `$defs` are
        truncated.
        """
        cache_key = id(node), is_complete, max_depth
        if cache_key not in self._conversion_cache:
            dependencies: list[str] = []
            schema = self._convert_node(node, dependencies, is_complete, max_depth, frozenset())
            converted = ConvertedSchema(schema, tuple(dict.fromkeys(dependencies)), len(msgspec.json.encode(schema)))
            self._conversion_cache[cache_key] = node, converted  # holding `node` prevents reuse of its id
        return self._conversion_cache[cache_key][1]

    def get_stripped_def(self, name: str) -> ConvertedSchema:
        """Return the `$defs` entry `name` with all its constraints and no annotations."""
        if name not in self._stripped_cache:
            converted = self.convert_schema(self.source_schemas[name], True)
            schema = _strip_annotations(converted.schema)
            self._stripped_cache[name] = ConvertedSchema(
                schema, converted.dependencies, len(msgspec.json.encode(schema))
            )
        return self._stripped_cache[name]

    def get_excluded_fields(self, node: Any) -> frozenset[str]:
        """Return the properties of the object schema `node` that are not sent in this converter's direction."""
        collect_subschemas = self.resolver.collect_subschemas
        return frozenset(
            name
            for subschema in collect_subschemas(node)
            if isinstance(subschema.get("properties"), dict)
            for name, field_schema in subschema["properties"].items()
            if any(
                field_subschema.get(self._exclusion_keyword) is True
                for field_subschema in collect_subschemas(field_schema)
            )
        )

    def _convert_node(
        self,
        node: Any,
        dependencies: list[str],
        is_complete: bool,
        remaining_depth: int,
        excluded_fields: frozenset[str],
    ) -> Any:
        if node is None or isinstance(node, bool):
            return {} if node is None else node
        if not isinstance(node, dict):
            raise UnsupportedOperation(f"Expected a schema, got {str(node)[:100]}.")
        if self._is_openapi_3_0 and "$ref" in node:
            node = {key: node[key] for key in REF_KEYWORDS_3_0 if key in node}
        if not remaining_depth:
            return _apply_nullable({"type": node["type"]}, node) if node.get("type") else {}
        if "properties" in node or "required" in node or "allOf" in node:
            excluded_fields |= self.get_excluded_fields(node)

        def convert_child(child: Any, key: str = "") -> Any:
            # The branches of allOf, anyOf and oneOf describe the same object as `node`.
            inherited_fields = excluded_fields if key.endswith("Of") else frozenset()
            return self._convert_node(child, dependencies, is_complete, remaining_depth - 1, inherited_fields)

        schema: dict[str, Any] = {}
        for key, value in node.items():
            if key in NUMERIC_KEYWORDS and isinstance(value, str):
                schema[key] = _parse_quoted_number(key, value)
            elif key in VERBATIM_KEYWORDS or (is_complete and key in ("minContains", "maxContains")):
                schema |= {key: value} if value is not None or key in ("const", "default") else {}
            elif key in ("title", "description") and value:
                schema[key] = str(value)
            elif key == "required" and isinstance(value, list):
                schema[key] = [name for name in dict.fromkeys(map(str, value)) if name not in excluded_fields]
            elif key in SUBSCHEMA_KEYWORDS or (is_complete and key in NON_MONOTONIC_KEYWORDS):
                schema[key] = convert_child(value)
            elif key in SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
                # Branches may overlap if they are truncated, or if a discriminator is what distinguishes them.
                use_any_of = key == "oneOf" and (not is_complete or "discriminator" in node)
                schema["anyOf" if use_any_of else key] = [convert_child(subschema, key) for subschema in value]
            elif key in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                schema[key] = {
                    name: convert_child(subschema) for name, subschema in value.items() if name not in excluded_fields
                }
        if self._exclusion_keyword == "readOnly":
            schema |= _extract_examples(node)
        if "$ref" in node:
            schema = self._add_reference(schema, node["$ref"], dependencies)
        return _apply_nullable(_normalize_keywords(schema), node)

    def _add_reference(self, schema: dict[str, Any], ref: Any, dependencies: list[str]) -> dict[str, Any]:
        """Add `ref` to `schema` as a reference into `$defs`.

        A small, flat target is inlined instead, because a model reads that more easily.
        """
        target = self.resolver.get_target(ref)
        if (
            isinstance(target, dict)
            and STRUCTURAL_KEYWORDS.isdisjoint(target)
            and schema.keys() <= {"description", "default"}
        ):
            inline_schema: dict[str, Any] = self.convert_schema(target, True).schema
            if len(str(inline_schema.get("enum", "")).split(",", MAX_INLINE_ENUM_VALUES)) <= MAX_INLINE_ENUM_VALUES:
                return inline_schema | schema
        if id(target) not in self._def_names_by_id:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", ref.rpartition("/")[2])[:100]
            name = name if name and name not in self.source_schemas else f"{name}-{len(self.source_schemas)}"
            self._def_names_by_id[id(target)], self.source_schemas[name] = name, target
        dependencies.append(self._def_names_by_id[id(target)])
        return {"$ref": f"#/$defs/{dependencies[-1]}", **schema}


def _strip_annotations(node: Any) -> Any:
    if not isinstance(node, dict):
        return [_strip_annotations(child) for child in node] if isinstance(node, list) else node
    schema = {key: value for key, value in node.items() if key not in ("title", "description", "examples")}
    for key in schema.keys() & STRUCTURAL_KEYWORDS:
        if key in SUBSCHEMA_MAP_KEYWORDS:
            schema[key] = {name: _strip_annotations(child) for name, child in schema[key].items()}
        else:
            schema[key] = _strip_annotations(schema[key])
    return schema


def _parse_quoted_number(key: str, text: str) -> Any:
    """Parse the value of the numeric keyword `key`, which some generators write as a string."""
    try:
        return msgspec.json.decode(text, type=int | float)
    except msgspec.DecodeError:
        raise UnsupportedOperation(f"A schema has {key}={text[:100]}, which is not a number.") from None


def _extract_examples(node: dict[str, Any]) -> dict[str, Any]:
    examples = [node["example"]] if "example" in node else node.get("examples")
    is_useful = isinstance(examples, list) and len(msgspec.json.encode(examples)) <= MAX_EXAMPLE_BYTES
    return {"examples": examples} if is_useful else {}


def _normalize_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Convert OpenAPI 3.0's boolean exclusive bounds, and repair values that YAML parsed as the wrong type."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("type"), list):  # YAML parses an unquoted null as None
        schema["type"] = ["null" if item is None else item for item in schema["type"]]
    if isinstance(type_name := schema.get("type"), str) and type_name not in JSON_TYPES:
        raise UnsupportedOperation(f"A schema has type={type_name[:100]}. The valid types are {', '.join(JSON_TYPES)}.")
    if type_name == "string" and isinstance(schema.get("enum"), list):  # YAML parses an unquoted 200 as a number
        schema["enum"] = [str(value).lower() if isinstance(value, int | float) else value for value in schema["enum"]]
    return schema


def _apply_nullable(schema: dict[str, Any], node: dict[str, Any]) -> dict[str, Any]:
    """Make `schema` accept null if `node` has OpenAPI 3.0's `nullable: true`."""
    if node.get("nullable") is not True:
        return schema
    if not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf")):
        annotations = {"description": schema.pop("description")} if "description" in schema else {}
        return {**annotations, "anyOf": [schema, {"type": "null"}]}
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
