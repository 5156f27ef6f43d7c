"""Constructs the agent card cache, the A2A transport, and the services of the inbound A2A endpoint."""

from protocols.a2a.card_cache import AgentCardCache
from protocols.a2a.client.transport import A2aTransport
from protocols.a2a.server.affinity_store import TaskAffinityStore
from protocols.a2a.server.task_listing import TaskLister
from protocols.a2a.server.task_routing import TaskRouter
from protocols.probe_writer import probe_writer
from reach_common.services import Services
from registry.replication.follower import JournalFollower
from routing.dispatcher import Dispatcher
from routing.lifecycle import RelayLifecycle
from routing.table import RoutingTable
from routing.transports.connector import UpstreamConnector
from routing.transports.registry import TransportRegistry


def add_services(services: Services) -> None:
    follower, card_cache, affinity_store = services.get(JournalFollower), AgentCardCache(), TaskAffinityStore()
    follower.register_cache(services.add(card_cache))
    transport = A2aTransport(card_cache, services.get(UpstreamConnector))
    services.get(TransportRegistry).add_transport("a2a", "http", transport)
    router = TaskRouter(services.get(Dispatcher), services.get(RoutingTable), follower, card_cache, affinity_store)
    services.add(TaskLister(services.add(router), affinity_store))
    services.get(RelayLifecycle).shutdown_steps += [affinity_store.close, probe_writer.flush]
