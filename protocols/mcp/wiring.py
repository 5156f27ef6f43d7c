"""Constructs the MCP transport, session cache and tool pools, and the services of the inbound MCP endpoint."""

from protocols.mcp.client.session_cache import SessionCache
from protocols.mcp.client.transport import McpCapabilityTransport
from protocols.mcp.pool_sync import ToolPoolSync
from protocols.mcp.server.catalog import ToolCatalog
from protocols.mcp.server.session_managers import SessionManagers
from protocols.probe_writer import probe_writer
from reach_common.services import Services
from registry.replication.follower import JournalFollower
from routing.lifecycle import RelayLifecycle
from routing.table import RoutingTable
from routing.transports.registry import TransportRegistry
from toolbox.adapters.base import AdapterContext
from toolbox.cache import ToolCache


def add_services(services: Services) -> None:
    adapter_context = services.get(AdapterContext)
    adapter_context.dependencies.add(SessionCache())
    services.get(TransportRegistry).add_transport("mcp", "http", McpCapabilityTransport(adapter_context))
    follower, table, tool_cache = services.get(JournalFollower), services.get(RoutingTable), services.get(ToolCache)
    follower.register_cache(ToolPoolSync(table, tool_cache))
    follower.register_cache(services.add(ToolCatalog(table, tool_cache)))
    session_managers = services.add(SessionManagers())
    services.get(RelayLifecycle).shutdown_steps += [session_managers.close, probe_writer.flush]
