"""Tool definitions and OpenAPI documents for tests."""

import json
import re

import pytest
from msgspec import Raw

from reach_common.errors import ValidationError
from toolbox import actions, argument_validation

MINIMAL_TOOL = {"name": "t", "endpoint": "http://127.0.0.1:1/"}
ANY_ARGUMENTS = {"type": "object", "properties": {}}


def parse_tool(**values):
    return actions.parse_definition(MINIMAL_TOOL | values)


def get_definition_error(**values):
    """Return the `ValidationError` that the tool's definition or address must raise."""
    with pytest.raises(ValidationError) as raised:
        parse_tool(**values).adapter.validate_address([])
    return raised.value


def parse_arguments(input_schema, arguments):
    """Validate and coerce `arguments`, which are encoded as JSON unless they are bytes."""
    text = arguments if isinstance(arguments, bytes) else json.dumps(arguments).encode()
    return argument_validation.parse_arguments(Raw(text), parse_tool(input_schema=input_schema).input_validator)


def get_breaker_state(admin, tool):
    return admin.get(f"/api/endpoints/tool:{tool}").assert_ok()["breaker"]


def count_queued_calls(admin, tool):
    metrics = admin.get("/metrics").assert_ok().text
    match = re.search(rf'endpoint_backlog{{agent_id="tool:{tool}".*}} (\d+)', metrics)  # production adds a label
    return int(match[1]) if match else 0


def get_definition(admin, tool):
    return admin.get(f"/api/tools/{tool}").assert_ok()["definition"]


def build_openapi_text(*names, server, summary="Original", fields=("id",)):
    """Return a document with one GET operation per name, each of which returns an object with `fields`."""
    schema = {"type": "object", "properties": {field: {"type": "string"} for field in fields}}
    responses = {"200": {"content": {"application/json": {"schema": schema}}}}
    paths = {f"/{name}": {"get": {"operationId": name, "summary": summary, "responses": responses}} for name in names}
    return json.dumps({"openapi": "3.1.0", "servers": [{"url": server}], "paths": paths})


def import_openapi(admin, text, **options):
    return admin.post("/api/tools/import", openapi=text, **options).assert_ok().json()
