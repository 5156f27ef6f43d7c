"""Validation, limits and authentication that every API route shares, and the OpenAPI document."""

import http.client
import json
from contextlib import closing

import pytest
from drf_spectacular.validation import validate_schema
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

MAX_BODY_BYTES = 16 * 2**20
REGISTRATION = {"agent_id": "a", "capabilities": ["b"], "url": "http://127.0.0.1:1/"}
CALL = {"capability": "b", "payload": 1}
PATH_PARAMETERS = {
    "name": "some_name",
    "agent_id": "some-agent",
    "key_id": "999999",
    "letter_id": "999999",
    "key": "some_key",
    "position": "0",
}


@pytest.fixture(scope="module")
def document(admin):
    return admin.get("/api/schema").assert_ok().json()


@pytest.fixture(scope="module")
def operations(document):
    """The method and a concrete path of each operation."""
    paths = document["paths"]
    assert paths
    return [(method.upper(), path.format(**PATH_PARAMETERS)) for path in paths for method in paths[path]]


def open_connection(relay):
    return closing(http.client.HTTPConnection("127.0.0.1", relay.port, timeout=30))


@pytest.mark.parametrize(
    ("path", "body", "field", "expected_message"),
    [
        ("reach", {"payload": 1}, "capability", "is required"),
        ("reach", {"capability": "b"}, "payload", "is required"),
        ("reach", CALL | {"capability": "Web-Search"}, "capability", "lower_snake_case"),
        ("reach", CALL | {"capability": "b\n"}, "capability", "lower_snake_case"),
        ("reach", CALL | {"timeout": 5}, "timeout", "Did you mean timeout_ms?"),
        ("reach", CALL | {"timeout_ms": "5"}, "timeout_ms", "got `str`"),
        ("reach", CALL | {"timeout_ms": 3_600_001}, "timeout_ms", "3600000"),
        ("reach", CALL | {"strategy": "best"}, "strategy", "one of fastest, priority"),
        ("reach", CALL | {"schema_version": "1\r\nX: y"}, "schema_version", "a version of"),
        ("register", REGISTRATION | {"url": "localhost:8080"}, "url", "http://"),
        ("register", REGISTRATION | {"url": None}, "url", "is required"),
        ("register", REGISTRATION | {"health_check_url": "ftp://127.0.0.1/"}, "health_check_url", "http://"),
        ("register", REGISTRATION | {"weight": 0}, "weight", ">= 1"),
        ("register", REGISTRATION | {"weight": 1001}, "weight", "<= 1000"),
        ("register", REGISTRATION | {"capabilities": ["b", 3]}, "capabilities[1]", "got `int`"),
        ("register", REGISTRATION | {"agent_id": "a/b"}, "agent_id", "a name of"),
        ("register", REGISTRATION | {"metadata": {"dc": "a\0"}}, "metadata.dc", "NUL"),
        ("register", REGISTRATION | {"metadata": {"dc": "a" * 20_000}}, "metadata", "16 KiB"),
        ("register", REGISTRATION | {"schema_versions": {"c": ["1"]}}, "schema_versions.c", "not one of"),
        ("register", REGISTRATION | {"auth_token": "a\nb"}, "auth_token", "printable"),
        ("keys", {"name": "k", "reaches": "*"}, "reaches", "expected `array`"),
        ("keys", {"name": "k", "role": "root"}, "role", "one of admin, agent"),
        ("capabilities", {"name": "c", "fallback": "absent"}, "fallback", "another capability"),
        (
            "capabilities",
            {"name": "c", "policy": {"timeout": {"deadline": 1}}},
            "policy.timeout.deadline",
            "deadline_ms",
        ),
    ],
)
def test_error_names_the_field_and_the_expected_value(admin, path, body, field, expected_message):
    response = admin.request("POST", f"/api/{path}", body)
    assert response.problem == (400, "invalid_request")
    assert response["field"] == field
    assert response["delivered"] == "no"
    assert response["detail"].startswith(f"{field}: ")
    assert expected_message in response["detail"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"capability": ', "not JSON"),
        (b"[]", "expected `object`"),
        (b'{"capability": "b", "payload": "\xff"}', "not UTF-8"),
        (b'{"capability": "b", "payload": NaN}', "not JSON"),
        (b'{"capability": "b", "payload": %s}' % (b"[" * 100 + b"]" * 100), "deeper than 100"),
        (b"[" * MAX_BODY_BYTES, "deeper than 100"),
    ],
    ids=["truncated", "array", "latin-1", "nan", "deep", "only brackets"],
)
def test_malformed_json_body_is_refused(admin, body, cause):
    response = admin.request("POST", "/api/reach", body)
    assert response.problem == (400, "invalid_request")
    assert cause in response["detail"]


def test_body_at_the_depth_limit_with_a_byte_order_mark_is_served(admin, pool):
    capability, agent = pool({})
    payload = b"[" * 99 + b"]" * 99
    body = b'\xef\xbb\xbf{"capability": "%s",\r\n"payload": %s}\r\n' % (capability.encode(), payload)
    admin.request("POST", "/api/reach", body).assert_ok()
    assert agent.calls[0].body == payload


def test_request_with_an_h2c_upgrade_keeps_its_body(admin, pool):
    capability, _ = pool({})
    headers = {
        "Authorization": f"Bearer {admin.api_key}",
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    with open_connection(admin) as connection:
        for payload in (1, 2):
            connection.request(
                "POST", "/api/reach", json.dumps({"capability": capability, "payload": payload}), headers
            )
            assert json.load(connection.getresponse())["result"] == payload


def test_every_route_refuses_an_oversized_body_before_it_is_sent(admin, operations):
    headers = {"Authorization": f"Bearer {admin.api_key}", "Content-Length": MAX_BODY_BYTES + 1}
    for method, path in [*operations, ("POST", "/login/"), ("POST", "/admin/")]:
        with open_connection(admin) as connection:
            connection.request(method, path, headers=headers)
            assert json.load(connection.getresponse())["code"] == "too_large", path


@pytest.mark.parametrize("path", ["/api/reach", "/login/"])
def test_unfinished_chunked_body_is_refused_at_the_limit(admin, path):
    with open_connection(admin) as connection:
        connection.putrequest("POST", path)
        connection.putheader("Authorization", f"Bearer {admin.api_key}")
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"%x\r\n%s\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1)))
        assert connection.getresponse().status == 413


@pytest.mark.parametrize("api_key", [None, "wrong", "é"])
def test_every_route_requires_a_valid_api_key(admin, operations, api_key):
    for method, path in operations:
        response = admin.with_api_key(api_key).request(method, path, b"not JSON")
        assert response.problem == (401, "unauthenticated"), path
        assert response.headers["WWW-Authenticate"] == "Bearer", path


def test_agent_role_may_use_only_the_agent_routes(unauthorized_client, operations):
    allowed_operations = {
        (method, path) for method, path in operations if unauthorized_client.request(method, path, {}).status != 403
    }
    assert {f"{method} {path.removeprefix('/api/')}" for method, path in allowed_operations} == {
        "POST reach",
        "POST register",
        "GET endpoints",
        "GET endpoints/some-agent",
        "DELETE endpoints/some-agent",
        "POST endpoints/some-agent/heartbeat",
        "GET capabilities",
        "GET capabilities/some_name",
        "GET capabilities/some_name/schemas",
        "GET schema",
        "GET tools",
        "POST tools/some_name/call",
        "POST messages",
        "POST requests",
        "GET subscriptions",
        *(f"{method} subscriptions/some_name" for method in ("GET", "PUT", "DELETE")),
        *(f"POST subscriptions/some_name/{verb}" for verb in ("pull", "release", "ack", "nack", "extend")),
        "GET dead-letters",
        "GET dead-letters/999999",
        *(f"{method} {path.removeprefix('/api/')}" for method, path in operations if path.startswith("/api/contexts")),
    }


def test_trailing_slash_is_optional(admin):
    assert admin.get("/api/policy/").assert_ok().json() == admin.get("/api/policy").assert_ok().json()


@pytest.mark.parametrize(
    ("method", "path", "expected_problem"),
    [
        ("GET", "/api/nothing", (404, "not_found")),
        ("GET", "/api/endpoints/a%00b", (400, "invalid_request")),
        ("GET", "/api/keys?" + "a&" * 1001, (400, "invalid_request")),
        ("DELETE", f"/api/keys/{10**30}", (404, "not_found")),
    ],
    ids=["unknown path", "NUL in path", "too many parameters", "id out of range"],
)
def test_invalid_url_gets_a_problem(admin, method, path, expected_problem):
    assert admin.request(method, path).problem == expected_problem


def test_invalid_query_parameter_is_named(admin):
    assert admin.get("/api/keys?limit=many")["field"] == "limit"


def test_unsupported_method_gets_the_allow_header(admin):
    response = admin.get("/api/reach")
    assert response.problem == (405, "method_not_allowed")
    assert response.headers["Allow"] == "POST"


def test_openapi_document_is_valid(document):
    validate_schema(document)  # raises if it is not


def test_openapi_document_describes_the_reach_request(document):
    operation = document["paths"]["/api/reach"]["post"]
    assert operation["security"] == [{"key": []}]
    body_schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert body_schema == {"$ref": "#/components/schemas/ReachRequest"}
    assert document["components"]["schemas"]["ReachRequest"]["required"] == ["capability", "payload"]


def test_openapi_document_lists_both_content_types_of_a_call(admin, document, pool):
    capability, _ = pool({})
    responses = [admin.reach(capability, stream=stream).assert_ok() for stream in (False, True)]
    documented_content = document["paths"]["/api/reach"]["post"]["responses"]["200"]["content"]
    assert {response.headers["Content-Type"] for response in responses} == documented_content.keys()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["fuzzed", "*", "1"])
JSON_VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)
VALID_BODIES_BY_PATH = {
    "/api/reach": CALL,
    "/api/register": REGISTRATION | {"agent_id": "fuzzed"},
    "/api/endpoints/{agent_id}/heartbeat": {},
    "/api/messages": {"id": "fuzzed", "topic": "fuzzed", "payload": 1},
    "/api/subscriptions/{name}/ack": {"receipts": []},
    "/api/dead-letters/drop": {"topic": "fuzzed"},
    "/api/keys": {"name": "fuzzed"},
    "/api/capabilities": {"name": "fuzzed"},
    "/api/capabilities/{name}/schemas": {"version": "1", "input_schema": {}},
    "/api/capabilities/{name}/approve": {},
}


def list_body_fields(document, path):
    """Return the fields of the request body, or of each of its alternatives."""
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    names = [option["$ref"].rpartition("/")[2] for option in schema.get("anyOf", [schema]) if "$ref" in option]
    return [field for name in names for field in document["components"]["schemas"][name]["properties"]]


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_no_field_value_causes_an_internal_error(admin, document, data):
    path = data.draw(st.sampled_from(list(VALID_BODIES_BY_PATH)))
    field = data.draw(st.sampled_from(list_body_fields(document, path)))
    body = VALID_BODIES_BY_PATH[path] | {field: data.draw(JSON_VALUES)}
    assert admin.request("POST", path.format(agent_id="fuzzed", name="fuzzed"), body).status != 500
