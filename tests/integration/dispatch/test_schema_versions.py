import pytest

INPUT_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["query"],
    "additionalProperties": False,
}
OUTPUT_SCHEMA = {"type": "object", "required": ["passages"]}


@pytest.fixture
def create_versioned_pool(admin, new_agent):
    """A function that returns a capability and an agent for its versions 2, which has schemas, and 3."""

    def create_versioned_pool(result=b'{"passages": []}', **capability_fields):
        capability, agent = admin.create_capability(**capability_fields), new_agent(body=result)
        path = f"/api/capabilities/{capability}/schemas"
        admin.post(path, version="2", input_schema=INPUT_SCHEMA, output_schema=OUTPUT_SCHEMA).assert_ok()
        admin.register(agent, capability, schema_versions=["2", "3"])
        return capability, agent

    return create_versioned_pool


def test_unsupported_version_is_not_sent(caller, create_versioned_pool):
    capability, agent = create_versioned_pool()
    response = caller.reach(capability, schema_version="1")
    assert response.problem == (409, "schema_incompatible")
    assert response["supported"] == ["2", "3"]
    assert response["delivered"] == "no"
    assert agent.calls == []


def test_unsupported_version_is_logged_with_caller(shared_deployment, caller, create_versioned_pool):
    capability, _ = create_versioned_pool()
    entry = shared_deployment.wait_for_call_log_entry(caller.reach(capability, schema_version="1"))
    assert entry["caller"] == caller.name
    assert entry["schema_version"] == "1"
    assert entry["outcome"] == "schema_incompatible"


def test_call_goes_only_to_endpoints_of_its_version(admin, caller, new_agent):
    capability = admin.create_capability(default_version="1")
    admin.register(unversioned_agent := new_agent(), capability)
    admin.register(versioned_agent := new_agent(), capability, schema_versions={capability: ["2"]})
    assert {caller.reach(capability)["agent_id"] for _ in range(4)} == {unversioned_agent.id}
    assert {caller.reach(capability, schema_version="2")["agent_id"] for _ in range(4)} == {versioned_agent.id}
    versioned_agent.stop()
    assert caller.reach(capability, schema_version="2").problem == (503, "no_endpoint")


@pytest.mark.parametrize(
    ("payload", "expected_field"),
    [
        ({"query": ["private"]}, "payload.query"),
        ({"tags": ["private"]}, "payload.query"),
        ({"query": "", "tags": ["private", 1]}, "payload.tags[1]"),
        ({"query": "", "private": 1}, "payload"),
    ],
)
def test_invalid_payload_is_rejected_and_not_logged(
    shared_deployment, caller, create_versioned_pool, payload, expected_field
):
    capability, agent = create_versioned_pool(default_version="2")
    response = caller.reach(capability, payload)
    assert response.problem == (422, "invalid_payload")
    assert response["field"] == expected_field
    assert agent.calls == []
    assert "private" not in str(shared_deployment.wait_for_call_log_entry(response))


def test_invalid_result_is_explained_and_not_logged(shared_deployment, caller, create_versioned_pool):
    capability, _ = create_versioned_pool(b'{"private": 1}')
    response = caller.reach(capability, {"query": ""}, schema_version="2")
    assert response["delivered"] == "yes"
    assert "result.passages" in response["detail"]
    assert "private" not in str(shared_deployment.wait_for_call_log_entry(response))


def test_invalid_results_trip_breaker(admin, caller, create_versioned_pool):
    capability, agent = create_versioned_pool(b"{}")
    for _ in range(5):
        assert caller.reach(capability, {"query": ""}, schema_version="2").problem == (502, "invalid_result")
    assert admin.get_endpoint(agent)["breaker"] == "open"


def test_warn_mode_reports_violations_as_warnings(caller, create_versioned_pool):
    capability, _ = create_versioned_pool(b"{}", policy={"schema_validation": "warn"})
    warnings = caller.reach(capability, {}, schema_version="2").assert_ok()["warnings"]
    assert [warning.partition(":")[0] for warning in warnings] == ["payload.query", "result.passages"]


def test_version_without_schemas_is_not_validated(caller, create_versioned_pool):
    capability, _ = create_versioned_pool(b"7")
    assert caller.reach(capability, "anything", schema_version="3").assert_ok()["result"] == 7


def test_invalid_schema_is_rejected_without_fetching_references(admin, capability, new_agent):
    server = new_agent()
    for schema in ({"type": "text"}, {"$ref": server.health_url}, {"$schema": server.health_url}):
        response = admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=schema)
        assert response.problem == (400, "invalid_request")
        assert response["field"] == "input_schema"
    assert server.probes == []


def test_invalid_leaf_in_deeply_nested_union_is_rejected(admin, caller, new_agent):
    branches = [{"type": "object", "properties": {"of": {"$ref": "#"}}, "required": [name]} for name in ("and", "or")]
    capability, schema = admin.create_capability(default_version="1"), {"anyOf": [*branches, {"type": "integer"}]}
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=schema).assert_ok()
    admin.register(new_agent(), capability)
    payload = "invalid"
    for _ in range(22):  # a validator that reported every branch would produce millions of errors
        payload = {"and": 1, "of": payload}
    assert caller.reach(capability, payload).problem == (422, "invalid_payload")
    caller.reach(capability, {"or": 1, "of": 2}).assert_ok()
