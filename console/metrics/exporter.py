"""Renders this relay's counters, the state of its routing table and database gauges in the Prometheus text format."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db.models import Count
from django.utils import timezone

from console.metrics.counters import BUCKET_BOUNDS_SECONDS, CumulativeMetrics, Labels
from console.models import Finding, WorkerHeartbeat
from messaging import backlog_queries
from messaging.models import Subscription
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from registry.models import ApiKey, Endpoint
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.limits.registry import LimiterRegistry
from routing.observability.recorder import Recorder
from routing.table import RoutingTable

if TYPE_CHECKING:
    from prometheus_client import Metric

DATABASE_TIMEOUT_SECONDS = 1

Samples = Mapping[Labels, Any]

METRIC_FAMILIES = {  # name: type, labels, help
    "calls": ("counter", "capability caller outcome", "Calls, by final outcome"),
    "calls_rescued": ("counter", "capability", "Calls that succeeded on a retry, a hedged attempt or a fallback"),
    "attempts": ("counter", "capability agent_id outcome", "Attempts, by endpoint and outcome"),
    "call_seconds": ("histogram", "capability", "Latency of successful calls"),
    "attempt_seconds": ("histogram", "capability agent_id", "Latency of attempts that succeeded or timed out"),
    "endpoint_up": ("gauge", "agent_id", "0 if the endpoint is unreachable or its primary breaker is not closed"),
    "endpoint_health": ("gauge", "agent_id health", "1 for the endpoint's last known health"),
    "endpoint_breaker": ("gauge", "agent_id channel state", "1 for the circuit breaker's state on each channel"),
    "endpoint_drained": ("gauge", "agent_id", "1 if the endpoint is drained"),
    "endpoint_in_flight": ("gauge", "agent_id", "Attempts in flight from this relay"),
    "endpoint_backlog": ("gauge", "agent_id", "Calls queued for the endpoint in this relay"),
    "subscription_backlog": ("gauge", "owner subscription", "Unacknowledged messages"),
    "subscription_oldest_seconds": ("gauge", "owner subscription", "Age of the oldest unacknowledged message, or 0"),
    "subscription_dead_letters": ("gauge", "owner subscription", "Dead letters, capped at 10,000"),
    "pending_tags": ("gauge", "", "Capability tags pending approval"),
    "findings": ("gauge", "kind", "Active findings"),
    "table_age_seconds": ("gauge", "", "Time since this relay last synced its routing table with the database"),
    "background_age_seconds": ("gauge", "", "Time since the last Celery heartbeat; health data is stale if it grows"),
}

_executor = DatabaseExecutor("metrics")


@dataclass
class MetricsExporter:
    counters: CumulativeMetrics
    table: RoutingTable
    recorder: Recorder
    limiters: LimiterRegistry
    follower: JournalFollower
    heartbeat: RelayHeartbeat

    async def render_metrics(self) -> bytes:
        """Return all metrics. Those read from the database are omitted after `DATABASE_TIMEOUT_SECONDS`."""
        database_samples: dict[str, Samples] = {}
        with suppress(DatabaseUnavailable):
            deadline = time.monotonic() + DATABASE_TIMEOUT_SECONDS
            database_samples = await _executor.run_with_deadline(deadline, _collect_database_samples)
        self.recorder.close_batch()
        self.counters.drop_revoked_callers()
        samples = {
            **{name: dict(family_samples) for name, family_samples in self.counters.samples.items()},
            **self._collect_routing_samples(),
            **database_samples,
        }
        # Behind a load balancer, each scrape may reach a different relay. The label keeps their counters separate.
        relay_label = {"relay": self.heartbeat.name} if settings.PRODUCTION else {}
        return await asyncio.to_thread(_encode_samples, samples, relay_label)

    def _collect_routing_samples(self) -> dict[str, Samples]:
        now, backlog = time.time(), self.limiters.count_backlog()
        samples: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
        for agent_id, host in self.table.hosts.items():
            endpoint = host.endpoint
            breakers = endpoint.get_breaker_states(now)
            breaker = breakers[endpoint.primary_channel]
            samples["endpoint_up"][agent_id,] = endpoint.health != Endpoint.Health.UNREACHABLE and breaker == "closed"
            samples["endpoint_health"][agent_id, str(endpoint.health)] = 1
            samples["endpoint_breaker"] |= {(agent_id, *channel_and_state): 1 for channel_and_state in breakers.items()}
            samples["endpoint_drained"][agent_id,] = endpoint.drained
            samples["endpoint_in_flight"][agent_id,] = host.in_flight
            samples["endpoint_backlog"][agent_id,] = backlog.get(agent_id, 0)
        samples["pending_tags"][()] = len(self.table.pending_tags)
        samples["table_age_seconds"][()] = time.monotonic() - self.follower.last_synced_at
        return dict(samples)


def _collect_database_samples() -> dict[str, Samples]:
    finding_counts = Counter(dict(Finding.filter_active().values_list("kind").annotate(count=Count("id"))))
    heartbeat = WorkerHeartbeat.objects.first()
    heartbeat_ages: Samples = {(): (timezone.now() - heartbeat.completed_at).total_seconds()} if heartbeat else {}
    subscriptions = Subscription.objects.filter(owner__in=ApiKey.objects.filter(revoked_at=None).values("name"))
    backlog_by_labels = {
        (backlog.subscription.owner, backlog.subscription.name): backlog
        for backlog in backlog_queries.get_backlog_stats(subscriptions)
    }
    return {
        "findings": {(kind,): finding_counts[kind] for kind in Finding.Kind.values},
        "background_age_seconds": heartbeat_ages,
        "subscription_backlog": {labels: backlog.subscription.backlog for labels, backlog in backlog_by_labels.items()},
        "subscription_oldest_seconds": {
            labels: backlog.oldest_age.total_seconds() if backlog.oldest_age else 0
            for labels, backlog in backlog_by_labels.items()
        },
        "subscription_dead_letters": {
            labels: backlog.dead_letter_count for labels, backlog in backlog_by_labels.items()
        },
    }


def _encode_samples(samples: Mapping[str, Samples], relay_label: dict[str, str]) -> bytes:
    from prometheus_client import generate_latest

    class Collector:
        def collect(self) -> Iterator["Metric"]:
            return (_build_metric_family(name, samples.get(name, {}), relay_label) for name in METRIC_FAMILIES)

    return generate_latest(Collector())


def _build_metric_family(name: str, samples: Samples, relay_label: dict[str, str]) -> "Metric":
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

    metric_type, label_names, description = METRIC_FAMILIES[name]
    labels = [*label_names.split(), *relay_label]
    if metric_type == "histogram":
        histogram = HistogramMetricFamily(f"reach_{name}", description, labels=labels)
        bucket_bounds = [*(str(float(bound)) for bound in BUCKET_BOUNDS_SECONDS), "+Inf"]
        for label_values, (*counts, sum_seconds) in samples.items():
            histogram.add_metric(
                [*label_values, *relay_label.values()],
                list(zip(bucket_bounds, accumulate(counts), strict=True)),
                sum_seconds,
            )
        return histogram
    family_class = CounterMetricFamily if metric_type == "counter" else GaugeMetricFamily
    family = family_class(f"reach_{name}", description, labels=labels)
    for label_values, value in samples.items():
        family.add_metric([*map(str, label_values), *relay_label.values()], value)
    return family
