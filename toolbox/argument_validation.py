"""Validation of tool arguments, with type coercion and error messages that a language model can act on.

A value is coerced only if the schema rejects it as given, and only if the coercion is lossless.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import jsonschema_rs
import msgspec
from jsonschema_rs import ValidationError
from jsonschema_rs import ValidationErrorKind as Kind

from agent_reach.json_schema import discriminators
from agent_reach.json_schema.validator import CompiledSchema, format_field_path
from agent_reach.wire import json_validation
from reach_common.errors import Problem
from toolbox.error_messages import ArgumentError, describe_value, format_names, format_suggestion
from toolbox.json_codec import NUMBER_PATTERN, decode_json, encode_json

MAX_REPORTED_ERRORS = 5
MAX_VALUES_FOR_FULL_ERRORS = 10_000
MAX_COERCION_PASSES = 4
TYPE_DESCRIPTIONS = {"string": "a string", "integer": "an integer", "number": "a number", "boolean": "true or false"}
TYPE_DESCRIPTIONS |= {"object": "an object", "array": "a list", "null": "null"}

_NOT_COERCED = object()


class InputSchema(CompiledSchema):
    """A tool's compiled `input_schema`."""

    def __init__(self, schema: dict[str, Any]) -> None:
        super().__init__(discriminators.guard_unions(schema, detailed_errors=True), validate_formats=True)
        self._original_schema = schema
        # Draft 7 and earlier ignore the siblings of a $ref.
        properties = {} if "$ref" in schema else schema.get("properties", {})
        self.non_string_types = {
            name: [property_schema["type"]]
            for name, property_schema in properties.items()
            if isinstance(property_schema, dict)
            and "$ref" not in property_schema
            and property_schema.get("type") in ("integer", "number", "boolean")
        }

    def collect_errors(self, arguments: dict[str, Any], size_bytes: int) -> list[ValidationError]:
        """Return the validation errors of `arguments`, or only the first if the arguments are large.

        `iter_errors` builds every error before it yields one, which is expensive for large arguments.
        """
        # Each value takes at least 1 byte, so small arguments need no counting.
        if size_bytes <= MAX_VALUES_FOR_FULL_ERRORS or not _has_too_many_values(arguments):
            return list(self.validator.iter_errors(arguments))
        try:
            self._fail_fast_schema.validator.validate(arguments)
        except ValidationError as error:
            return [error]
        return []

    @cached_property
    def _fail_fast_schema(self) -> CompiledSchema:
        return CompiledSchema(
            discriminators.guard_unions(self._original_schema, detailed_errors=False), validate_formats=True
        )


def parse_arguments(raw_arguments: msgspec.Raw, schema: InputSchema) -> dict[str, Any]:
    """Decode, coerce and validate `raw_arguments`.

    Raise an `invalid_payload` problem that lists up to `MAX_REPORTED_ERRORS` errors.
    """
    try:
        arguments = decode_json(raw_arguments)
        if isinstance(arguments, str):  # OpenAI models send their arguments as a JSON-encoded string
            arguments = _coerce_value(arguments or "{}", ["object"], arguments)
        if not isinstance(arguments, dict):
            raise ArgumentError("", f"expected an object, got {describe_value(arguments)}.")
        for name in arguments.keys() & schema.non_string_types.keys():  # fast path for quoted scalars
            arguments[name] = _coerce_value(arguments[name], schema.non_string_types[name], arguments[name])
        for _ in range(MAX_COERCION_PASSES):  # one coercion can expose a nested value that needs another
            if schema.validator.is_valid(arguments):
                return arguments
            errors = schema.collect_errors(arguments, len(raw_arguments))
            if not sum(_coerce_in_place(arguments, error) for error in errors):
                break
        else:
            errors = schema.collect_errors(arguments, len(raw_arguments))
    except (ValueError, ArithmeticError, msgspec.DecodeError, jsonschema_rs.ReferencingError):
        raise ArgumentError("", "a number is too large to validate.") from None
    if not errors:
        return arguments
    descriptions = (description for error in errors for description in _describe_error(error, schema))
    field_errors = list(islice(descriptions, MAX_REPORTED_ERRORS))
    schema_pointer = "/" + "/".join(map(str, errors[0].schema_path))
    raise Problem(
        "invalid_payload",
        " ".join(f"{field}: {message}" for field, message in field_errors),
        log_detail=f"The arguments violate input_schema at {schema_pointer}.",
        field=field_errors[0][0],
    )


def _has_too_many_values(arguments: dict[str, Any]) -> bool:
    values: list[Any] = [arguments]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > MAX_VALUES_FOR_FULL_ERRORS:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False


def _get_expected_types(error: ValidationError) -> list[str]:
    """Return the JSON types that the schema accepts, or an empty list if `error` is not a type mismatch."""
    if isinstance(error.kind, Kind.Type):
        return list(error.kind.types)
    if isinstance(error.kind, Kind.AnyOf | Kind.OneOfNotValid):
        errors_by_branch = [
            [branch_error for branch_error in branch_errors if branch_error.instance_path == error.instance_path]
            for branch_errors in error.kind.context
        ]
        types_by_branch = [
            [type_name for branch_error in branch_errors for type_name in _get_expected_types(branch_error)]
            for branch_errors in errors_by_branch
        ]
        if all(types_by_branch):
            return list(dict.fromkeys(type_name for branch_types in types_by_branch for type_name in branch_types))
    return []


def _get_matching_branch_errors(error: ValidationError) -> list[ValidationError]:
    """Return the errors of the only union branch that matches the value's type and discriminator.

    An example is the object branch of "object or null". Return an empty list unless exactly one branch matches.
    """
    if not isinstance(error.kind, Kind.AnyOf | Kind.OneOfNotValid):
        return []
    matching_branches = [
        branch_errors
        for branch_errors in error.kind.context
        if not any(
            branch_error.instance_path == error.instance_path
            and (_get_expected_types(branch_error) or isinstance(branch_error.kind, Kind.FalseSchema))
            for branch_error in branch_errors
        )
    ]
    return list(matching_branches[0]) if len(matching_branches) == 1 else []


def _coerce_in_place(arguments: dict[str, Any], error: ValidationError) -> bool:
    """Coerce the value in `arguments` that `error` refers to. Return whether anything changed."""
    if branch_errors := _get_matching_branch_errors(error):
        return bool(sum(_coerce_in_place(arguments, branch_error) for branch_error in branch_errors))
    if not error.instance_path:
        return False
    *parent_keys, last_key = error.instance_path
    container: Any = arguments
    for key in parent_keys:
        container = container[str(key) if isinstance(container, dict) else key]
    last_key = str(last_key) if isinstance(container, dict) else last_key
    value = _coerce_value(container[last_key], _get_expected_types(error), _NOT_COERCED)
    if value is not _NOT_COERCED:
        container[last_key] = value
    return value is not _NOT_COERCED


def _coerce_value(value: Any, expected_types: list[str], default: Any) -> Any:
    """Return `value` losslessly converted to one of `expected_types`, or `default` if that is impossible."""
    if type(value) is int and "string" in expected_types:
        return str(value)
    if not isinstance(value, str):
        return default
    if "boolean" in expected_types and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if NUMBER_PATTERN.fullmatch(value):
        number = decode_json(value)
        is_expected = "number" in expected_types or ("integer" in expected_types and isinstance(number, int))
        return number if is_expected else default
    if {"{": "object", "[": "array"}.get(value.lstrip()[:1]) in expected_types:
        try:
            return decode_json(json_validation.validate_json(value.encode()))
        except (ValueError, msgspec.DecodeError):
            return default
    return default


def _describe_error(error: ValidationError, schema: CompiledSchema) -> Iterator[tuple[str, str]]:
    """Yield a (field path, message) pair for each mistake that `error` reports."""
    field, kind = format_field_path(error, "arguments"), error.kind
    if branch_errors := _get_matching_branch_errors(error):
        yield from _describe_error(branch_errors[0], schema)
    elif expected_types := _get_expected_types(error):
        expected = " or ".join(TYPE_DESCRIPTIONS[type_name] for type_name in expected_types)
        yield field, f"expected {expected}, got {describe_value(error.instance)}."
    elif isinstance(kind, Kind.Required):
        property_schema = _get_sibling_properties(error, schema).get(kind.property)
        type_name = str(property_schema.get("type")) if isinstance(property_schema, dict) else ""
        yield field, f"expected {TYPE_DESCRIPTIONS.get(type_name, 'a value')}, got nothing. It is required."
    elif isinstance(kind, Kind.AdditionalProperties | Kind.UnevaluatedProperties):
        known_fields = list(_get_sibling_properties(error, schema))
        for name in kind.unexpected[:MAX_REPORTED_ERRORS]:
            hint = format_suggestion(name, known_fields) or f" The fields are: {format_names(known_fields)}."
            yield f"{field}.{name[:100]}", f"unknown field.{hint}"
    elif isinstance(kind, Kind.Enum):
        yield field, f"expected one of {_format_values(kind.options)}, got {describe_value(error.instance)}."
    elif isinstance(kind, Kind.AnyOf | Kind.OneOfNotValid) and (
        discriminator := _find_unmatched_discriminator(error, schema)
    ):
        name, values = discriminator
        instance = error.instance
        actual = describe_value(instance[name]) if isinstance(instance, dict) and name in instance else "nothing"
        yield f"{field}.{name}", f"expected one of {_format_values(values)}, got {actual}."
    else:
        yield field, f"{error.message[:300]}; got {describe_value(error.instance)}."


def _format_values(values: Iterable[Any]) -> str:
    return format_names([encode_json(value).decode() for value in values])


def _find_unmatched_discriminator(error: ValidationError, schema: CompiledSchema) -> tuple[str, list[Any]] | None:
    """Return the name and allowed values of the union's discriminator, if the instance matches none of them."""
    tags_by_branch = [
        branch_tags
        for branch in _get_schema_node(error.schema_path, schema, list)
        if (branch_tags := discriminators.get_discriminators(branch))
    ]
    if not (tags_by_branch and isinstance(instance := error.instance, dict)):
        return None
    for name in tags_by_branch[0]:
        values = [value for branch_tags in tags_by_branch for value in branch_tags.get(name, ())]
        if all(name in branch_tags for branch_tags in tags_by_branch) and instance.get(name) not in values:
            return name, values
    return None


def _get_sibling_properties(error: ValidationError, schema: CompiledSchema) -> dict[str, Any]:
    """Return the `properties` of the subschema that produced `error`."""
    return dict(_get_schema_node([*error.schema_path[:-1], "properties"], schema, dict))


def _get_schema_node(path: list[str | int], schema: CompiledSchema, expected_type: type) -> Any:
    """Return the node of `schema` at `path`, or an empty `expected_type` if it is missing or has another type."""
    node: Any = schema.source
    try:
        for key in path:
            node = node[str(key) if isinstance(node, dict) else key]
    except (LookupError, TypeError):
        return expected_type()
    return node if isinstance(node, expected_type) else expected_type()
