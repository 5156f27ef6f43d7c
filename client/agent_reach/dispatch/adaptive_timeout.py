"""Adaptive attempt timeouts, derived from an endpoint's recent latency.

A fixed timeout does not suit agents, whose calls take from milliseconds to minutes. This one follows the last five
minutes, or the last 100 calls under low traffic. It triggers hedging and never cancels an attempt, so slow responses
are still sampled and the timeout grows when an endpoint slows down.
"""

from collections import deque
from typing import NamedTuple

from agent_reach.dispatch.histogram import Histogram
from agent_reach.wire.policy import TimeoutConfig

WINDOW_SECONDS = 300
BUCKET_SECONDS = 30
MIN_WINDOW_SAMPLES = 100
MIN_PERCENTILE_SAMPLES = 20
MIN_TIMEOUT_SECONDS = 0.25


class LatencyWindow:
    """The latencies of the last WINDOW_SECONDS, or the last MIN_WINDOW_SAMPLES if the window has fewer."""

    def __init__(self) -> None:
        self._time_buckets: deque[tuple[float, Histogram]] = deque(maxlen=WINDOW_SECONDS // BUCKET_SECONDS)
        self._last_samples: deque[float] = deque(maxlen=MIN_WINDOW_SAMPLES)

    def add_sample(self, seconds: float, now: float) -> None:
        if not self._time_buckets or now - self._time_buckets[-1][0] >= BUCKET_SECONDS:
            self._time_buckets.append((now, Histogram()))
        self._time_buckets[-1][1].add_sample(seconds)
        self._last_samples.append(seconds)

    def build_histogram(self, now: float) -> Histogram:
        window_histogram = Histogram.from_histograms(
            histogram for start, histogram in self._time_buckets if now - start <= WINDOW_SECONDS
        )
        return (
            window_histogram
            if window_histogram.count >= MIN_WINDOW_SAMPLES
            else Histogram.from_latencies(self._last_samples)
        )


class LatencyPercentiles(NamedTuple):
    """The recent tail latency of an endpoint, in seconds."""

    p95: float = 0.0
    p99: float = 0.0
    has_min_samples: bool = False

    @classmethod
    def from_histogram(cls, histogram: Histogram) -> "LatencyPercentiles":
        p95, p99 = histogram.get_percentiles(95, 99)
        return cls(p95, p99, histogram.count >= MIN_PERCENTILE_SAMPLES)

    def compute_timeout(
        self, base_timeout_seconds: float, remaining_seconds: float, config: TimeoutConfig
    ) -> float | None:
        """Return the seconds after which an attempt counts as slow and may be hedged.

        Return None while there are too few samples, so that calls to a new agent are not duplicated.
        """
        if not self.has_min_samples:
            return None
        adaptive_seconds = max(2 * self.p95, 1.2 * self.p99 if config.scale_by_p99 else 0)
        if base_timeout_seconds + max(adaptive_seconds, MIN_TIMEOUT_SECONDS) > remaining_seconds:  # no time to hedge
            base_timeout_seconds = min(base_timeout_seconds, remaining_seconds / 3)
        return max(base_timeout_seconds, adaptive_seconds) if config.dynamic_enabled else base_timeout_seconds

    def is_abnormal_wait(self, wait_seconds: float, base_timeout_seconds: float) -> bool:
        """Return whether `wait_seconds` without a response indicates an endpoint fault, not just a short deadline."""
        return wait_seconds >= max(MIN_TIMEOUT_SECONDS if self.has_min_samples else base_timeout_seconds, 2 * self.p99)
