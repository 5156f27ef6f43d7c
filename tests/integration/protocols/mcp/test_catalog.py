"""The tools and results that the official SDK's client gets from /mcp."""

import json
from types import SimpleNamespace

import pytest
from mcp import MCPError

from protocols.mcp.server import handlers
from protocols.mcp.server.results import SCHEMA_MISMATCH_MESSAGE
from tests.support.environment import make_unique_name
from tests.support.protocols.mcp import CALL_META_KEY, SESSION_VERSION, STATELESS_VERSION, VERSIONS
from tests.support.protocols.mcp_sdk import call_tool, list_tools, run_with_client
from tests.support.stubs.stub_agent import abort_connection, count_calls

WORD_LIST_SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/word"}, "$defs": {"word": {"type": "string"}}}

both_versions = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture
def granted(admin, pool, new_agent):
    """A caller with one capability and one tool, and the agents behind them."""
    capability, agent = pool({}, description="Echoes", idempotent=True)
    service = new_agent(body=b'{"total": 3, "card": "4111"}')
    schemas = {"input_schema": {"id": "integer"}, "output_schema": {"total": "integer", "card": "string"}}
    tool = admin.create_tool(endpoint=service.url, output_filter=["total"], **schemas)
    caller = admin.create_api_key(reaches=[capability], tools=[tool])
    return SimpleNamespace(caller=caller, capability=capability, agent=agent, tool=tool, service=service)


@pytest.fixture
def create_typed_capability(admin, pool):
    """A function that creates a capability with schemas and one agent, and returns a caller, its name and the agent."""

    def create_capability(response_body=None, **schemas):
        name, agent = pool({"body": response_body}, default_version="1")
        admin.post(f"/api/capabilities/{name}/schemas", version="1", **schemas).assert_ok()
        return admin.create_api_key(reaches=[name]), name, agent

    return create_capability


def assert_error_result(result, expected_code, expected_delivered):
    assert result.is_error
    assert result.meta[CALL_META_KEY]["code"] == expected_code
    assert result.meta[CALL_META_KEY]["delivered"] == expected_delivered


@both_versions
def test_list_has_only_the_granted_tools_and_capabilities(admin, granted, pool, version):
    pool({})
    admin.create_tool(endpoint=granted.service.url)
    tools = list_tools(granted.caller, version)
    assert set(tools) == {granted.capability, granted.tool}
    assert tools[granted.capability].description == "Echoes"
    assert tools[granted.capability].annotations.idempotent_hint is True
    assert list(tools[granted.tool].output_schema["properties"]) == ["total"]


@both_versions
def test_capability_is_called_without_the_api_key(granted, version):
    assert call_tool(granted.caller, granted.capability, {"a": [1, None]}, version).structured_content == {
        "a": [1, None]
    }
    (call,) = granted.agent.calls
    assert "Authorization" not in call.headers


@both_versions
def test_tool_result_is_filtered_in_both_its_forms(granted, version):
    result = call_tool(granted.caller, granted.tool, {"id": "7"}, version)
    assert result.structured_content == {"total": 3}
    assert json.loads(result.content[0].text) == {"total": 3}
    assert len(granted.service.calls) == 1


@both_versions
def test_name_without_a_grant_cannot_be_called(admin, granted, pool, version):
    other_capability, other_agent = pool({})
    other_tool = admin.create_tool(endpoint=granted.service.url)

    async def call_each_name(client):
        for name in (other_capability, other_tool, f"tool:{other_tool}", f"capability.tool:{granted.tool}", "nothing"):
            with pytest.raises(MCPError, match=f"has no tool {name}") as raised:
                await client.call_tool(name, {})
            assert raised.value.code == -32602

    run_with_client(granted.caller, call_each_name, version)
    assert count_calls(other_agent, granted.service) == 0


@both_versions
def test_invalid_arguments_give_an_error_result_that_names_the_field(granted, version):
    result = call_tool(granted.caller, granted.tool, {"id": "many"}, version)
    assert_error_result(result, "invalid_payload", "no")
    assert "arguments.id: expected an integer" in result.content[0].text


@both_versions
def test_rejection_gives_an_error_result_with_the_upstream_body(granted, version):
    granted.service.status, granted.service.body = 422, b'{"why": "sold out"}'
    result = call_tool(granted.caller, granted.tool, {"id": 1}, version)
    assert_error_result(result, "rejected", "yes")
    assert "sold out" in result.content[0].text


@both_versions
def test_broken_connection_gives_an_error_result_and_no_retry(caller, pool, version):
    capability, *agents = pool({"handler": abort_connection}, {"handler": abort_connection})
    result = call_tool(caller, capability, {}, version)
    assert_error_result(result, "upstream_error", "unknown")
    assert "idempotent" in result.content[0].text
    assert count_calls(*agents) == 1


@both_versions
def test_empty_pool_gives_an_error_result(caller, capability, version):
    result = call_tool(caller, capability, {}, version)
    assert_error_result(result, "no_endpoint", "no")
    assert f"No endpoint provides {capability}" in result.content[0].text


@pytest.mark.parametrize(
    ("version", "output_schema", "structured_content"),
    [(STATELESS_VERSION, WORD_LIST_SCHEMA, ["a"]), (SESSION_VERSION, None, None)],
    ids=VERSIONS,
)
def test_array_payload_is_wrapped_in_an_argument(create_typed_capability, version, output_schema, structured_content):
    caller, name, agent = create_typed_capability(input_schema=WORD_LIST_SCHEMA, output_schema=WORD_LIST_SCHEMA)

    async def check_wrapping(client):
        (tool,) = (await client.list_tools()).tools
        assert tool.input_schema["required"] == ["payload"]
        assert tool.output_schema == output_schema
        result = await client.call_tool(name, {"payload": ["a"]})
        assert result.content[0].text == '["a"]'
        assert result.structured_content == structured_content
        assert "payload[0]" in (await client.call_tool(name, {"payload": [1]})).content[0].text
        assert "required" in (await client.call_tool(name, {})).content[0].text

    run_with_client(caller, check_wrapping, version)
    assert len(agent.calls) == 1


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, {"payload": "a"}),
        ({"enum": ["a"]}, {"payload": "a"}),
        ({"$ref": "#/$defs/word", "$defs": {"word": {"type": "string"}}}, {"payload": "a"}),
        ({"anyOf": [{"type": "string"}, {"required": ["word"]}]}, {"word": "a"}),
    ],
)
def test_schema_without_a_type_is_wrapped_unless_it_allows_objects(create_typed_capability, schema, arguments):
    caller, name, agent = create_typed_capability(input_schema=schema)
    assert not call_tool(caller, name, arguments).is_error
    assert json.loads(agent.calls[0].body) == arguments.get("payload", arguments)


def test_nullable_result_is_accepted_by_the_client(create_typed_capability):
    caller, name, _ = create_typed_capability(b"null", input_schema=True, output_schema={"type": ["string", "null"]})
    assert call_tool(caller, name).content[0].text == "null"


def test_newest_provided_version_is_used_without_a_default(admin, capability, new_agent):
    for version in "123":
        schema = {"properties": {f"v{version}": {}}}
        admin.post(f"/api/capabilities/{capability}/schemas", version=version, input_schema=schema).assert_ok()
    admin.register(agent := new_agent(), capability, schema_versions=["1", "2"])
    caller = admin.create_api_key(reaches=[capability])
    assert list_tools(caller)[capability].input_schema == {"type": "object", "properties": {"v2": {}}}
    assert not call_tool(caller, capability).is_error
    assert agent.calls[0].headers["Reach-Schema-Version"] == "2"


def test_capability_is_prefixed_only_if_a_granted_tool_has_its_name(admin, pool, new_agent):
    name, _ = pool({"body": b'"the agent"'})
    admin.create_tool(name=name, endpoint=new_agent(body=b"the tool").url)

    def call_listed_tools(caller):
        return {listed_name: call_tool(caller, listed_name).content[0].text for listed_name in list_tools(caller)}

    caller_with_both = admin.create_api_key(reaches=[name], tools=[name])
    assert call_listed_tools(caller_with_both) == {name: "the tool", f"capability.{name}": "the agent"}
    assert call_listed_tools(admin.create_api_key(reaches=[name])) == {name: "the agent"}


def test_success_without_a_result_tells_the_caller_not_to_retry(admin, new_agent):
    tool = admin.create_tool(endpoint=new_agent(status=204, body=b"").url, output_schema={"id": "string"})
    result = call_tool(admin.create_api_key(tools=[tool]), tool, version=SESSION_VERSION)
    assert result.content[0].text.startswith(SCHEMA_MISMATCH_MESSAGE)


def test_pages_list_each_tool_once_although_the_catalog_changes(admin, monkeypatch):
    monkeypatch.setattr(handlers, "PAGE_SIZE", 3)
    prefix = make_unique_name("paged")
    names = [admin.create_tool(name=f"{prefix}_{index}", endpoint="http://127.0.0.1:1/") for index in range(5)]

    async def check_pages(client):
        first_page = await client.list_tools()
        admin.delete(f"/api/tools/{names[0]}").assert_ok()
        last_page = await client.list_tools(cursor=first_page.next_cursor)
        assert [tool.name for tool in first_page.tools + last_page.tools] == names
        assert last_page.next_cursor is None

    run_with_client(admin.create_api_key(tools=[f"{prefix}_*"]), check_pages)


def test_invalid_cursor_is_rejected(caller):
    async def list_with_cursor(client):
        with pytest.raises(MCPError, match="cursor"):
            await client.list_tools(cursor="made up")

    run_with_client(caller, list_with_cursor)
