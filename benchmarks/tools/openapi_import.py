"""Measures the import of an OpenAPI document with 1,000 operations through the API, as YAML and as JSON."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.support.harness import BenchmarkHarness, BenchmarkRelay, wait_for_url
from reach_common.documents import yaml_codec

OPERATION_COUNT, SCHEMA_COUNT, TARGET_SECONDS = 1000, 300, 10
FIELD_SCHEMAS: list[dict[str, Any]] = [
    {"type": "string", "maxLength": 200},
    {"type": "string", "format": "date-time", "nullable": True},
    {"type": "string", "enum": ["on", "off", "pending"]},
    {"type": "string", "pattern": "^[A-Z]{3}$", "example": "EUR"},
    {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
    {"type": "number"},
    {"type": "boolean", "default": False},
]


def build_reference(kind: str, name: str) -> dict[str, str]:
    return {"$ref": f"#/components/{kind}/{name}"}


def build_json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": "What was sent or found.", "content": {"application/json": {"schema": schema}}}


def build_schema(rng: random.Random) -> dict[str, Any]:
    """Return an object schema with three references to others, so that nearly every schema transitively refers to all
    the rest.
    """
    fields: dict[str, Any] = {"id": {"type": "string", "readOnly": True}}
    for index in range(rng.randint(5, 15)):
        fields[f"field_{index}"] = rng.choice(FIELD_SCHEMAS) | {"description": f"What field {index} means to a caller."}
    owner, parent, child = (build_reference("schemas", f"Thing{rng.randrange(SCHEMA_COUNT)}") for _ in range(3))
    fields |= {"owner": owner, "parent": {"nullable": True, "allOf": [parent]}}
    fields["children"] = {"type": "array", "items": child}
    return {"type": "object", "description": "A record.", "required": ["id", "field_0"], "properties": fields}


def build_document() -> dict[str, Any]:
    rng, paths = random.Random(1), dict[str, Any]()
    for index in range(OPERATION_COUNT // 5):
        resource_schema = build_reference("schemas", f"Thing{index}")
        page_schema = {
            "type": "object",
            "properties": {"items": {"type": "array", "items": resource_schema}, "next": FIELD_SCHEMAS[0]},
        }
        body = {"requestBody": {"required": True, **build_json_content(resource_schema)}}
        filters = [{"name": f"by_{index}", "in": "query", "schema": rng.choice(FIELD_SCHEMAS)} for index in range(4)]
        collection_path = paths[f"/things{index}"] = dict[str, Any]()
        resource_path = paths[f"/things{index}/{{id}}"] = dict[str, Any](
            parameters=[build_reference("parameters", "id")]
        )
        for path_item, method, verb, request_fields, responses in (
            (
                collection_path,
                "get",
                "list",
                {"parameters": [build_reference("parameters", "limit"), *filters]},
                {"200": build_json_content(page_schema)},
            ),
            (collection_path, "post", "create", body, {"201": build_json_content(resource_schema)}),
            (resource_path, "get", "get", {}, {"200": build_json_content(resource_schema)}),
            (resource_path, "put", "replace", body, {"200": build_json_content(resource_schema)}),
            (resource_path, "delete", "delete", {}, {"204": {"description": "Done."}}),
        ):
            path_item[method] = {
                "operationId": f"{verb}Thing{index}",
                "summary": f"{verb.title()} things of kind {index}.",
                "description": "What it does, who may call it, and what to expect of it.\n" * 3,
                **request_fields,
                "responses": responses
                | {status: build_reference("responses", "problem") for status in ("400", "404", "default")},
            }
    components = {
        "schemas": {f"Thing{index}": build_schema(rng) for index in range(SCHEMA_COUNT)},
        "responses": {"problem": build_json_content({"type": "object"})},
        "parameters": {
            "id": {"name": "id", "in": "path", "required": True, "schema": FIELD_SCHEMAS[0]},
            "limit": {"name": "limit", "in": "query", "schema": FIELD_SCHEMAS[4]},
        },
    }
    header_fields = {
        "openapi": "3.0.3",
        "info": {"title": "Things", "version": "1"},
        "servers": [{"url": "http://127.0.0.1:9"}],
    }
    return header_fields | {"paths": paths, "components": components}


def time_import(relay: BenchmarkRelay, document: str, expected_outcome: str) -> str:
    """Import `document` and describe the timing.

    Poll /healthz meanwhile, to measure how long other requests are blocked.
    """
    started_at, max_wait_seconds = time.monotonic(), 0.0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(relay.post_json, "/api/tools/import", openapi=document)
        while not future.done():
            probe_started_at = time.monotonic()
            wait_for_url(f"{relay.url}/healthz")
            max_wait_seconds = max(max_wait_seconds, time.monotonic() - probe_started_at)
            time.sleep(0.02)
    seconds = time.monotonic() - started_at
    assert len(future.result()[expected_outcome]) == OPERATION_COUNT, future.result()["skipped"]
    target_status = "met" if seconds <= TARGET_SECONDS else "MISSED"
    return (
        f"{expected_outcome} in {seconds:.1f} s ({target_status}); "
        f"longest wait of another request {max_wait_seconds * 1000:.0f} ms"
    )


def main() -> None:
    for format_name, document in (
        ("YAML", yaml_codec.dump_yaml(build_document())),
        ("JSON", json.dumps(build_document(), indent=2)),
    ):
        with BenchmarkHarness() as harness:
            relay = harness.start_relay()
            for outcome in ("created", "unchanged"):
                timing = time_import(relay, document, outcome)
                print(f"{format_name}, {len(document) / 1e6:.1f} MB: {OPERATION_COUNT:,} tools {timing}")


if __name__ == "__main__":
    main()
