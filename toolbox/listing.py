"""Tool descriptions in the formats that language models take."""

from typing import Any, Literal

from toolbox.definition import ToolDefinition
from toolbox.results.output_schema import filter_schema

ListingFormat = Literal["reach", "openai", "anthropic"]

MAX_DESCRIBED_FIELDS = 30  # result fields appended to one tool's description


def describe_tool(definition: ToolDefinition, listing_format: ListingFormat) -> dict[str, Any]:
    """Return the tool's listing in `listing_format`.

    Its endpoint and credential are for operators only, and are omitted.
    """
    spec, output_schema = definition.spec, definition.output_schema
    parameters = {"type": "object", "properties": {}, **definition.input_schema}
    if listing_format == "reach":
        return {
            "name": spec.name,
            "description": spec.description,
            "protocol": spec.protocol,
            "idempotent": definition.idempotent,
            "input_schema": parameters,
            "output_schema": output_schema and filter_schema(output_schema, definition.filter_tree),
            "fields": definition.field_descriptions,
        }
    description = _build_description_with_fields(definition)  # the other formats have no output schema
    if listing_format == "anthropic":
        return {"name": spec.name, "description": description, "input_schema": parameters}
    return {"type": "function", "function": {"name": spec.name, "description": description, "parameters": parameters}}


def _build_description_with_fields(definition: ToolDefinition) -> str:
    lines = [f"- {path}: {description}" for path, description in definition.field_descriptions.items()]
    if not lines:
        return definition.spec.description
    return "\n".join([definition.spec.description, "", "The result's fields:", *lines[:MAX_DESCRIBED_FIELDS]]).strip()
