"""Compiles JSON Schemas without network access, and describes validation errors."""

from typing import Any, NamedTuple

import jsonschema_rs
import msgspec

MAX_MESSAGE_LENGTH = 300


class SchemaViolation(NamedTuple):
    field: str
    message: str
    schema_path: str  # the only field that contains nothing from the validated value

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


class CompiledSchema:
    def __init__(self, schema: dict[str, Any] | bool, *, validate_formats: bool = False) -> None:
        """Compile `schema`. Raise ValueError if it is not a valid JSON Schema."""
        self.source = schema
        try:
            # Without `offline`, a $ref could make the relay fetch any URL or file.
            self.validator = jsonschema_rs.validator_for(
                schema, offline=True, validate_formats=validate_formats or None, mask="the value"
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(getattr(error, "message", error)) from None

    def find_violation(self, text: bytes | msgspec.Raw, root_name: str) -> SchemaViolation | None:
        """Return the first violation in the JSON `text`, or None. Field paths start with `root_name`."""
        try:
            self.validator.validate(msgspec.json.decode(text))
        except jsonschema_rs.ValidationError as error:
            schema_path = "/" + "/".join(map(str, error.schema_path))
            return SchemaViolation(format_field_path(error, root_name), error.message[:MAX_MESSAGE_LENGTH], schema_path)
        except msgspec.ValidationError:
            return SchemaViolation(root_name, "contains a number that is out of range for validation", "/")
        return None


def format_field_path(error: jsonschema_rs.ValidationError, root_name: str) -> str:
    """Return the location of `error` as a path that starts with `root_name`, such as `payload.items[2].price`."""
    path = list(error.instance_path)
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Required):
        path.append(str(error.kind.property))
    segments = (f"[{segment}]" if isinstance(segment, int) else f".{segment}" for segment in path)
    return "".join((root_name, *segments))[:MAX_MESSAGE_LENGTH]
