"""This relay's Prometheus counters and histograms, accumulated from the recorder's batches since it started."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from agent_reach.dispatch.histogram import Histogram, get_bucket_midpoint
from agent_reach.dispatch.outcome import TIMED_OUTCOMES
from registry.auth.key_cache import ApiKeyCache
from routing.observability.stats_store import SeriesKey
from routing.table import RoutingTable

BUCKET_BOUNDS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
PRUNE_INTERVAL_SECONDS = 600

Labels = tuple[str, ...]


class CumulativeMetrics:
    """Samples by metric name and labels. A histogram sample is a list of the bucket counts followed by the sum."""

    def __init__(self, table: RoutingTable, api_key_cache: ApiKeyCache) -> None:
        self.samples: defaultdict[str, dict[Labels, Any]] = defaultdict(dict)
        self._table = table
        self._api_key_cache = api_key_cache
        self._pruned_at = time.monotonic()

    def add_batch(self, batch: Mapping[SeriesKey, Histogram]) -> None:
        for (kind, capability, agent_id, caller, _, outcome), histogram in batch.items():
            if kind == "call":
                self._increment_counter("calls", (capability, caller, outcome), histogram)
                if outcome == "ok":
                    self._observe_histogram("call_seconds", (capability,), histogram)
            elif kind == "attempt":
                self._increment_counter("attempts", (capability, agent_id, outcome), histogram)
                if outcome in TIMED_OUTCOMES:
                    self._observe_histogram("attempt_seconds", (capability, agent_id), histogram)
            elif kind == "rescue":
                self._increment_counter("calls_rescued", (capability,), histogram)
        if time.monotonic() - self._pruned_at > PRUNE_INTERVAL_SECONDS:
            self._pruned_at = time.monotonic()
            self.drop_revoked_callers()
            self._drop_removed_endpoints()

    def drop_revoked_callers(self) -> None:
        """Drop the series of each API key name that has no live API key. No API key name begins with `(`."""
        self.samples["calls"] = {
            labels: count
            for labels, count in self.samples["calls"].items()
            if labels[1] in self._api_key_cache.active_names or labels[1].startswith("(")
        }

    def _drop_removed_endpoints(self) -> None:
        for name in ("attempts", "attempt_seconds"):
            self.samples[name] = {
                labels: value for labels, value in self.samples[name].items() if labels[1] in self._table.hosts
            }

    def _increment_counter(self, name: str, labels: Labels, histogram: Histogram) -> None:
        self.samples[name][labels] = self.samples[name].get(labels, 0) + histogram.count

    def _observe_histogram(self, name: str, labels: Labels, histogram: Histogram) -> None:
        # Copied, because a scrape may be reading the old list.
        sample = list(self.samples[name].get(labels) or [0] * (len(BUCKET_BOUNDS_SECONDS) + 2))
        for bucket, count in histogram.buckets.items():
            index, seconds = _map_bucket(bucket)
            sample[index] += count
            sample[-1] += count * seconds
        self.samples[name][labels] = sample


@cache
def _map_bucket(bucket: int) -> tuple[int, float]:
    """Return the Prometheus bucket index and the midpoint in seconds of the internal histogram bucket `bucket`."""
    return bisect_left(BUCKET_BOUNDS_SECONDS, get_bucket_midpoint(bucket)), get_bucket_midpoint(bucket)
