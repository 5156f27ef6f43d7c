"""MCP on relay processes."""

import subprocess
import sys

from tests.support.environment import REPOSITORY_ROOT, make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import is_listening
from tests.support.protocols import mcp, mcp_sdk
from tests.support.stubs.stub_agent import RequestBarrier


def test_sdk_client_calls_an_sdk_server_of_the_other_version(admin, new_sdk_mcp_server):
    server = new_sdk_mcp_server(tool_name := make_unique_name("add"), version=mcp.SESSION_VERSION)
    mcp.register_server(admin, server).assert_ok()
    result = mcp_sdk.call_tool(admin, tool_name, mcp_sdk.ADD_ARGUMENTS)
    assert result.structured_content == {"total": 3, "replica": server.id}


def test_start_up_does_not_load_the_sdks(deployment):
    script = "import sys, reach_project.asgi, reach_project.urls; print({'a2a', 'mcp', 'mcp_types'} & {*sys.modules})"
    output = subprocess.check_output([sys.executable, "-c", script], env=deployment.environment, cwd=REPOSITORY_ROOT)
    assert output == b"set()\n"


def test_loading_the_sdk_counts_against_the_deadline_of_the_first_call(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent()
    relay.register(agent, capability := relay.create_capability(policy={"timeout": {"deadline_ms": 100}}))
    metadata = mcp.get_call_metadata(mcp.call_tool(relay, capability))
    assert metadata["code"] == "timeout"
    assert metadata["delivered"] == "no"
    assert agent.calls == []


def test_stopping_relay_lets_a_streamed_call_finish(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier(), delay=1)
    relay.register(agent, capability := relay.create_capability())
    with mcp.open_progress_stream(relay, capability) as stream:
        wait_until(lambda: agent.calls)
        relay.process.terminate()
        wait_until(lambda: not is_listening(relay.port))
        agent.barrier.release()  # the agent's delay then outlasts the interval at which the SDK polls for a shutdown
        assert '"isError":false' in stream.read_response().text
    assert relay.process.wait(30) == 0
