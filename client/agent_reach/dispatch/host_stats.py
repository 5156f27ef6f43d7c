"""Locally observed statistics of one endpoint in one pool: latency, failure rate, outlier score and slow start."""

from collections.abc import Iterable, Sequence
from itertools import islice

from agent_reach.dispatch.adaptive_timeout import MIN_PERCENTILE_SAMPLES, LatencyPercentiles, LatencyWindow
from agent_reach.dispatch.circuit_breaker import FAULT_SIGNALS, NEUTRAL, HealthSignal
from agent_reach.dispatch.histogram import Histogram
from agent_reach.dispatch.outlier_detection import AttemptSample, OutlierDetector, PeerBaseline

MAX_PEERS = 12  # in a baseline, so that its cost does not grow with the pool
COUNT_DECAY = 0.995  # applied on each call, for a window of about 200 calls
REFRESH_SECONDS, REFRESH_CALLS = 1.0, 10
# Slow start lasts for 200 calls to the pool or 30 s, whichever is first, and at least 5 times the median latency.
SLOW_START_MIN_FACTOR, SLOW_START_CALLS, SLOW_START_LATENCY_MULTIPLE, SLOW_START_SECONDS = 0.1, 200, 5, 30


class LatencyStats:
    """Latency and failure statistics for either unary or streamed calls, with cached values derived from them."""

    def __init__(self) -> None:
        self.window = LatencyWindow()
        self.ewma_seconds = 0.0  # geometric moving average of the last few latencies
        self.call_count = self.failure_count = 0.0
        self.histogram = Histogram()
        self.percentiles = LatencyPercentiles()
        self.baseline = PeerBaseline((), 0)
        self.attempt_count = self._attempts_at_refresh = 0
        self._refreshed_at = 0.0
        self._has_min_samples = False

    def is_stale(self, now: float) -> bool:
        if not self._has_min_samples:
            return True
        new_attempts = self.attempt_count - self._attempts_at_refresh
        return new_attempts >= self._attempts_at_refresh / 5 or (
            new_attempts >= REFRESH_CALLS and now - self._refreshed_at > REFRESH_SECONDS
        )

    def invalidate_cache(self) -> None:
        self._has_min_samples = False

    def refresh_cache(self, peers: list["LatencyStats"], now: float) -> None:
        """Recompute `histogram`, `baseline` and `percentiles`."""
        self._attempts_at_refresh, self._refreshed_at = self.attempt_count, now
        self.histogram = self.window.build_histogram(now)
        # If the peers have few calls, as a canary does, the failure rate of the whole pool dominates the estimate.
        peer_calls, peer_failures = (
            sum([peer.call_count for peer in peers]),
            sum([peer.failure_count for peer in peers]),
        )
        pool_failure_rate = (peer_failures + self.failure_count) / max(peer_calls + self.call_count, 1)
        prior_weight = (
            MIN_PERCENTILE_SAMPLES if sum([peer.attempt_count for peer in peers]) * 10 > self.attempt_count else 1000
        )
        failure_rate = (peer_failures + prior_weight * pool_failure_rate) / (peer_calls + prior_weight)
        min_failure_rate = 0.1 / (peer_calls + self.call_count + 5)  # a small clean sample does not prove a low rate
        self.baseline = PeerBaseline(tuple([peer.histogram for peer in peers]), max(failure_rate, min_failure_rate))
        self._has_min_samples = self.histogram.count >= MIN_PERCENTILE_SAMPLES
        self.percentiles = LatencyPercentiles.from_histogram(
            self.histogram
            if self._has_min_samples
            else Histogram.from_histograms([self.baseline.histogram, self.histogram])
        )


class HostStats:
    """The load balancing state of one endpoint in one pool.

    Unary and streamed calls have separate statistics, since a first event arrives far sooner than a complete response.
    """

    def __init__(self, weight: int = 1) -> None:
        self.weight = weight
        self.credit = 0.0  # smooth weighted round robin credit, in calls
        self.in_flight = 0
        self.outlier_detector = OutlierDetector()
        self.latency_stats = LatencyStats(), LatencyStats()  # indexed by `streamed`
        self.slow_start_began_at: float | None = None
        self._slow_start_calls = 0

    def begin_slow_start(self, now: float) -> None:
        self.slow_start_began_at, self._slow_start_calls = now, 0

    def advance_slow_start(self, now: float) -> float:
        """Count one call to the pool towards the slow start in progress, and return this member's effective weight."""
        assert self.slow_start_began_at is not None
        self._slow_start_calls += 1
        elapsed_seconds = now - self.slow_start_began_at
        min_seconds = SLOW_START_LATENCY_MULTIPLE * max(stats.baseline.median_seconds for stats in self.latency_stats)
        progress = max(self._slow_start_calls / SLOW_START_CALLS, elapsed_seconds / SLOW_START_SECONDS)
        progress = min(progress, elapsed_seconds / min_seconds if min_seconds else 1, 1)
        if progress == 1:
            self.slow_start_began_at = None
        return self.weight * (SLOW_START_MIN_FACTOR + (1 - SLOW_START_MIN_FACTOR) * progress)

    def reevaluate_ejection(self, active_members: Sequence["HostStats"], now: float) -> None:
        """End the ejection if `active_members` have degraded in the same way since its baseline was computed."""
        anomaly = self.outlier_detector.last_anomaly
        if anomaly is None:
            return
        peers = [member.latency_stats[anomaly.streamed] for member in active_members[:MAX_PEERS]]
        if anomaly.failed:
            peer_failure_rate = sum([peer.failure_count for peer in peers]) / max(
                1, sum([peer.call_count for peer in peers])
            )
            are_peers_degraded = peer_failure_rate >= max(0.01, 4 * anomaly.baseline.failure_rate)
        else:
            are_peers_degraded = (
                2 * min([peer.ewma_seconds for peer in peers]) >= min(anomaly.ended_at, now) - anomaly.started_at
            )
        if are_peers_degraded:
            self.outlier_detector.reset_score()
            self.latency_stats[anomaly.streamed].invalidate_cache()

    def record_attempt_start(self, members: Iterable["HostStats"], streamed: bool, now: float) -> AttemptSample:
        stats = self.latency_stats[streamed]
        if stats.is_stale(now):
            peers = (member.latency_stats[streamed] for member in members if member is not self)
            stats.refresh_cache(list(islice(peers, MAX_PEERS)), now)
        stats.attempt_count += 1
        self.in_flight += 1
        sample = AttemptSample(now, stats.baseline, streamed)
        # With no peers to compare with and no anomaly to recover from, only a failure affects the detector.
        if stats.baseline.has_slow_threshold or self.outlier_detector.last_anomaly:
            self.outlier_detector.record_start(sample)
        return sample

    def record_response(self, sample: AttemptSample, now: float) -> None:
        """Record the latency of a complete response, or of a stream's first event."""
        stats, latency_seconds = self.latency_stats[sample.streamed], now - sample.started_at
        stats.window.add_sample(latency_seconds, now)
        stats.ewma_seconds = (stats.ewma_seconds or latency_seconds) ** 0.75 * latency_seconds**0.25
        sample.ended_at, sample.has_response = now, True
        if sample.baseline.has_slow_threshold or self.outlier_detector.last_anomaly:
            self.outlier_detector.record_end(sample)

    def record_attempt_end(self, sample: AttemptSample, signal: HealthSignal, now: float) -> None:
        self.in_flight -= 1
        failed = signal in FAULT_SIGNALS
        if signal is not NEUTRAL:
            stats = self.latency_stats[sample.streamed]
            stats.call_count = stats.call_count * COUNT_DECAY + 1
            stats.failure_count = stats.failure_count * COUNT_DECAY + failed
        if failed or not sample.has_response:
            sample.ended_at, sample.failed = now, failed
            self.outlier_detector.record_end(sample)
