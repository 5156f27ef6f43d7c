import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from console.queries import tool_arguments
from toolbox.actions import parse_definition

SHORT_SCHEMAS = st.recursive(
    st.sampled_from(["string", "integer", "float", "boolean", "object", "array", "any"]),
    lambda inner: st.lists(inner, min_size=1, max_size=1) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
    max_leaves=4,
).filter(lambda schema: sum(map(repr(schema).count, "[{")) < tool_arguments.MAX_DEPTH)


@given(SHORT_SCHEMAS)
def test_skeleton_is_valid_against_its_schema(schema):
    definition = parse_definition({"name": "a", "endpoint": "http://127.0.0.1:1/", "input_schema": {"a": schema}})
    skeleton = tool_arguments.build_skeleton(definition.input_schema)
    assert not definition.input_validator.find_violation(skeleton.encode(), "payload")


@pytest.mark.parametrize(
    ("property_schema", "placeholder"),
    [
        ({"enum": ["on", "off"]}, "on"),
        ({"type": ["null", "integer"], "minimum": 1}, 1),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/a~1b"}]}, ""),
        ({"$ref": "#"}, {"a": {"a": {"a": {"a": {"a": None}}}}}),
        (True, None),
    ],
)
def test_skeleton_has_placeholder_for_required_argument_only(property_schema, placeholder):
    schema = {"properties": {"a": property_schema, "b": {}}, "required": ["a"], "$defs": {"a/b": {"type": "string"}}}
    assert json.loads(tool_arguments.build_skeleton(schema)) == {"a": placeholder}
    assert [argument.is_required for argument in tool_arguments.list_arguments(schema)] == [True, False]
