"""Circuit breaker: stops calls to a failing endpoint, and probes it to detect recovery.

- closed -> open: `consecutive_failures` is reached, or `error_rate_threshold` is exceeded.
- open -> half_open: a call arrives after `open_state_seconds`, and becomes the probe.
- half_open -> closed if the probe succeeds, or half_open -> open if it fails.

Each attempt carries the generation in which it was admitted. A transition increments the generation, so the late result
of an earlier attempt is ignored.

One caller must not be able to open the breaker for all callers by sending payloads that crash the handler. So
payload-dependent failures do not trip it while they come from one caller and the other callers succeed. Only that
caller is diverted, in case the endpoint is in fact unhealthy and the others have not called it since. For the same
reason, a caller that tripped the breaker alone yields the probe to any other waiting caller.
"""

from collections import Counter, deque
from enum import Enum
from math import inf
from typing import Literal, NamedTuple

from agent_reach.wire.policy import CircuitBreakerConfig

BreakerState = Literal["closed", "open", "half_open"]

BUCKETS_PER_WINDOW = 60
CLOCK_TOLERANCE_SECONDS = 1e-5  # stored timestamps are rounded to the microsecond


class HealthSignal(Enum):
    """What the outcome of one attempt indicates about the endpoint's health."""

    SUCCESS = "success"
    FAILURE = "failure"  # the failure may depend on the payload
    OUTAGE = "outage"  # any payload would have failed
    NEUTRAL = "neutral"  # no information: the caller disconnected, or the payload was rejected

    __hash__ = object.__hash__  # Enum.__hash__ is pure Python, and this is hashed on every call


# Before Python 3.12, looking up an enum member costs as much as a function call, and these are used on every call.
SUCCESS, NEUTRAL = HealthSignal.SUCCESS, HealthSignal.NEUTRAL
FAULT_SIGNALS = HealthSignal.FAILURE, HealthSignal.OUTAGE


class BreakerStatus(NamedTuple):
    """A breaker's state, the reason and time of its last transition, and when an open breaker may be probed.

    It is stored and sent as a positional list, so the field order must not change.
    """

    state: BreakerState = "closed"
    reason: str = ""
    since: float = 0.0
    probe_at: float = 0.0

    def is_after(self, other: "BreakerStatus") -> bool:
        return self.since > other.since + CLOCK_TOLERANCE_SECONDS

    def with_transition(self, state: BreakerState, reason: str, now: float, probe_at: float = 0.0) -> "BreakerStatus":
        """Return the next status. Its `since` is later even if this one came from a relay whose clock is ahead."""
        return BreakerStatus(state, reason, max(now, self.since + 2 * CLOCK_TOLERANCE_SECONDS), probe_at)


Sample = tuple[str, HealthSignal]  # the caller's name, and the signal from its attempt


class CircuitBreaker:
    """The breaker of one endpoint on one channel. Every `now` is a Unix time, since relays share the status."""

    def __init__(self) -> None:
        self._generation = 0
        self._offending_caller: str | None = None  # set if one caller's failures alone tripped the breaker
        self._other_caller_seen_at, self._open_seconds = -inf, 0.0
        self._set_status(BreakerStatus())

    def allows_call(self, caller: str, now: float) -> bool:
        status = self.status
        if status.state == "closed":
            return True
        if caller != self._offending_caller:
            self._other_caller_seen_at = now
        elif now - self._other_caller_seen_at < self._open_seconds:
            return False
        return now >= status.probe_at and not self._is_probe_in_flight

    def is_caller_diverted(self, caller: str, now: float) -> bool:
        """Return whether the failures of `caller` alone met a trip condition, so it should prefer other endpoints."""
        return now < self._diverted_until.get(caller, 0)

    def admit_attempt(self, now: float) -> int:
        """Admit an attempt after `allows_call` returned True, and return the current generation.

        Pass the generation to `record_result`, whatever the attempt's outcome.
        """
        if self.status.state == "open":
            self._transition_to("half_open", "open_state_seconds elapsed; one probe call is allowed", now, probe_at=now)
        self._is_probe_in_flight = self.status.state == "half_open"
        return self._generation

    def record_result(
        self, generation: int, signal: HealthSignal, caller: str, config: CircuitBreakerConfig, now: float
    ) -> None:
        if generation != self._generation:
            return
        if signal is NEUTRAL:
            self._is_probe_in_flight = False
        elif self.status.state == "closed":
            if reason := self._add_sample((caller, signal), config, now):
                failed_samples = {sample for sample in self._last_samples if sample[1] is not SUCCESS}
                self._open_circuit(
                    reason, caller if failed_samples == {(caller, HealthSignal.FAILURE)} else None, config, now
                )
        elif signal is SUCCESS:
            self._transition_to("closed", "the probe call succeeded", now)
            self._add_sample((caller, signal), config, now)
        else:
            self._open_circuit(
                "the probe call failed", caller if caller == self._offending_caller else None, config, now
            )

    def adopt_status(self, status: BreakerStatus) -> None:
        """Adopt a `status` from another process, unless this breaker has made a later transition."""
        if status.is_after(self.status):
            self._set_status(status)
            self._offending_caller = None

    def _open_circuit(
        self, reason: str, offending_caller: str | None, config: CircuitBreakerConfig, now: float
    ) -> None:
        self._transition_to("open", reason, now, probe_at=now + config.open_state_seconds)
        self._offending_caller, self._open_seconds = offending_caller, config.open_state_seconds

    def _transition_to(self, state: BreakerState, reason: str, now: float, probe_at: float = 0.0) -> None:
        self._set_status(self.status.with_transition(state, reason, now, probe_at))

    def _set_status(self, status: BreakerStatus) -> None:
        self.status = status
        self._generation += 1
        self._is_probe_in_flight = False
        self._diverted_until: dict[str, float] = {}
        self._consecutive_failures: Counter[Sample] = Counter()
        self._last_samples: deque[Sample] = deque()
        self._window_buckets: deque[tuple[float, dict[Sample, int]]] = deque()

    def _add_sample(self, sample: Sample, config: CircuitBreakerConfig, now: float) -> str | None:
        """Add `sample` to the window. Return the reason to trip the breaker, or None."""
        buckets, last_samples = self._window_buckets, self._last_samples
        if not buckets or now - buckets[-1][0] >= config.window_seconds / BUCKETS_PER_WINDOW:
            buckets.append((now, {}))
            while now - buckets[0][0] > config.window_seconds:
                buckets.popleft()
        counts = buckets[-1][1]
        counts[sample] = counts.get(sample, 0) + 1
        last_samples.append(sample)
        just_reached_minimum = len(last_samples) == config.min_request_count
        while len(last_samples) > config.min_request_count:
            last_samples.popleft()

        if sample[1] is not SUCCESS:
            self._consecutive_failures[sample] += 1
            return self._evaluate_window(config, now)
        if self._consecutive_failures:
            self._consecutive_failures.clear()
        return self._evaluate_window(config, now) if just_reached_minimum else None

    def _evaluate_window(self, config: CircuitBreakerConfig, now: float) -> str | None:
        """Return the reason to trip, or None. Divert a single failing caller, and disregard its failures."""
        samples: Counter[Sample] = Counter()
        for _, counts in self._window_buckets:
            samples.update(counts)
        window_description = f"{samples.total()} calls in {config.window_seconds:g} s"
        if samples.total() < config.min_request_count:
            samples, window_description = Counter(self._last_samples), f"the last {len(self._last_samples)} calls"

        reason = _get_trip_reason(self._consecutive_failures, samples, window_description, config)
        if reason and (offending_sample := _find_offending_sample(samples, config)):
            self._diverted_until[offending_sample[0]] = now + config.open_state_seconds
            del samples[offending_sample]
            return _get_trip_reason(
                Counter() if self._consecutive_failures.keys() == {offending_sample} else self._consecutive_failures,
                samples,
                window_description,
                config,
            )
        return reason


def _get_trip_reason(
    consecutive_failures: Counter[Sample],
    samples: Counter[Sample],
    window_description: str,
    config: CircuitBreakerConfig,
) -> str | None:
    if consecutive_failures.total() >= config.consecutive_failures:
        return f"{consecutive_failures.total()} consecutive failures"
    if samples.total() >= config.min_request_count and _compute_failure_rate(samples) > config.error_rate_threshold:
        return f"{_compute_failure_rate(samples):.0%} of {window_description} failed"
    return None


def _compute_failure_rate(samples: Counter[Sample]) -> float:
    return sum(count for (_, signal), count in samples.items() if signal is not SUCCESS) / samples.total()


def _find_offending_sample(samples: Counter[Sample], config: CircuitBreakerConfig) -> Sample | None:
    """Return the failure sample of the caller with the most failures, if the other callers' failure rate is low."""
    top_failure = max(
        (sample for sample in samples if sample[1] is HealthSignal.FAILURE), key=samples.__getitem__, default=None
    )
    if top_failure is None:
        return None
    other_samples = Counter({sample: count for sample, count in samples.items() if sample[0] != top_failure[0]})
    return (
        top_failure
        if other_samples and _compute_failure_rate(other_samples) <= config.error_rate_threshold / 3
        else None
    )
