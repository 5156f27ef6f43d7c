"""Outlier detection: ejects, within a few calls, an endpoint that has degraded while its peers have not.

An *anomaly* is a failure, or an attempt that exceeds the peers' slow threshold. One anomaly is strong evidence in a
pool that has none, and weak evidence in a pool with long-tailed latency. So each endpoint has a score, the odds that it
is unhealthy. An anomaly multiplies the score by its likelihood ratio (unhealthy endpoint against peers), and a timely
response reduces it. This is a CUSUM test.

The endpoint is ejected for a number of *turns* proportional to the score, where a turn is one call that the balancer
would have sent to it. Rare anomalies cost many turns and common ones few, so a healthy endpoint loses only a few
percent of its calls to chance, at any latency or call rate.

Attempts are evaluated in start order, and a slow one as soon as it crosses the threshold. In completion order, the fast
attempts of a burst would all come first, and the rest would look like consecutive anomalies.
"""

from collections import deque
from functools import cached_property, lru_cache
from math import inf

from msgspec import Struct

from agent_reach.dispatch.histogram import Histogram

# An unhealthy endpoint is assumed to have an anomaly rate of 0.3. Anomalies get a third of that weight, because the
# peers' rates are only estimates, and a chance sequence of anomalies must cost less the longer it has to be.
ANOMALY_WEIGHT, SUCCESS_WEIGHT = 0.1, 0.7
TURNS_PER_SCORE = 0.05
MAX_SCORE = 1e6
RECOVERY_DIVISOR = 4  # each timely response divides `ejection_turns` by this
MIN_FAILURE_RATE = 0.0005
MIN_SLOW_RATE = 0.01  # at the slow threshold, since every machine stalls occasionally
JITTER_SECONDS = 0.02
MIN_BASELINE_SAMPLES = 8
SHORT_EJECTION_TURNS = 5
# At any score, an ejection ends after both 30 s and 100 turns, or after 5 minutes if traffic is too low for 100 turns.
# For slow agents, both durations extend to 20 times the median latency.
MAX_EJECTION_SECONDS, MAX_EJECTION_TURNS, LOW_TRAFFIC_EJECTION_SECONDS, EJECTION_LATENCY_MULTIPLE = 30, 100, 300, 20


@lru_cache(maxsize=64)  # in a large pool, nearly all members have the same peers
def _summarize_peer_latency(histograms: tuple[Histogram, ...]) -> tuple[Histogram, int, float, float, float]:
    """Return the merged histogram, sample count, median, slow threshold and tail exponent of `histograms`."""
    histogram = Histogram.from_histograms(histograms)
    sample_count, (median, p95) = histogram.count, histogram.get_percentiles(50, 95)
    slow_threshold = (
        max(3 * median, 1.5 * p95, median + JITTER_SECONDS) if sample_count >= MIN_BASELINE_SAMPLES else inf
    )
    # If the observed tail is long, assume that the unobserved tail also decays slowly.
    return histogram, sample_count, median, slow_threshold, 0.5 if p95 > 2 * median + JITTER_SECONDS else 1.5


class PeerBaseline:
    """The recent latency and failure rate of an endpoint's peers. Do not mutate `histograms` afterwards."""

    def __init__(self, histograms: tuple[Histogram, ...], failure_rate: float) -> None:
        self.histogram, self._sample_count, self.median_seconds, self.slow_threshold_seconds, self._tail_exponent = (
            _summarize_peer_latency(histograms)
        )
        self.has_slow_threshold = self.slow_threshold_seconds < inf
        self.failure_rate = max(failure_rate, MIN_FAILURE_RATE)

    def get_tail_probability(self, seconds: float) -> float:
        """Return the probability that a peer takes at least `seconds`: the observed fraction plus a power-law tail."""
        unobserved_tail = max(MIN_SLOW_RATE, 2 / self._sample_count) * float(
            (self.slow_threshold_seconds / seconds) ** self._tail_exponent
        )
        return self.histogram.count_above(seconds) / self._sample_count + unobserved_tail

    @cached_property
    def slow_probability(self) -> float:
        """The probability that a peer exceeds the slow threshold."""
        return self.get_tail_probability(self.slow_threshold_seconds)


class AttemptSample(Struct, eq=False, gc=False):
    """The timing and result of one attempt, and the baseline to compare it with."""

    started_at: float
    baseline: PeerBaseline
    streamed: bool
    ended_at: float = inf
    has_response: bool = False
    failed: bool = False


class OutlierDetector:
    """The outlier score and ejection state of one endpoint in one pool."""

    def __init__(self) -> None:
        self.score = 1.0
        self.ejection_turns = 0.0  # turns to skip between two calls
        self.reason = ""
        self._turns_per_score = TURNS_PER_SCORE
        self._skipped_turns = self._skipping_since = self._first_anomaly_at = 0.0
        self._pending_samples: deque[AttemptSample] = deque()
        self.last_anomaly: AttemptSample | None = None
        # One stall makes every in-flight attempt slow. So until a later attempt succeeds, those that started before
        # `_incident_at` only raise `_stall_factor`, which is cleared when the anomalous attempt ends.
        self._incident_at = -inf
        self._stall_factor: float | None = None

    def record_start(self, sample: AttemptSample) -> None:
        self._skipped_turns, self._skipping_since = 0.0, sample.started_at
        # With many slow calls the next result is many turns away, and a short ejection must not last until then.
        self.ejection_turns *= SUCCESS_WEIGHT
        if sample.baseline.has_slow_threshold:
            self._pending_samples.append(sample)

    def record_end(self, sample: AttemptSample) -> None:
        if sample.has_response and not sample.baseline.has_slow_threshold:
            self._record_success(sample)
        self._evaluate_pending_samples(sample.ended_at)
        if sample is self.last_anomaly and self._stall_factor:
            self._scale_score(_compute_lateness_factor(sample, sample.ended_at), sample.ended_at)
            # If other attempts stalled with it, eject for up to as many turns again.
            self.ejection_turns, self._stall_factor = (
                max(self.ejection_turns, min(self.ejection_turns * self._stall_factor, self._skipped_turns)),
                None,
            )
        elif sample.failed and sample.started_at >= self._incident_at:
            # Failures can arrive long before the successes that would outweigh them. So a second failure is more
            # probable the more attempts have started since the first and are still pending.
            later_count = (
                sum(pending.started_at > self.last_anomaly.started_at for pending in self._pending_samples)
                if self.last_anomaly
                else 0
            )
            probability = min(sample.baseline.failure_rate * max(1, later_count), ANOMALY_WEIGHT)
            self._record_anomaly(sample, probability, "failure rate is higher than its peers'", sample.ended_at)

    def should_skip_turn(self, share: float, now: float) -> bool:
        """Return whether the endpoint is ejected for this call. If so, count its weight `share` as skipped turns."""
        # Its calls move to its peers. If those are a small canary, a few would overload them, so require more evidence.
        self._turns_per_score = TURNS_PER_SCORE if share <= 0.5 else TURNS_PER_SCORE * (1 - share) / share
        if self._pending_samples:
            self._evaluate_pending_samples(now)
        if not self.last_anomaly:
            return False
        ejection_turns = (
            self.ejection_turns * self._stall_factor * _compute_lateness_factor(self.last_anomaly, now)
            if self._stall_factor
            else self.ejection_turns
        )
        if ejection_turns < 1 or self._skipped_turns >= ejection_turns:
            return False
        self._skipped_turns += share
        max_seconds = (
            MAX_EJECTION_SECONDS if self._skipped_turns >= MAX_EJECTION_TURNS else LOW_TRAFFIC_EJECTION_SECONDS
        )
        if now - self._skipping_since < max(
            max_seconds, EJECTION_LATENCY_MULTIPLE * self.last_anomaly.baseline.median_seconds
        ):
            return True
        self.ejection_turns = min(self.ejection_turns, self._skipped_turns)
        return False

    def reduce_score(self, factor: float) -> None:
        self.score /= factor
        self.ejection_turns = min(self.ejection_turns, self._turns_per_score * self.score)

    def reset_score(self) -> None:
        self.score, self.ejection_turns, self.last_anomaly, self._stall_factor = 1, 0, None, None

    def shorten_ejection(self) -> None:
        self.ejection_turns, self._stall_factor = min(self.ejection_turns, SHORT_EJECTION_TURNS), None

    def _evaluate_pending_samples(self, now: float) -> None:
        pending_samples = self._pending_samples
        while pending_samples:
            sample = pending_samples[0]
            baseline = sample.baseline
            observed_until = now if now < sample.ended_at else sample.ended_at  # faster than `min`
            if observed_until - sample.started_at <= baseline.slow_threshold_seconds:
                if sample.ended_at == inf:
                    return
                if sample.has_response:
                    self._record_success(sample)
            elif sample.started_at >= self._incident_at:
                self._record_anomaly(sample, baseline.slow_probability, "latency is much higher than its peers'", now)
                self._stall_factor = 1.0 if sample.ended_at >= now else None
            elif self._stall_factor:
                self._stall_factor = min(self._stall_factor * ANOMALY_WEIGHT / baseline.slow_probability, MAX_SCORE)
            pending_samples.popleft()

    def _record_anomaly(self, sample: AttemptSample, probability: float, reason: str, now: float) -> None:
        if not self.last_anomaly:
            self._first_anomaly_at = sample.started_at
        self.last_anomaly, self._stall_factor, self.reason = sample, None, reason
        self._skipped_turns, self._skipping_since = 0.0, now
        self._scale_score(ANOMALY_WEIGHT / probability, now)

    def _scale_score(self, factor: float, now: float) -> None:
        self.score = min(max(self.score * factor, 1), MAX_SCORE)
        self.ejection_turns = self._turns_per_score * self.score
        if self.ejection_turns >= 1:
            self._incident_at = now

    def _record_success(self, sample: AttemptSample) -> None:
        """Reduce the score for a timely response.

        Attempts that started before the first anomaly are ignored. Only one that started after the last anomaly divides
        `ejection_turns` by RECOVERY_DIVISOR.
        """
        if not self.last_anomaly or sample.started_at <= self._first_anomaly_at:
            return
        self.reduce_score(min(self.score, 1 / SUCCESS_WEIGHT))
        if sample.started_at > self.last_anomaly.started_at:
            self.ejection_turns /= RECOVERY_DIVISOR
            self._incident_at, self._stall_factor = -inf, None
        if self.score == 1 and not self._stall_factor:
            self.reset_score()


def _compute_lateness_factor(sample: AttemptSample, now: float) -> float:
    """Return how many times less probable the attempt's duration at `now` is than the slow threshold."""
    baseline = sample.baseline
    seconds = max(now - sample.started_at, baseline.slow_threshold_seconds)
    return baseline.slow_probability / baseline.get_tail_probability(seconds)
