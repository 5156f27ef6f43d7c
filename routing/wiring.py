"""Constructs the routing table, the recorder, the limiters, the dispatcher and the relay lifecycle."""

from random import Random

from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.drivers.async_driver import AsyncDriver
from reach_common.services import Services
from registry.actions.heartbeats import HeartbeatWriter
from registry.auth.key_cache import ApiKeyCache
from registry.auth.revocation import AccessEnforcer
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.dispatcher import Dispatcher
from routing.idempotency.service import IdempotencyService
from routing.in_process_heartbeats import InProcessHeartbeatHandler
from routing.lifecycle import RelayLifecycle
from routing.limits.admission import LimiterAdmission
from routing.limits.load_shedding import LoadShedder
from routing.limits.registry import LimiterRegistry
from routing.observability.recorder import Recorder
from routing.pipeline.attempt_inspection import inspect_attempt
from routing.pipeline.observer import RelayObserver
from routing.pipeline.route_source import TableRouteSource
from routing.pipeline.session_affinity import DatabaseAffinityStore
from routing.table import RoutingTable
from routing.transports.connector import UpstreamConnector
from routing.transports.http import HttpTransport
from routing.transports.kafka.transport import KafkaTransport
from routing.transports.registry import TransportRegistry
from routing.validation import CallValidator


def add_services(services: Services) -> None:
    follower, heartbeat = services.get(JournalFollower), services.get(RelayHeartbeat)
    transports = services.add(TransportRegistry())
    table = services.add(RoutingTable(transports))
    follower.register_cache(table)
    recorder = services.add(Recorder(table))
    limiters = services.add(LimiterRegistry(table))
    validator = services.add(CallValidator(table, services.get(ApiKeyCache)))
    services.add(InProcessHeartbeatHandler(table, services.get(ApiKeyCache), recorder))

    connector = services.add(UpstreamConnector(table))
    kafka_transport = KafkaTransport(table, heartbeat)
    transports.add_transport("http", "http", HttpTransport(connector))
    transports.add_transport("http", "mq", kafka_transport)

    dispatcher = services.add(_build_dispatcher(services))
    idempotency_service = IdempotencyService(
        validator=validator, table=table, recorder=recorder, follower=follower, heartbeat=heartbeat
    )
    lifecycle = RelayLifecycle(
        follower=follower,
        heartbeat=heartbeat,
        table=table,
        recorder=recorder,
        limiters=limiters,
        idempotency_service=services.add(idempotency_service),
    )
    heartbeat_writer = services.get(HeartbeatWriter)
    lifecycle.shutdown_steps += [dispatcher.close, connector.close, kafka_transport.close, heartbeat_writer.close]
    services.add(lifecycle)


def _build_dispatcher(services: Services) -> Dispatcher:
    table, follower = services.get(RoutingTable), services.get(JournalFollower)
    admission = LimiterAdmission(services.get(LimiterRegistry), table)
    observer = RelayObserver(services.get(Recorder), follower)
    environment = DispatchEnvironment(TableRouteSource(table), observer, Random(), admission)
    follower.listeners.append(environment.subsets.clear)
    driver = AsyncDriver(
        admission=admission, affinity_store=DatabaseAffinityStore(table, follower), inspect_attempt=inspect_attempt
    )
    return Dispatcher(
        validator=services.get(CallValidator),
        load_shedder=LoadShedder(),
        access_enforcer=services.get(AccessEnforcer),
        limiters=services.get(LimiterRegistry),
        environment=environment,
        driver=driver,
        recorder=services.get(Recorder),
    )
