"""Constructs the tool transport, and the caches of tools and credentials."""

from reach_common.services import Services
from registry.replication.follower import JournalFollower
from routing.dispatcher import Dispatcher
from routing.lifecycle import RelayLifecycle
from routing.table import RoutingTable
from routing.transports.connector import UpstreamConnector
from toolbox.adapters.base import AdapterContext
from toolbox.cache import ToolCache
from toolbox.credentials import CredentialCache
from toolbox.transport import ToolTransport


def add_services(services: Services) -> None:
    table, follower = services.get(RoutingTable), services.get(JournalFollower)
    context = services.add(AdapterContext(services.get(UpstreamConnector), services.get(Dispatcher)))
    credential_cache = CredentialCache()
    tool_cache = services.add(ToolCache(table, ToolTransport(context, credential_cache)))
    follower.register_cache(tool_cache)
    follower.register_cache(credential_cache)  # loads after the tools, so it has every credential that they refer to

    async def close_adapters() -> None:
        await context.background_tasks.cancel_all()  # first, so that none of them opens a connection afterwards
        await tool_cache.close()

    services.get(RelayLifecycle).shutdown_steps.append(close_adapters)
