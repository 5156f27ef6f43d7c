"""A tool's parsed definition: its spec, schemas, output filter and adapter."""

from collections import Counter
from functools import cached_property
from typing import Any

import msgspec

from agent_reach.json_schema.validator import CompiledSchema
from agent_reach.wire.policy import Policy
from reach_common import validation
from reach_common.errors import ValidationError, prefix_error_path
from toolbox import argument_validation, schemas, search
from toolbox.adapters import adapter_classes
from toolbox.results import output_filter
from toolbox.results.output_schema import OutputField, OutputSchema, list_output_fields, validate_filter_paths
from toolbox.specs import ToolSpec

RESERVED_NAMES = ("import", "export")  # they would collide with /api/tools/import and /api/tools/export


class ToolDefinition:
    """A tool's definition, parsed from the `values` given in relay.yaml, the API or the admin."""

    def __init__(self, values: dict[str, Any]) -> None:
        """Parse `values`, or raise `ValidationError`. Schemas are compiled later, on first use or on validation."""
        protocol = values.get("protocol", "http")
        if not isinstance(protocol, str) or protocol not in adapter_classes:
            raise ValidationError("protocol", f"must be one of {', '.join(adapter_classes)}.")
        self.values = values
        spec: ToolSpec = validation.convert_value(values, adapter_classes[protocol].Spec, strict=False)
        self.spec = spec
        self.input_schema = schemas.expand_shorthand(spec.input_schema, "input_schema", is_input=True)
        self.output_schema = spec.output_schema and schemas.expand_shorthand(
            spec.output_schema, "output_schema", is_input=False
        )
        self.filter_tree = output_filter.compile_filter(spec.output_filter)
        self.adapter = adapter_classes[protocol](spec, self.input_schema)
        self.idempotent = self.adapter.is_idempotent_by_default if spec.idempotent is None else spec.idempotent
        self.in_use_until = 0.0  # the latest deadline of any call admitted with this definition

    def validate_fields(self) -> None:
        """Run the checks that are too slow for `__init__`, or raise `ValidationError`."""
        spec = self.spec
        if spec.name in RESERVED_NAMES:
            raise ValidationError("name", f"{spec.name} is reserved, because /api/tools/{spec.name} is an API route.")
        if spec.fallback == spec.name:
            raise ValidationError("fallback", "must differ from name.")
        if self.input_schema.get("type", "object") != "object":
            raise ValidationError("input_schema", "must have type object, because arguments are named.")
        with prefix_error_path("policy"):
            validation.convert_value(spec.policy, Policy, strict=False)
        for name, schema in (("input", self.input_schema), ("output", self.output_schema)):
            try:
                CompiledSchema(schema or {}, validate_formats=name == "input")
            except ValueError as error:
                raise ValidationError(f"{name}_schema", f"is not a self-contained JSON Schema: {error}.") from None
        if self.output_schema:
            validate_filter_paths(self.output_schema, spec.output_filter)
        self.adapter.validate_spec()

    def encode_values(self) -> str:
        """Return `values` as they are stored in `Tool.definition`."""
        return msgspec.json.encode(self.values).decode()

    @cached_property
    def input_validator(self) -> argument_validation.InputSchema:
        return argument_validation.InputSchema(self.input_schema)

    @cached_property
    def output_validator(self) -> CompiledSchema | None:
        return OutputSchema(self.output_schema, self.filter_tree) if self.output_schema else None

    @cached_property
    def output_fields(self) -> list[OutputField]:
        """The result fields that pass the output filter."""
        return list_output_fields(self.output_schema, self.filter_tree) if self.output_schema else []

    @cached_property
    def search_term_counts(self) -> Counter[str]:
        field_names = [*self.input_schema.get("properties", ()), *(field.path for field in self.output_fields)]
        return search.count_terms(self.spec.name, self.spec.description, field_names)

    @property
    def field_descriptions(self) -> dict[str, str]:
        """The descriptions of the result fields, keyed by path."""
        return {field.path: field.description for field in self.output_fields if field.description}

    @property
    def undescribed_fields(self) -> list[str]:
        """The paths of the leaf result fields that have no description."""
        return [field.path for field in self.output_fields if field.is_leaf and not field.description]
