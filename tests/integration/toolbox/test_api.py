"""Grants, management and listing of tools."""

import pytest

from agent_reach import Client
from tests.support.environment import make_unique_name

UNUSED_ENDPOINT = "http://127.0.0.1:1/hidden"


@pytest.fixture
def tool(admin, new_service):
    return admin.create_tool(endpoint=new_service().origin)


@pytest.fixture
def other_tool(admin):
    return admin.create_tool(endpoint=UNUSED_ENDPOINT)


@pytest.fixture
def tool_user(admin, tool):
    """A client that is granted only `tool`."""
    return admin.create_api_key(tools=[tool])


def test_api_key_calls_only_granted_tools(tool_user, tool, other_tool):
    tool_user.call_tool(tool).assert_ok()
    assert tool_user.call_tool(other_tool).problem == (403, "forbidden")


def test_reaches_grant_does_not_cover_tools(caller, tool):
    assert caller.call_tool(tool).problem == (403, "forbidden")


def test_api_key_lists_only_granted_tools(tool_user, tool, other_tool):
    assert [entry["name"] for entry in tool_user.get("/api/tools")["results"]] == [tool]


def test_unknown_tool_suggests_only_granted_tools(tool_user, tool, other_tool):
    assert tool_user.call_tool(f"{tool}x")["suggestions"] == [tool]


def test_unknown_capability_suggests_no_tool(admin, tool):
    assert [name for name in admin.reach(tool)["suggestions"] if "tool:" in name] == []


def test_managing_tools_requires_admin_api_key(tool_user, tool):
    assert tool_user.get(f"/api/tools/{tool}").status == 403
    assert tool_user.post("/api/tools", name="t").status == 403


@pytest.mark.parametrize("field", ["auth", "fallback"])
def test_reference_to_missing_object_reports_its_field(admin, field):
    response = admin.post("/api/tools", name="t", endpoint=UNUSED_ENDPOINT, **{field: "absent"})
    assert response.problem == (400, "invalid_request")
    assert response["field"] == field


def test_fallback_in_use_cannot_be_deleted(admin, other_tool):
    admin.create_tool(endpoint=UNUSED_ENDPOINT, fallback=other_tool)
    assert admin.delete(f"/api/tools/{other_tool}").problem == (400, "invalid_request")


def test_agent_cannot_register_with_tool_prefix(admin):
    assert admin.post("/api/register", agent_id="tool:mine", capabilities=["a"], url=UNUSED_ENDPOINT).status == 400


def test_tool_endpoint_cannot_be_deregistered(admin, other_tool):
    assert admin.delete(f"/api/endpoints/tool:{other_tool}").status == 400


def test_deleting_tool_deletes_its_endpoint(admin, other_tool):
    admin.delete(f"/api/tools/{other_tool}").assert_ok()
    assert admin.call_tool(other_tool).status == 404
    assert admin.get(f"/api/endpoints/tool:{other_tool}").status == 404


@pytest.fixture(scope="module")
def prefix(admin):
    """The common name prefix of three tools."""
    prefix = make_unique_name("shop")
    output_schema = {
        "total": {"type": "float", "description": "Tax included"},
        "margin": {"type": "float", "description": "Internal"},
    }
    fields = {"input_schema": {"id": "string"}, "output_schema": output_schema, "output_filter": ["total"]}
    for name, description in (("createOrder", "Places an order"), ("cancel", "Cancels orders"), ("stock", "查询库存")):
        admin.create_tool(name=f"{prefix}_{name}", description=description, endpoint=UNUSED_ENDPOINT, **fields)
    return prefix


@pytest.fixture(scope="module")
def client(admin, prefix):
    return Client(admin.url, admin.create_api_key(tools=[f"{prefix}_*"]).api_key)


@pytest.mark.parametrize(
    ("query", "expected_names"), [("creating orders", ["createOrder", "cancel"]), ("库存", ["stock"]), ("weather", [])]
)
def test_search_returns_best_match_first(client, prefix, query, expected_names):
    assert [entry["name"].removeprefix(f"{prefix}_") for entry in client.list_tools(query)] == expected_names


def test_listing_omits_filtered_fields_and_endpoint(client):
    (entry,) = client.list_tools(format="reach", limit=1)
    assert entry["fields"] == {"total": "Tax included"}
    assert list(entry["output_schema"]["properties"]) == ["total"]
    assert "hidden" not in str(entry)


def test_model_formats_append_field_descriptions(client, prefix):
    input_schema = client.list_tools(limit=1)[0]["input_schema"]
    description = "Cancels orders\n\nThe result's fields:\n- total: Tax included"
    common_fields = {"name": f"{prefix}_cancel", "description": description}
    openai_entry = {"type": "function", "function": common_fields | {"parameters": input_schema}}
    assert client.list_tools(format="openai", limit=1) == [openai_entry]
    assert client.list_tools(format="anthropic", limit=1) == [common_fields | {"input_schema": input_schema}]
