"""Constructs the Prometheus exporter and the broadcaster of live updates."""

from console.live.broadcaster import Broadcaster
from console.metrics.counters import CumulativeMetrics
from console.metrics.exporter import MetricsExporter
from reach_common.services import Services
from registry.auth.key_cache import ApiKeyCache
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.lifecycle import RelayLifecycle
from routing.limits.registry import LimiterRegistry
from routing.observability.recorder import Recorder
from routing.table import RoutingTable


def add_services(services: Services) -> None:
    table, recorder, follower = services.get(RoutingTable), services.get(Recorder), services.get(JournalFollower)

    counters = CumulativeMetrics(table, services.get(ApiKeyCache))
    recorder.listeners.append(counters.add_batch)
    services.add(
        MetricsExporter(
            counters, table, recorder, services.get(LimiterRegistry), follower, services.get(RelayHeartbeat)
        )
    )

    broadcaster = services.add(Broadcaster())
    follower.listeners.append(broadcaster.notify_change)
    services.get(RelayLifecycle).background_steps.append(broadcaster.broadcast_while_connected)
