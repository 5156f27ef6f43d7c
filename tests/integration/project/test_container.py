"""`build_services` constructs all of a relay's state, so relays in one process share none."""

import asyncio

from reach_project.container import build_services
from tests.support.clients.page_client import PageClient
from tests.support.protocols import a2a, mcp
from tests.support.routes.resources import create_resources


def test_two_containers_share_no_service(db):
    first, second = build_services(), build_services()
    assert [service for service in first._by_type.values() if service is second.get(type(service))] == []


def test_stopped_relay_leaves_no_task(deployment):
    relay = deployment.start_relay(config="log_sample_rate: 1")
    with create_resources(deployment, relay) as resources:
        mcp.call_tool(resources.owner, resources.names["tools"])
        a2a.list_tasks(resources.owner, resources.a2a_capability)
        PageClient(relay).log_in().get("/").assert_ok()
    relay.stop()

    async def list_other_tasks():
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert relay.run_on_loop(list_other_tasks) == set()


def test_relay_serves_after_another_one_has_stopped(deployment, new_agent):
    first, second = deployment.start_relay(), deployment.start_relay()
    first.register(new_agent(), capability := first.create_capability())
    first.reach(capability).assert_ok()
    first.stop()
    second.sync_journal()
    second.reach(capability).assert_ok()
