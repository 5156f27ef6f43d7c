"""Conversion of OpenAPI operations to tool definitions."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.json_schema.validator import CompiledSchema
from reach_common.errors import ValidationError
from toolbox.actions import parse_definition
from toolbox.openapi import bundler, importer
from toolbox.openapi.importer import parse_document
from toolbox.openapi.names import assign_tool_names
from toolbox.openapi.ref_resolver import RefResolver
from toolbox.openapi.schema_converter import SchemaConverter

STRING = {"type": "string"}


def build_ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def build_message(schema, content_type="application/json", **fields):
    """Return a request body or a response."""
    return {"content": {content_type: {"schema": schema}}, **fields}


def parse_paths(paths, schemas=None, version="3.1.0"):
    servers = [{"url": "http://127.0.0.1:9"}]
    document = {"openapi": version, "servers": servers, "paths": paths, "components": {"schemas": schemas or {}}}
    return parse_document(document, None)


def parse_operation(schemas=None, path="/a", version="3.1.0", **operation):
    parsed = parse_paths({path: {"post": {"operationId": "t", **operation}}}, schemas, version)
    assert parsed.skipped == {}
    return parse_definition(parsed.tools["t"])


@pytest.fixture
def tool_with_three_ids():
    parameters = [
        {"name": "id", "in": "query", "schema": {"type": "array"}, "style": "pipeDelimited"},
        {"name": "X-Ticket", "in": "header", "schema": STRING},
        {"name": "Authorization", "in": "header", "required": True},
        {"name": "theme", "in": "cookie"},
    ]
    body = build_message({"allOf": [build_ref("Base"), {"properties": {"note": STRING}}]}, "application/vnd.shop+json")
    return parse_operation({"Base": {"properties": {"id": STRING}}}, "/a/{id}", parameters=parameters, requestBody=body)


def test_repeated_argument_name_gets_location_prefix(tool_with_three_ids):
    assert list(tool_with_three_ids.input_schema["properties"]) == ["id", "query_id", "X-Ticket", "body_id", "note"]


def test_each_argument_is_sent_in_its_location(tool_with_three_ids):
    arguments = {"id": "p", "query_id": [1, 2], "X-Ticket": "t", "body_id": "b"}
    request = tool_with_three_ids.adapter.prepare_request(arguments)
    assert unquote(request.target) == "/a/p?id=1|2"
    assert request.body == b'{"id":"b"}'
    assert request.headers["X-Ticket"] == "t"
    assert request.headers["Content-Type"] == "application/vnd.shop+json"


def test_form_body_follows_its_encoding():
    media = {"schema": {"properties": {"ids": {"type": "array"}}}, "encoding": {"ids": {"explode": False}}}
    definition = parse_operation(requestBody={"content": {"application/x-www-form-urlencoded; charset=utf-8": media}})
    assert definition.adapter.prepare_request({"ids": [1, 2]}).body == b"ids=1%2C2"


@pytest.mark.parametrize(
    "body",
    [
        build_message({"type": "array"}),
        build_message({"properties": {"a": STRING}, "additionalProperties": STRING}),
        build_message({"properties": {"a": STRING}, "minProperties": 1}),
        build_message({"oneOf": [{"properties": {"a": STRING}}, STRING]}),
        build_message({"properties": {"a": STRING}, "required": ["a"]}, required=False),
    ],
)
def test_body_not_described_by_its_properties_is_one_argument(body):
    assert parse_operation(requestBody=body).values["parameters"] == {"body": "whole_body"}


def test_operation_server_overrides_document_server():
    variables = {"port": {"default": 8}, "stage": {"default": "b"}}
    server = {"url": "http://127.0.0.1:{port}/{stage}", "variables": variables}
    tools = parse_paths({"/a": {"get": {}, "put": {"servers": [server]}}}).tools
    assert tools["get_a"]["endpoint"] == "http://127.0.0.1:9/a"
    assert tools["put_a"]["endpoint"] == "http://127.0.0.1:8/b/a"


def test_operation_parameter_overrides_path_parameter():
    parameter = {"name": "q", "in": "query", "schema": STRING}
    path_item = {"parameters": [parameter], "get": {}, "put": {"parameters": [parameter | {"required": True}]}}
    tools = parse_paths({"/a": path_item}).tools
    assert tools["get_a"]["input_schema"]["required"] == []
    assert tools["put_a"]["input_schema"]["required"] == ["q"]


@pytest.mark.parametrize(
    ("version", "schema", "valid_value", "invalid_value"),
    [
        ("3.0.0", {"allOf": [build_ref("a~1b")], "nullable": True}, None, 1),
        ("3.0.0", {"type": "string", "enum": [200], "nullable": True}, "200", 200),
        ("3.0.0", build_ref("a~1b") | {"maxLength": 1}, "long", 1),
        ("3.1.0", build_ref("a~1b") | {"maxLength": 1}, "a", "long"),
        ("3.0.0", {"minimum": "1.5", "exclusiveMinimum": True}, 2, 1.5),
        ("3.1.0", {"$ref": "#word"}, "a", 1),
        ("3.1.0", {"$ref": "urn:list"}, ["a"], [1]),
        ("3.1.0", build_ref("%E8%A1%A8/prefixItems/0"), "a", 1),
        ("3.1.0", {"type": ["integer", None], "exclusiveMaximum": 3}, None, 3),
        ("3.1.0", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ("3.0.0", build_ref("Pet"), {"kind": "cat"}, {}),
    ],
)
def test_schema_follows_its_openapi_version(version, schema, valid_value, invalid_value):
    pet_union = {"oneOf": [build_ref("Cat"), build_ref("Dog")], "discriminator": {"propertyName": "kind"}}
    schemas = {
        "a/b": STRING | {"$anchor": "word"},
        "表": {"$id": "urn:list", "prefixItems": [STRING]},
        "Pet": {"required": ["kind"], **pet_union},
        "Cat": {"allOf": [build_ref("Pet")]},
        "Dog": {"allOf": [build_ref("Pet")]},
    }
    parameters = [{"name": "v", "in": "query", "schema": schema}]
    responses = {"2XX": build_message(schema)}
    definition = parse_operation(schemas, version=version, parameters=parameters, responses=responses)
    assert definition.input_validator.validator.is_valid({"v": valid_value})
    assert not definition.input_validator.validator.is_valid({"v": invalid_value})
    assert definition.output_validator.validator.is_valid(valid_value)
    assert not definition.output_validator.validator.is_valid(invalid_value)


RESPONSES = {"200": build_message(STRING), "201": build_message({"type": "array"}), "204": {}, "404": build_message({})}


def test_output_schema_is_the_union_of_2xx_responses():
    assert parse_operation(responses=RESPONSES).output_schema == {"anyOf": [STRING, {"type": "array"}]}


def test_non_json_2xx_response_removes_output_schema():
    assert parse_operation(responses=RESPONSES | {"202": build_message(STRING, "text/csv")}).output_schema is None


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        ({"parameters": [{"name": "sid", "in": "cookie", "required": True}]}, "requires the cookie sid"),
        ({"parameters": [{"name": "id", "in": "path", "style": "matrix"}]}, "style=matrix"),
        ({"parameters": [{"name": "b", "in": "body"}]}, "parameters.in: "),
        ({"parameters": [build_ref("Loop")]}, "circular"),
        ({"requestBody": build_message({"type": "file"})}, "type=file"),
        ({"requestBody": build_message(build_ref("Missing"))}, "Missing was not found"),
        ({"requestBody": build_message({"$ref": None})}, "not a string"),
        ({"responses": {"200": build_message(STRING, "image/png")}}, "response is image/png"),
        ([1], "expected `object`"),
    ],
)
def test_unsupported_operation_is_skipped_with_its_reason(operation, reason):
    parsed = parse_paths({"/{id}": {"post": operation, "get": {}}}, {"Loop": build_ref("Loop")})
    assert list(parsed.tools) == ["get_id"]
    assert reason in parsed.skipped["post_id"]


@pytest.mark.parametrize(
    ("document", "field"),
    [
        ({"swagger": "2.0"}, "swagger"),
        ({"openapi": "3.10.0"}, "openapi"),
        ({"openapi": 3.1}, "paths"),
        ({"openapi": 3.1, "paths": {"/a": {"get": {}}}}, "servers"),
    ],
)
def test_unsupported_document_reports_its_field(document, field):
    with pytest.raises(ValidationError) as raised:
        parse_document(document, None)
    assert raised.value.field == field


@given(st.lists(st.none() | st.text() | st.sampled_from(["a.b", "a_b", "import", "x" * 70, 7]), max_size=8))
def test_every_operation_gets_a_unique_valid_name(operation_ids):
    names = assign_tool_names([(operation_id, "get", "/a") for operation_id in operation_ids])
    assert len(set(names) - {"import"}) == len(operation_ids)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,63}", name) for name in names)
    if "a_b" in operation_ids:
        assert names[operation_ids.index("a_b")] == "a_b"


SCHEMAS = st.recursive(
    st.sampled_from([STRING, {"minimum": 1}, {"type": "integer", "nullable": True}, {"required": ["a"]}]),
    lambda inner: st.one_of(
        st.builds(lambda key, child: {key: child}, st.sampled_from(["not", "items", "contains"]), inner),
        st.builds(lambda key, child: {key: child}, st.sampled_from(["oneOf", "allOf"]), st.lists(inner, min_size=1)),
        st.builds(lambda child: {"type": "object", "properties": {"a": child}}, inner),
    ),
    max_leaves=6,
)


@given(SCHEMAS, st.integers(0, 3))
def test_truncated_schema_accepts_every_valid_value(schema, max_depth):
    converter = SchemaConverter(RefResolver({}), "readOnly", is_openapi_3_0=True)
    complete = CompiledSchema(converter.convert_schema(schema, is_complete=True).schema).validator
    truncated = CompiledSchema(
        converter.convert_schema(schema, is_complete=False, max_depth=max_depth).schema
    ).validator
    for value in filter(complete.is_valid, (None, 0, 2, "a", [], [0], ["a", 2], {}, {"a": 0}, {"a": {"a": "a"}})):
        assert truncated.is_valid(value)


def build_schema_cycle(schema_count, **properties):
    """Return the schemas S0, S1 and so on, each of which refers to the next."""
    return {
        f"S{index}": {
            "type": "object",
            "properties": {**properties, "next": build_ref(f"S{(index + 1) % schema_count}")},
        }
        for index in range(schema_count)
    }


@pytest.fixture(scope="module")
def large_import():
    """The import of 299 operations that share a cycle of schemas, and of one that has a schema of its own."""
    schemas = build_schema_cycle(3 * bundler.MAX_DEFS, n=STRING) | {"Own": {"properties": {"child": build_ref("Own")}}}
    messages = {name: build_message(build_ref(name)) for name in list(schemas)[-300:]}
    paths = {f"/{name}": {"put": {"requestBody": body, "responses": {"200": body}}} for name, body in messages.items()}
    return parse_paths(paths, schemas)


def test_tools_that_share_a_large_graph_are_truncated(large_import):
    assert len(large_import.tools) == 300
    assert len(large_import.shortened) == 299
    assert len(json.dumps(large_import.tools, separators=(",", ":"))) < 14_000_000


def test_tool_bundles_only_the_schemas_it_refers_to(large_import):
    assert list(large_import.tools["put_Own"]["input_schema"]["$defs"]) == ["Own"]


def test_truncated_tool_validates_shallow_fields(large_import):
    with ThreadPoolExecutor(1) as executor:  # as in a relay, whose threads have smaller stacks than the main thread
        definition = executor.submit(parse_definition, large_import.tools[f"put_S{3 * bundler.MAX_DEFS - 1}"]).result()
    for schema in (definition.input_validator, definition.output_validator):
        assert schema.validator.is_valid({"next": {"next": {"n": "a"}}})
        assert not schema.validator.is_valid({"next": {"next": {"n": 1}}})


def test_shared_schemas_are_converted_once():
    schema_count = operation_count = 20
    paths = {f"/p{index}": {"put": {"requestBody": build_message(build_ref("S0"))}} for index in range(operation_count)}
    convert_node = SchemaConverter._convert_node
    with mock.patch.object(SchemaConverter, "_convert_node", autospec=True, side_effect=convert_node) as spy:
        parse_paths(paths, build_schema_cycle(schema_count))
    assert schema_count <= spy.call_count <= 2 * (schema_count + operation_count)


def test_oversized_output_schema_loses_depth():
    properties = {f"field_{index}": STRING | {"description": "x" * 500} for index in range(5000)}
    schema = {"type": "object", "properties": {"id": STRING, "wide": {"type": "object", "properties": properties}}}
    definition = parse_operation(responses={"200": build_message(schema)})
    assert definition.output_schema["properties"] == {"id": STRING, "wide": {"type": "object"}}


def test_oversized_input_schema_loses_descriptions_before_constraints(monkeypatch):
    monkeypatch.setattr(importer, "INPUT_LIMITS", importer.INPUT_LIMITS._replace(budget_bytes=80_000))
    schemas = build_schema_cycle(40, title={"type": "integer", "minimum": 1, "description": "x" * 2000})
    paths = {f"/p{index}": {"put": {"requestBody": build_message(build_ref("S0"))}} for index in range(2)}
    parsed = parse_paths(paths, schemas)
    definition = parse_definition(parsed.tools["put_p0"])
    deeply_invalid_arguments = {"title": 0}
    for _ in range(39):
        deeply_invalid_arguments = {"next": deeply_invalid_arguments}
    assert parsed.shortened == []
    assert not definition.input_validator.validator.is_valid(deeply_invalid_arguments)
    assert "description" in definition.input_schema["$defs"]["S1"]["properties"]["title"]
    assert "description" not in definition.input_schema["$defs"]["S39"]["properties"]["title"]
