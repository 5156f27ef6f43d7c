"""A relay that stops leaves no task or thread of its adapters running."""

import asyncio
import threading

from tests.support.deployments.relay_loop import relay_loop
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier


async def list_toolbox_tasks():
    other_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    return [task for task in other_tasks if "/toolbox/" in task.get_coro().cr_code.co_filename]


def list_adapter_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tool_")]


def test_stop_cancels_a_pending_token_request(deployment, new_service):
    relay, issuer = deployment.start_relay(), new_service(barrier=RequestBarrier())
    auth = relay.create_credential(type="oauth2", token_url=issuer.url, client_id="me", secret="the secret")
    tool = relay.create_tool(endpoint=new_service().origin, auth=auth)
    with relay.open_stream("POST", f"/api/tools/{tool}/call", {}):
        wait_until(lambda: issuer.calls)
    relay.stop()
    assert relay_loop.run_coroutine(list_toolbox_tasks()) == []


def test_stop_closes_the_adapter_of_a_deleted_tool(deployment, tmp_path):
    relay, earlier_threads = deployment.start_relay(), set(list_adapter_threads())
    database_path = tmp_path / "shop.db"
    database_path.touch()
    tool = relay.create_tool(protocol="sql", endpoint=f"sqlite:///{database_path}", statement="SELECT 1")
    relay.call_tool(tool, timeout_ms=600_000).assert_ok()  # the adapter would stay open until this deadline
    relay.delete(f"/api/tools/{tool}").assert_ok()
    assert set(list_adapter_threads()) - earlier_threads
    relay.stop()
    assert relay_loop.run_coroutine(list_toolbox_tasks()) == []
    wait_until(lambda: set(list_adapter_threads()) <= earlier_threads)
