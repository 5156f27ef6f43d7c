"""Fixtures that start MCP servers and A2A agents. Import them in the conftest.py of a directory that uses them."""

import asyncio

import pytest

from protocols.probe_writer import probe_writer
from tests.support.deployments.deployment import Deployment
from tests.support.polling import wait_until
from tests.support.protocols.a2a import StubA2aAgent
from tests.support.protocols.mcp import StubMcpServer

__all__ = ["new_a2a_agent", "new_mcp_server", "new_sdk_a2a_agent", "new_sdk_mcp_server", "stop_after_test"]


@pytest.fixture
def stop_after_test(request):
    """A function that returns its argument, a server. After the test, it is deleted from `admin` and stopped."""
    servers = []
    admin = request.getfixturevalue("admin") if "admin" in request.fixturenames else None

    def add_server(server):
        servers.append(server)
        return server

    yield add_server
    for server in servers:
        if admin:
            admin.delete(f"/api/endpoints/{server.id}")
        server.stop()


@pytest.fixture
def new_a2a_agent(request, stop_after_test):
    """A function that starts a `StubA2aAgent`. With a `capability`, `admin` registers the agent for it."""

    def start_agent(capability=None, *arguments, **options):
        agent = stop_after_test(StubA2aAgent(*arguments, **options))
        if capability:
            request.getfixturevalue("admin").register(agent, capability, protocol="a2a")
        return agent

    return start_agent


@pytest.fixture
def new_mcp_server(stop_after_test):
    """A function that starts a `StubMcpServer`."""
    return lambda *arguments, **options: stop_after_test(StubMcpServer(*arguments, **options))


@pytest.fixture
def new_sdk_a2a_agent(stop_after_test):
    """A function that starts an `SdkA2aAgent`."""
    from tests.support.protocols.a2a_sdk import SdkA2aAgent

    return lambda *arguments: stop_after_test(SdkA2aAgent(*arguments))


@pytest.fixture
def new_sdk_mcp_server(stop_after_test):
    """A function that starts an `SdkMcpServer`."""
    from tests.support.protocols.mcp_sdk import SdkMcpServer

    return lambda *arguments, **options: stop_after_test(SdkMcpServer(*arguments, **options))


def run_probe(relay, server):
    """Run one health check of `server`, and wait until the in-process `relay` has the card or tools that it read."""
    # The relay probes a new endpoint itself, and that probe may have read an older response.
    wait_until(lambda: relay.get_endpoint(server)["health"] != "unknown")
    asyncio.run(probe_writer.flush())
    Deployment.active.run_health_checks(server)
    asyncio.run(probe_writer.flush())
    relay.sync_journal()
