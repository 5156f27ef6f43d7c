"""The MCP tools that an API key sees at `/mcp`: the tools and capabilities that it is granted."""

from collections.abc import Callable
from typing import Any, NamedTuple

from agent_reach.dispatch.pool import Pool
from agent_reach.json_schema.discriminators import resolve_ref
from registry.auth.grants import Grants, is_granted
from registry.journal import Topic
from registry.models import SchemaVersion
from registry.replication.follower import ChangedSubjects
from routing.table import RoutingTable
from toolbox import listing
from toolbox.cache import ToolCache, ToolRoute

JsonSchema = dict[str, Any]

CAPABILITY_PREFIX = "capability."  # added if a tool has the same name; tool names contain no dots
PAYLOAD_ARGUMENT = "payload"  # the only argument of a capability whose payload is not an object


class CatalogEntry(NamedTuple):
    """A tool or capability as an MCP tool. `is_wrapped` means that the payload is passed in `PAYLOAD_ARGUMENT`."""

    name: str
    pool: Pool
    description: str
    input_schema: JsonSchema
    output_schema: JsonSchema | None
    version: str | None = None
    is_wrapped: bool = False

    def get_advertised_output_schema(self, *, only_objects: bool) -> JsonSchema | None:
        """Return the output schema only if the relay enforces it, since clients reject a result that violates it."""
        schema = self.output_schema if self.pool.policy.schema_validation == "enforced" else None
        schema_types = (schema or {}).get("type", "null")  # the SDK cannot send a structured null
        return schema if schema_types == "object" or not (only_objects or "null" in schema_types) else None

    def to_mcp_tool(self, *, only_objects: bool) -> dict[str, Any]:
        fields = {
            "name": self.name,
            "description": self.description,
            "inputSchema": self.input_schema,
            "outputSchema": self.get_advertised_output_schema(only_objects=only_objects),
            "annotations": {"idempotentHint": True} if self.pool.idempotent else None,
        }
        return {key: value for key, value in fields.items() if value is not None}


class ToolCatalog:
    def __init__(self, table: RoutingTable, tool_cache: ToolCache) -> None:
        self._table, self._tool_cache = table, tool_cache
        # The original schemas, by (capability, version). The routing table's are rewritten for fast validation.
        self._schemas: dict[tuple[str, str], tuple[JsonSchema | bool, JsonSchema | bool | None]] = {}

    def list_names(self, grants: Grants) -> list[str]:
        """Return the sorted MCP tool names for `grants`.

        An unavailable tool keeps its name, so that a call meant for it never reaches a capability of that name.
        """
        pools = list(self._table.pools.values())  # a copy, because this runs in a thread
        capabilities = {pool.name for pool in pools if _is_granted_capability(grants, pool)}
        capability_names = (
            CAPABILITY_PREFIX + name if self._find_granted_tool(name, grants) else name for name in capabilities
        )
        return sorted([*self._tool_cache.get_available_tools(grants.tools), *capability_names])

    def find_entry(self, name: str, grants: Grants) -> CatalogEntry | None:
        if tool := self._find_granted_tool(name, grants):
            return _build_tool_entry(name, tool)
        pool = self._table.pools.get(name.removeprefix(CAPABILITY_PREFIX))
        return self._build_capability_entry(name, pool) if pool and _is_granted_capability(grants, pool) else None

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        names = None if changed_subjects is None else changed_subjects[Topic.CAPABILITY]
        if names is not None and not names:
            return lambda: None
        rows = SchemaVersion.objects.all()
        if names is not None:
            rows = rows.filter(capability__name__in=names)
        columns = rows.values_list("capability__name", "version", "input_schema", "output_schema")
        loaded_schemas = {
            (name, version): (input_schema, output_schema) for name, version, input_schema, output_schema in columns
        }

        def apply_changes() -> None:
            unchanged_schemas = {
                (name, version): schemas
                for (name, version), schemas in self._schemas.items()
                if names is not None and name not in names
            }
            self._schemas = unchanged_schemas | loaded_schemas

        return apply_changes

    def _find_granted_tool(self, name: str, grants: Grants) -> ToolRoute | None:
        return self._tool_cache.tools.get(name) if is_granted(grants.tools, name) else None

    def _build_capability_entry(self, name: str, pool: Pool) -> CatalogEntry:
        """Return the entry for the capability's default version, or else the newest that an endpoint supports.

        An MCP client has no way to request a version.
        """
        version = pool.default_version
        if pool.schemas_by_version and not version:
            supported_versions = pool.get_supported_versions()
            newest_first = reversed(pool.schemas_by_version)
            version = next((candidate for candidate in newest_first if candidate in supported_versions), None)
        stored_input, stored_output = self._schemas.get((pool.name, version or ""), (True, None))
        input_schema = stored_input if isinstance(stored_input, dict) else {}
        output_schema = stored_output if isinstance(stored_output, dict) else None
        if _can_match_object(input_schema, input_schema, {}):
            return CatalogEntry(name, pool, pool.description, input_schema | {"type": "object"}, output_schema, version)
        if "'$ref'" in repr(input_schema):  # with its own `$id`, a nested schema's references still resolve against it
            input_schema = {"$id": "urn:agent-reach:payload", **input_schema}
        wrapper_schema = {
            "type": "object",
            "properties": {PAYLOAD_ARGUMENT: input_schema},
            "required": [PAYLOAD_ARGUMENT],
        }
        return CatalogEntry(name, pool, pool.description, wrapper_schema, output_schema, version, is_wrapped=True)


def _can_match_object(node: Any, root: JsonSchema, memo: dict[int, bool]) -> bool:
    """Return whether the schema `node` may accept a JSON object. `memo` caches results by `id(node)`."""
    if not isinstance(node, dict):
        return node is not False
    if "type" in node:
        return "object" in node["type"]
    if id(node) not in memo:
        memo[id(node)] = True  # provisional, to stop at a recursive reference
        allowed_values = [node["const"]] if "const" in node else node.get("enum", [{}])
        alternative_groups = [node[key] for key in ("anyOf", "oneOf") if key in node]
        alternative_groups += [
            [subschema] for subschema in (*node.get("allOf", ()), resolve_ref(node.get("$ref"), root))
        ]
        memo[id(node)] = any(isinstance(value, dict) for value in allowed_values) and all(
            any(_can_match_object(subschema, root, memo) for subschema in alternatives)
            for alternatives in alternative_groups
        )
    return memo[id(node)]


def _build_tool_entry(name: str, tool: ToolRoute) -> CatalogEntry:
    listing_entry = listing.describe_tool(tool.definition, "reach")
    return CatalogEntry(
        name, tool.pool, listing_entry["description"], listing_entry["input_schema"], listing_entry["output_schema"]
    )


def _is_granted_capability(grants: Grants, pool: Pool) -> bool:
    return not pool.validator and is_granted(grants.reaches, pool.name, pool.aliases)
