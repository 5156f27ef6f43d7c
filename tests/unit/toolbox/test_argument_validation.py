"""Coercion and validation of tool arguments."""

import json
from decimal import Decimal
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from agent_reach.json_schema import discriminators
from agent_reach.json_schema.validator import CompiledSchema
from reach_common.errors import Problem
from tests.support.tools import parse_arguments, parse_tool
from toolbox import argument_validation
from toolbox.json_codec import encode_json

NULLABLE_OBJECT = {"anyOf": [{"type": "object", "properties": {"n": {"type": "integer"}}}, {"type": "null"}]}
INTEGER_LIST = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    ("field_type", "value", "expected"),
    [
        ("integer", "3", 3),
        ("integer", 3.0, 3),
        ("integer", "12345678901234567890123", 12345678901234567890123),
        ("float", "0.1", 0.1),
        ("float", "0.12345678901234567890123", Decimal("0.12345678901234567890123")),
        ("boolean", "False", False),
        ("string", 12, "12"),
        ("string", "12", "12"),
        (["integer"], '[1, "2"]', [1, 2]),
        ({"inner": "integer"}, {"inner": "1"}, {"inner": 1}),
        (NULLABLE_OBJECT, {"n": "1"}, {"n": 1}),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "1", 1),
    ],
)
def test_lossless_coercion_is_applied(field_type, value, expected):
    actual = parse_arguments({"a": field_type}, {"a": value})["a"]
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        *(("integer", value) for value in ("3.5", 3.5, "007", "1_000", " 3", "٣", True, "", None)),
        *(("float", value) for value in ("NaN", "1e999", "1,5")),
        *(("boolean", value) for value in ("yes", 1)),
        *(("string", value) for value in (1.5, True, None, [])),
        (["string"], "a, b"),
    ],
)
def test_lossy_coercion_is_rejected(field_type, value):
    with pytest.raises(Problem, match=r"arguments\.a: expected .+, got "):
        parse_arguments({"a": field_type}, {"a": value})


@given(st.integers(-(10**30), 10**30), st.text("0123456789", max_size=30))
def test_quoted_number_keeps_its_exact_value(integer_part, fraction_digits):
    text = f"{integer_part}.{fraction_digits}".removesuffix(".")
    number = parse_arguments({"a": "float"}, {"a": text})["a"]
    assert Decimal(encode_json(number).decode()) == Decimal(text)


@given(st.text() | st.text("-+.0123456789e"))
def test_arbitrary_text_is_rejected_or_coerced_exactly(text):
    try:
        number = parse_arguments({"a": "float"}, {"a": text})["a"]
    except Problem:
        return
    assert Decimal(encode_json(number).decode()) == Decimal(text)


@pytest.fixture
def problem_with_five_errors():
    schema = {
        "quantity": {"type": "integer", "minimum": 1},
        "user_id": "string",
        "size": {"type": "string", "enum": ["S", "M"]},
        "due": {"type": "string", "format": "date"},
    }
    with pytest.raises(Problem) as raised:
        parse_arguments(schema, {"quantity": "0", "userid": "a", "size": "XL", "due": "soon"})
    return raised.value


@pytest.mark.parametrize(
    "message",
    [
        "arguments.quantity: the value is less than the minimum of 1; got 0.",
        'arguments.size: expected one of "S", "M", got the string "XL".',
        'arguments.due: the value is not a "date"; got the string "soon".',
        "arguments.user_id: expected a string, got nothing. It is required.",
        "arguments.userid: unknown field. Did you mean user_id?",
    ],
)
def test_error_has_field_expected_and_actual_value(problem_with_five_errors, message):
    assert message in problem_with_five_errors.detail


def test_log_detail_omits_argument_values(problem_with_five_errors):
    assert "XL" not in problem_with_five_errors.log_detail


@pytest.mark.parametrize(
    "arguments",
    [b"[]", b"null", b'"text"', b'{"a": 1e9999999999999999999999}', b'{"a": 1' + b"0" * 5000 + b"}"],
    ids=["list", "null", "string", "huge exponent", "huge integer"],
)
def test_undecodable_arguments_are_rejected(arguments):
    with pytest.raises(Problem, match="arguments") as raised:
        parse_arguments({"a": "integer"}, arguments)
    assert raised.value.code == "invalid_payload"


def build_expression_schema(has_discriminator):
    def build_branch(operator):
        operator_schema = {"const": operator} if has_discriminator else {"type": "string"}
        properties = {"args": {"type": "array", "items": {"$ref": "#/$defs/E"}}, "op": operator_schema}
        return {"type": "object", "properties": properties, "required": ["op"]}

    branches = [*map(build_branch, ("and", "or", "not")), {"type": "integer"}]
    union = {"oneOf" if has_discriminator else "anyOf": branches}
    return {"type": "object", "properties": {"e": {"$ref": "#/$defs/E"}}, "$defs": {"E": union}}


def build_expression(leaf, depth):
    return {"op": "not", "args": [build_expression(leaf, depth - 1)]} if depth else leaf


def count_errors(errors):
    """Count `errors` and the errors of their union branches, recursively."""
    return sum(1 + sum(map(count_errors, getattr(error.kind, "context", ()))) for error in errors)


@pytest.mark.parametrize(
    ("has_discriminator", "message"), [(True, r"args\[0\]: expected .+, got 1\.5"), (False, "arguments.e")]
)
def test_invalid_leaf_of_recursive_union_is_reported(has_discriminator, message):
    with pytest.raises(Problem, match=message):
        parse_arguments(build_expression_schema(has_discriminator), {"e": build_expression(1.5, 9)})


@pytest.mark.parametrize("has_discriminator", [True, False])
@pytest.mark.parametrize("direction", ["input", "output"])
def test_error_count_of_recursive_union_is_not_exponential(has_discriminator, direction):
    definition = parse_tool(**{f"{direction}_schema": build_expression_schema(has_discriminator)})
    validator = getattr(definition, f"{direction}_validator").validator
    assert 0 < count_errors(validator.iter_errors({"e": build_expression(1.5, 9)})) < 100  # unguarded: over 3**9


@pytest.mark.parametrize("has_discriminator", [True, False])
def test_output_schema_validates_leaf_of_recursive_union(has_discriminator):
    validator = parse_tool(output_schema=build_expression_schema(has_discriminator)).output_validator
    assert validator.find_violation(json.dumps({"e": build_expression(1.5, 9)}).encode(), "result")
    assert not validator.find_violation(json.dumps({"e": build_expression(1, 9)}).encode(), "result")


def test_discriminator_selects_branch_for_coercion():
    arguments = parse_arguments(build_expression_schema(True), {"e": build_expression("1", 2)})
    assert arguments == {"e": build_expression(1, 2)}


def test_unknown_discriminator_value_lists_valid_values():
    with pytest.raises(Problem, match=r'arguments\.e\.op: expected one of "and", "or", "not", got the string "xor"'):
        parse_arguments(build_expression_schema(True), {"e": {"op": "xor"}})


@pytest.mark.parametrize("field_schema", [INTEGER_LIST, {"anyOf": [INTEGER_LIST, {"type": "null"}]}])
def test_large_invalid_list_builds_only_its_first_error(field_schema):
    schema = parse_tool(input_schema={"a": field_schema}).input_validator
    schema.validator = Mock(wraps=schema.validator)
    arguments = {"a": ["x"] * (argument_validation.MAX_VALUES_FOR_FULL_ERRORS + 1)}
    text = json.dumps(arguments).encode()
    with pytest.raises(Problem, match=r"arguments\.a"):
        argument_validation.parse_arguments(Raw(text), schema)
    schema.validator.iter_errors.assert_not_called()
    assert count_errors(schema.collect_errors(arguments, len(text))) < 5


SCALARS = st.sampled_from([None, 1, True, "a", "b"])
FIELD_NAMES = st.sampled_from(["op", "x"])
CONSTANT_SCHEMAS = st.builds(lambda value: {"const": value}, SCALARS)
FIELD_SCHEMAS = CONSTANT_SCHEMAS | st.sampled_from([{"$ref": "#"}, {"type": "string"}, True])
OBJECT_SCHEMAS = st.fixed_dictionaries(
    {"properties": st.dictionaries(FIELD_NAMES, FIELD_SCHEMAS), "required": st.lists(FIELD_NAMES, unique=True)},
    optional={"type": st.just("object")},
)


@given(
    st.dictionaries(st.sampled_from(["anyOf", "oneOf"]), st.lists(OBJECT_SCHEMAS, min_size=2, max_size=4), min_size=1),
    st.booleans(),
    st.lists(st.recursive(SCALARS, lambda inner: st.dictionaries(FIELD_NAMES, inner), max_leaves=5), min_size=10),
)
def test_guarded_unions_accept_the_same_values(schema, allows_extra_fields, values):
    schema |= {"unevaluatedProperties": allows_extra_fields}
    original = CompiledSchema(schema).validator
    for detailed_errors in (True, False):
        guarded = CompiledSchema(discriminators.guard_unions(schema, detailed_errors=detailed_errors)).validator
        assert list(map(guarded.is_valid, values)) == list(map(original.is_valid, values))
