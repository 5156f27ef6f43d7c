"""The schema shorthand, and the fields of an output schema."""

import pytest

from tests.support.tools import parse_arguments, parse_tool
from toolbox.results.output_schema import filter_schema
from toolbox.schemas import expand_shorthand

KEYWORD_FIELDS = {"type": "string", "title": "string"}


@pytest.mark.parametrize(
    "shorthand", [{"type": "string"}, {"type": "object", "name": "string"}, {"description": "string", "items": ["any"]}]
)
def test_shorthand_field_may_have_the_name_of_a_keyword(shorthand):
    assert list(expand_shorthand(shorthand, "", is_input=True)["properties"]) == list(shorthand)


@pytest.mark.parametrize(
    "schema", [{"type": "object"}, {"type": "object", "properties": {"a": {}}, "x-note": 1}, {"$ref": "#/$defs/a"}]
)
def test_json_schema_is_not_expanded(schema):
    assert expand_shorthand(schema, "", is_input=True) == schema


def test_output_shorthand_with_only_keyword_names_has_fields():
    assert list(parse_tool(output_schema=KEYWORD_FIELDS).output_schema["properties"]) == ["type", "title"]


def test_nested_shorthand_with_only_keyword_names_has_fields():
    arguments = {"a": {"type": "x", "title": "y"}}
    assert parse_arguments({"a": KEYWORD_FIELDS}, arguments) == arguments


def test_field_descriptions_follow_recursive_refs():
    children = {"items": {"$ref": "#/$defs/node"}}
    node = {"properties": {"name": {"description": "The name"}, "secret": {}, "children": children}}
    schema = {"type": "object", "properties": {"root": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    definition = parse_tool(output_schema=schema, output_filter=["root.name", "root.children"])
    assert definition.field_descriptions == {"root.name": "The name"}
    assert definition.undescribed_fields == ["root.children"]


def test_filtering_a_recursive_array_schema_terminates():
    array_schema = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}
    assert "a" in filter_schema({"anyOf": [array_schema, {"properties": {"a": {}}}]}, {"a": {}})["properties"]
