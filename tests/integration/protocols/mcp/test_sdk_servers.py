"""Calls through the relay to servers of the official SDK."""

import asyncio
from collections import Counter
from typing import Annotated

import pytest
from mcp import MCPError
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from tests.support.docs import read_code_blocks
from tests.support.polling import run_concurrently, wait_until
from tests.support.protocols.mcp import SESSION_VERSION, STATELESS_VERSION, VERSIONS, register_server
from tests.support.protocols.mcp_sdk import ADD_ARGUMENTS, AddResult, call_tool, run_with_client

ADD_INPUT_SCHEMA = {"a": "int", "b": "int"}

both_versions = pytest.mark.parametrize("version", VERSIONS)


@pytest.fixture
def tool_caller(admin, tool_name):
    return admin.create_api_key(tools=[tool_name])


@pytest.fixture
def start_replicas(admin, new_sdk_mcp_server, tool_name):
    """A function that starts one healthy replica of `tool_name` per (version, weight), balanced by weight."""

    def start_replicas(*versions_and_weights):
        replicas = []
        for version, weight in versions_and_weights:
            replicas.append(new_sdk_mcp_server(tool_name, version=version))
            register_server(admin, replicas[-1], weight=weight, metadata={"server": tool_name}).assert_ok()
        admin.patch(f"/api/tools/{tool_name}", policy={"balancer": "weighted"}).assert_ok()
        for replica in replicas:
            admin.wait_for_endpoint(replica, health="healthy")
        return replicas

    return start_replicas


@pytest.fixture
def drawing_server(admin, new_sdk_mcp_server, tool_name, version):
    async def draw_image(subject: str, context: Context):
        await context.report_progress(1, 2, "halfway")
        if subject == "nothing":
            raise ToolError("Say what to draw.")
        return ["Here it is", Image(data=b"pixels", format="png")]

    server = new_sdk_mcp_server(version=version).add_tool(tool_name, draw_image)
    register_server(admin, server, auth_token="a-token").assert_ok()
    return server


def count_responders(client, tool_name):
    return Counter(client.call_tool(tool_name, ADD_ARGUMENTS).assert_ok()["agent_id"] for _ in range(8))


async def list_responders(client, tool_name):
    results = [await client.call_tool(tool_name, {"a": number, "b": 1}) for number in range(6)]
    assert [result.content for result in results if result.is_error] == []
    assert [result.structured_content["total"] for result in results] == list(range(1, 7))
    return {result.structured_content["replica"] for result in results}


@pytest.mark.parametrize(("version", "other_version"), [VERSIONS, VERSIONS[::-1]])
def test_no_call_fails_when_a_replica_stops(
    admin, shared_deployment, start_replicas, tool_name, tool_caller, version, other_version
):
    stopped_replica, running_replica = start_replicas((version, 1), (version, 1))

    async def call_across_the_failure(client):
        for _ in range(50):
            if await list_responders(client, tool_name) == {stopped_replica.id, running_replica.id}:
                break
        else:
            pytest.fail("The calls were not balanced.")
        stopped_replica.stop()
        assert await list_responders(client, tool_name) == {running_replica.id}

    def probe_and_get_health():
        shared_deployment.run_health_checks(stopped_replica)
        return admin.get_endpoint(stopped_replica)["health"]

    run_with_client(tool_caller, call_across_the_failure, version)
    responder_ids = run_with_client(tool_caller, lambda client: list_responders(client, tool_name), other_version)
    assert responder_ids == {running_replica.id}
    wait_until(lambda: probe_and_get_health() == "unreachable")


def test_replicas_of_different_versions_share_calls_by_weight(admin, start_replicas, tool_name):
    light_replica, heavy_replica = start_replicas((STATELESS_VERSION, 1), (SESSION_VERSION, 3))

    def are_calls_weighted():
        call_counts = count_responders(admin, tool_name)
        return call_counts[heavy_replica.id] > 2 * call_counts[light_replica.id] > 0

    wait_until(are_calls_weighted)


def test_replica_and_tool_can_be_drained(admin, start_replicas, tool_name):
    serving_replica, drained_replica = start_replicas((STATELESS_VERSION, 1), (SESSION_VERSION, 3))
    admin.patch(f"/api/endpoints/{drained_replica.id}", drained=True).assert_ok()
    assert set(count_responders(admin, tool_name)) == {serving_replica.id}
    admin.patch(f"/api/endpoints/tool:{tool_name}", drained=True).assert_ok()
    assert "drained" in admin.call_tool(tool_name, ADD_ARGUMENTS)["detail"]
    admin.patch(f"/api/endpoints/tool:{tool_name}", drained=False).assert_ok()
    assert set(count_responders(admin, tool_name)) == {serving_replica.id}


def test_documented_client_calls_a_registered_server(admin, new_sdk_mcp_server, monkeypatch, capsys):
    register_server(admin, new_sdk_mcp_server("add")).assert_ok()
    script, documented_url = read_code_blocks("docs/mcp.md", "python")[0], "http://127.0.0.1:9000"
    assert documented_url in script
    monkeypatch.setenv("AGENT_REACH_KEY", admin.create_api_key(tools=["add"]).api_key)
    exec(script.replace(documented_url, admin.url), {})
    assert capsys.readouterr().out.startswith("['add']\n{'total': 3")


def test_each_api_key_gets_one_session(admin, new_sdk_mcp_server):
    server = new_sdk_mcp_server("add", version=SESSION_VERSION)
    tool = admin.create_tool(protocol="mcp", endpoint=server.url, tool="add", input_schema=ADD_INPUT_SCHEMA)
    callers = [admin.create_api_key(tools=[tool]) for _ in range(2)]
    run_concurrently(8, lambda index: callers[index % 2].call_tool(tool, ADD_ARGUMENTS).assert_ok())
    assert len({headers["mcp-session-id"] for headers in server.list_headers("tools/call")}) == 2
    assert len(server.list_headers("initialize")) == 2


def test_session_is_renegotiated_within_one_attempt_after_a_restart(admin, new_sdk_mcp_server):
    server = new_sdk_mcp_server("add", version=SESSION_VERSION)
    tool = admin.create_tool(protocol="mcp", endpoint=server.url, tool="add", input_schema=ADD_INPUT_SCHEMA)
    admin.call_tool(tool, ADD_ARGUMENTS).assert_ok()
    server.stop()
    server.start()
    response = admin.call_tool(tool, ADD_ARGUMENTS).assert_ok()
    assert response["result"]["total"] == 3
    assert response["attempts"] == 1
    assert len(server.list_headers("initialize")) == 2


def test_version_is_renegotiated_when_a_server_is_downgraded(admin, new_sdk_mcp_server, tool_name):
    server = new_sdk_mcp_server(tool_name)
    admin.create_tool(name=tool_name, protocol="mcp", endpoint=server.url, input_schema=ADD_INPUT_SCHEMA)
    for version in (STATELESS_VERSION, SESSION_VERSION):
        server.version = version
        assert admin.call_tool(tool_name, ADD_ARGUMENTS).assert_ok()["result"]["total"] == 3
        assert server.list_headers("tools/call")[-1]["mcp-protocol-version"] == version


@both_versions
def test_images_and_progress_reach_an_mcp_caller(drawing_server, tool_name, tool_caller, version):
    updates = []

    async def record_progress(*update):
        updates.append(update)

    result = call_tool(tool_caller, tool_name, {"subject": "a cat"}, version, progress_callback=record_progress)
    assert result.content[0].text == "Here it is"
    assert result.content[1].mime_type == "image/png"
    assert updates == [(1, 2, "halfway")]


@both_versions
def test_rest_caller_gets_all_content_blocks(admin, drawing_server, tool_name):
    assert [block["type"] for block in admin.call_tool(tool_name, {"subject": "a cat"})["result"]] == ["text", "image"]
    assert {message.headers["authorization"] for message in drawing_server.messages} == {"Bearer a-token"}


@both_versions
def test_tool_errors_are_forwarded_and_leave_the_breaker_closed(admin, drawing_server, tool_name, tool_caller, version):
    async def call_repeatedly(client):
        for _ in range(6):
            result = await client.call_tool(tool_name, {"subject": "nothing"})
            assert result.is_error
            assert "Say what to draw." in result.content[0].text

    run_with_client(tool_caller, call_repeatedly, version)
    assert admin.get_endpoint(drawing_server)["breaker"] == "closed"


@both_versions
def test_header_argument_is_sent_as_a_header(admin, new_sdk_mcp_server, tool_name, tool_caller, version):
    def echo_region(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    register_server(admin, server := new_sdk_mcp_server().add_tool(tool_name, echo_region)).assert_ok()
    assert call_tool(tool_caller, tool_name, {"region": "东京"}, version).content[0].text == "东京"
    assert server.list_headers("tools/call")[0]["mcp-param-region"].startswith("=?base64?")


@both_versions
def test_deadline_cancels_the_call_at_the_server(admin, new_sdk_mcp_server, tool_name, version):
    ended_sleeps = []

    async def sleep_and_record(seconds: int):
        try:
            await asyncio.sleep(seconds)
        finally:
            ended_sleeps.append(seconds)

    register_server(admin, new_sdk_mcp_server(version=version).add_tool(tool_name, sleep_and_record)).assert_ok()
    admin.call_tool(tool_name, {"seconds": 0}).assert_ok()
    assert admin.call_tool(tool_name, {"seconds": 600}, timeout_ms=1000).problem == (504, "timeout")
    wait_until(lambda: 600 in ended_sleeps)


def test_request_from_the_server_is_rejected_without_blocking_the_call(admin, new_sdk_mcp_server, tool_name):
    async def get_elicitation_error(context: Context) -> int:
        with pytest.raises(MCPError) as raised:
            await context.elicit("Which?", AddResult)
        return raised.value.code

    server = new_sdk_mcp_server(version=SESSION_VERSION).add_tool(tool_name, get_elicitation_error)
    register_server(admin, server).assert_ok()
    assert admin.call_tool(tool_name, timeout_ms=30_000).assert_ok()["result"] == {"result": -32601}
