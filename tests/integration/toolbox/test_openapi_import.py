"""Tools that are imported from an OpenAPI document, and then called."""

import json

import pytest

from tests.support.tools import import_openapi

LAMP_DOCUMENT = """\
openapi: 3.0.3
info: {title: 灯, version: 2027-01-15}
servers: [{url: /v1}]
paths:
  /rooms/{id}/lamps:
    parameters: [{$ref: '#/components/parameters/room'}]
    post:
      operationId: lamps.add
      summary: 添加一盏灯
      requestBody: {$ref: '#/components/requestBodies/lamp'}
      responses:
        201: {$ref: '#/components/responses/lamp'}
    put:
      operationId: lamps.photo
      requestBody:
        content: {multipart/form-data: {schema: {type: object}}}
components:
  parameters:
    room: {name: id, in: path, required: true, schema: {type: integer}}
  requestBodies:
    lamp: {content: {application/json: {schema: {$ref: '#/components/schemas/Lamp'}}}}
  responses:
    lamp: {content: {application/json: {schema: {$ref: '#/components/schemas/Lamp'}}}}
  schemas:
    Lamp:
      type: object
      required: [serial, state, pin]
      properties:
        serial: {type: string, readOnly: true}
        pin: {type: string, writeOnly: true}
        state: {type: string, enum: [on, off]}
        made: {type: string, format: date, enum: [2027-01-15], example: 2027-01-15}
        watts: {type: number, nullable: true, minimum: 0, exclusiveMinimum: true}
        next: {$ref: '#/components/schemas/Lamp'}
"""
LAMP = {"state": "off", "pin": "1", "made": "2027-01-15", "watts": None, "next": {"state": "on", "pin": "2"}}


@pytest.fixture
def service(new_service):
    return new_service(status=201, body=b'{"serial": "s", "state": "on", "watts": null}')


@pytest.fixture
def import_result(admin, service):
    yield import_openapi(admin, LAMP_DOCUMENT, base_url=f"{service.origin}/v1/")
    admin.delete("/api/tools/lamps_add").assert_ok()


def test_relative_server_url_requires_base_url(admin):
    assert "base_url is required" in admin.post("/api/tools/import", openapi=LAMP_DOCUMENT)["detail"]


def test_multipart_operation_is_skipped(import_result):
    assert import_result["created"] == ["lamps_add"]
    assert list(import_result["skipped"]) == ["lamps_photo"]
    assert "multipart/form-data" in import_result["skipped"]["lamps_photo"]


def test_imported_tool_sends_valid_arguments(admin, service, import_result):
    assert admin.call_tool("lamps_add", {"id": "7", **LAMP}).assert_ok()["result"]["serial"] == "s"
    (request,) = service.calls
    assert request.request_line == "POST /v1/rooms/7/lamps"
    assert json.loads(request.body) == LAMP


@pytest.mark.parametrize(
    ("field", "changes"),
    [
        ("state", {"state": True}),
        ("made", {"made": "2027-01-16"}),
        ("watts", {"watts": 0}),
        ("serial", {"serial": "mine"}),
        ("next.next.state", {"next": {"state": "on", "pin": "2", "next": {"state": "dim", "pin": "3"}}}),
    ],
)
def test_imported_tool_rejects_invalid_argument(admin, service, import_result, field, changes):
    assert admin.call_tool("lamps_add", {"id": 7, **LAMP, **changes})["field"] == f"arguments.{field}"
    assert service.calls == []


def test_imported_tool_validates_its_result(admin, service, import_result):
    service.body = b'{"serial": "s", "state": "dim"}'
    assert admin.call_tool("lamps_add", {"id": 7, **LAMP}).problem == (502, "invalid_result")


def test_external_ref_is_not_fetched(admin, service):
    external_ref = {"$ref": f"{service.origin}/other.json#/a"}
    response = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/List"}}}}
    request_body = {"content": {"application/json": {"schema": external_ref}}}
    document = {
        "openapi": "3.1.0",
        "servers": [{"url": "http://127.0.0.1:9"}],
        "paths": {
            "/a": {"get": {"parameters": [external_ref]}, "post": {"requestBody": request_body}},
            "/b": {"get": {"responses": {"200": response}}},
            "/c": external_ref,
        },
        "components": {"schemas": {"List": {"items": external_ref}}},
    }
    skipped = import_openapi(admin, json.dumps(document))["skipped"]
    assert {name for name, reason in skipped.items() if "never fetched" in reason} == {"get_a", "post_a", "get_b", "/c"}
    assert service.calls == []
