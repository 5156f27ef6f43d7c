"""The effects of one attempt on the breaker, outlier detection, latency statistics, in-flight counts and permits."""

from math import inf
from typing import Any

from msgspec import Struct

from agent_reach.dispatch.adaptive_timeout import LatencyPercentiles
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.circuit_breaker import NEUTRAL, SUCCESS, CircuitBreaker, HealthSignal
from agent_reach.dispatch.host_stats import HostStats
from agent_reach.dispatch.interfaces import Observer, Permit
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.selector import Selection
from agent_reach.dispatch.outcome import HEALTH_SIGNAL_BY_OUTCOME, OK, Outcome
from agent_reach.dispatch.outlier_detection import AttemptSample
from agent_reach.dispatch.pool import Channel, Pool, PoolMember


class AttemptTracker(Struct, eq=False):
    """Tracks an attempt in flight. `start_attempt` acquires its resources, and `record_end` returns them."""

    attempt: Attempt
    member: PoolMember
    _call: BaseCall
    _pool: Pool
    _channel: Channel
    _permit: Permit | None
    _host_stats: HostStats
    _sample: AttemptSample
    _percentiles: LatencyPercentiles  # at the start of the attempt
    _breaker: CircuitBreaker | None  # None for a control request
    _breaker_generation: int
    _observer: Observer[Any]
    _unix_time_offset: float
    has_timed_out: bool = False

    def is_slow(self, now: float) -> bool:
        """Return whether the attempt has exceeded its timeout."""
        timeout_seconds = self.attempt.timeout_seconds
        return self.has_timed_out or (timeout_seconds is not None and now - self.attempt.started_at >= timeout_seconds)

    def record_response(self, now: float) -> None:
        """Record a valid result, or a stream's first event."""
        attempt = self.attempt
        attempt.latency_seconds, attempt.has_response = now - attempt.started_at, True
        self._host_stats.record_response(self._sample, now)
        self.member.host.responded_at = now
        if self._call.request.stream and self._breaker and self._breaker.status.state == "half_open":
            self._update_breaker(self._breaker, SUCCESS, now)  # do not stay half-open for the whole stream

    def record_end(self, now: float) -> None:
        attempt, host = self.attempt, self.member.host
        signal = SUCCESS if attempt.outcome is OK else self._record_failure(now)
        if self._call.request.strategy == "fastest" and attempt.outcome is not Outcome.REJECTED:
            latency_seconds = attempt.latency_seconds if attempt.outcome is OK else inf
            self._pool.channel_latency.record_latency(attempt.channel, latency_seconds, now)
        host.in_flight -= 1
        self._host_stats.record_attempt_end(self._sample, signal, now)
        if self._breaker:
            self._update_breaker(self._breaker, signal, now)
        if self._permit:
            self._permit.release()
        self._observer.record_attempt(self._call, attempt)

    def _record_failure(self, now: float) -> HealthSignal:
        attempt, host = self.attempt, self.member.host
        if not attempt.has_response:
            attempt.latency_seconds = now - attempt.started_at
        if attempt.outcome is Outcome.ABANDONED:
            self._classify_abandoned_attempt()
        elif attempt.upstream_status:
            host.responded_at = now
            if attempt.retry_after_seconds:
                host.throttled_until = now + attempt.retry_after_seconds
        return HEALTH_SIGNAL_BY_OUTCOME[attempt.outcome]

    def _classify_abandoned_attempt(self) -> None:
        """Change the outcome to TIMEOUT only if the wait far exceeded the endpoint's usual latency."""
        state, attempt = self._call.state, self.attempt
        latency_seconds = attempt.latency_seconds
        base_timeout_seconds = self._pool.get_base_timeout_seconds(self._channel, self._call.request.priority)
        if attempt.has_response or attempt.delivered == "no":
            is_conclusive = attempt.idle_timeout_seconds >= base_timeout_seconds
            wait_seconds = attempt.idle_timeout_seconds if is_conclusive else 0
        elif state.winner or state.has_deadline_expired:
            wait_seconds = latency_seconds
            cause = "another attempt had succeeded" if state.winner else "the deadline expired"
            attempt.reason = f"no response after {latency_seconds:.2f} s, when {cause}"
        else:
            is_conclusive = attempt.timeout_seconds is not None and latency_seconds > attempt.timeout_seconds
            wait_seconds = latency_seconds if is_conclusive else 0
            attempt.reason = f"no response after {latency_seconds:.2f} s, when the call was cancelled"
        if (
            wait_seconds
            and not self._call.request.is_control_request
            and self._percentiles.is_abnormal_wait(wait_seconds, base_timeout_seconds)
        ):
            attempt.outcome = Outcome.TIMEOUT

    def _update_breaker(self, breaker: CircuitBreaker, signal: HealthSignal, now: float) -> None:
        host = self.member.host
        if signal is not SUCCESS and host.endpoint.leaving:
            signal = NEUTRAL  # an open breaker would outlive this process and block its replacement
        previous_status, config = breaker.status, self._pool.policy.circuit_breaker
        caller_name, unix_time = self._call.request.caller_name, now + self._unix_time_offset
        breaker.record_result(self._breaker_generation, signal, caller_name, config, unix_time)
        if breaker.status is not previous_status:
            self._observer.record_breaker_transition(host, self.attempt.channel, breaker.status)


def start_attempt(
    call: BaseCall,
    pool: Pool,
    channel: Channel,
    selection: Selection,
    environment: DispatchEnvironment,
    unix_time_offset: float,
    has_timeout: bool,
    now: float,
) -> AttemptTracker:
    """Count an attempt at `selection.member` as in flight, and return its tracker."""
    request, member, observer = call.request, selection.member, environment.observer
    host, channel_type = member.host, channel.type
    if not host.in_flight:
        host.busy_since = now
    host.in_flight += 1

    host_stats: HostStats = member
    breaker, breaker_generation = None, 0
    if request.is_control_request:
        host_stats = HostStats()  # a throwaway, or fast polls of a slow task would make the endpoint look fast
        sample = host_stats.record_attempt_start((), request.stream, now)
    else:
        sample = member.record_attempt_start(pool.members.values(), request.stream, now)
        breaker = host.breakers[channel_type]
        previous_status = breaker.status
        breaker_generation = breaker.admit_attempt(now + unix_time_offset)
        if breaker.status is not previous_status:
            observer.record_breaker_transition(host, channel_type, breaker.status)

    percentiles, timeout_seconds = host_stats.latency_stats[request.stream].percentiles, None
    if has_timeout:
        base_timeout_seconds = pool.get_base_timeout_seconds(channel, request.priority)
        timeout_seconds = percentiles.compute_timeout(base_timeout_seconds, call.deadline - now, pool.policy.timeout)
    span_id = environment.random.getrandbits(64).to_bytes(8).hex()
    attempt = Attempt(
        pool.name, host.agent_id, channel_type, now, span_id, selection.candidate_count, timeout_seconds, host.secrets
    )
    return AttemptTracker(
        attempt,
        member,
        call,
        pool,
        channel,
        selection.permit,
        host_stats,
        sample,
        percentiles,
        breaker,
        breaker_generation,
        observer,
        unix_time_offset,
    )
