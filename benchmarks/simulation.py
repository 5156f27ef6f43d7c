"""Simulates routing on a fake clock, for load profiles that are too slow to run in real time.

Envoy and HAProxy cannot run on a fake clock. The baseline is our own `least_conn`, which is their algorithm, with the
same breaker.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from random import Random
from statistics import mean
from typing import Literal, NamedTuple

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.machine.actions import Complete
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import EndpointInfo, Pool
from agent_reach.wire.policy import Policy
from benchmarks.support.fault_model import FAULTS, LatencyDistribution, LoadProfile, apply_fault, sample_narrow_latency
from benchmarks.support.simulator import Reply, SimulatedCall, Simulator

LOAD_PROFILES = [
    LoadProfile(5, 40, 0.06, 20),
    LoadProfile(2, 40, 0.06, 20),
    LoadProfile(20, 500, 0.005, 20),
    LoadProfile(5, 500, 0.06, 20),
    LoadProfile(3, 1, 0.005, 600),
    LoadProfile(10, 5, 2, 600),
    LoadProfile(2, 1, 20, 3600),
    LoadProfile(20, 50, 20, 1200),
]
LONG_TAIL_DISTRIBUTIONS: dict[str, LatencyDistribution] = {
    "log-normal, sigma 1": lambda random: random.lognormvariate(0, 1),
    "log-normal, sigma 1.5": lambda random: random.lognormvariate(0, 1.5),
    "Pareto, alpha 1.5": lambda random: random.paretovariate(1.5),
    "1 in 20 takes 30 times as long": lambda random: (
        sample_narrow_latency(random) * (30 if random.random() < 0.05 else 1)
    ),
}
# (endpoint index, time) to (seconds, success), or None for a refused connection.
EndpointBehavior = Callable[[int, float], tuple[float, bool] | None]
Balancer = Literal["adaptive", "weighted", "least_conn"]


class CallRecord(NamedTuple):
    started_at: float
    endpoint_index: int | None  # None if the call ran nowhere
    succeeded: bool
    latency_seconds: float


class PoolSimulation:
    """Runs non-idempotent calls to one pool through the state machine that the relay uses."""

    def __init__(self, balancer: Balancer, weights: Sequence[int], deadline_seconds: float) -> None:
        self.weights = weights
        self.calls: list[CallRecord] = []
        self.breaker_trip_count = 0
        self._balancer, self._deadline_seconds = balancer, deadline_seconds

    def run_calls(self, arrival_times: Iterable[float], behavior: EndpointBehavior) -> "PoolSimulation":
        def build_reply(call: SimulatedCall, attempt: Attempt) -> Reply:
            result = behavior(int(attempt.agent_id), attempt.started_at)
            if result is None:
                return Reply(0, Outcome.UNREACHABLE, "no")
            seconds, succeeded = result
            return Reply(seconds, Outcome.OK if succeeded else Outcome.ERROR)

        simulator, pool = Simulator(build_reply), Pool("simulated", policy=Policy(balancer=self._balancer))
        for index, weight in enumerate(self.weights):
            simulator.add_endpoint(pool, EndpointInfo(str(index), weight=weight))
        calls = []
        for arrival_time in arrival_times:
            simulator.clock.run_until(arrival_time)
            calls.append(simulator.start_call(pool, self._deadline_seconds))
        simulator.clock.run_until(simulator.clock.now + self._deadline_seconds)
        self.calls = [_build_call_record(call) for call in calls]
        self.breaker_trip_count = sum(status.state == "open" for _, status in simulator.breaker_transitions)
        return self

    def get_traffic_shares(self, since: float = 0) -> list[float]:
        call_counts = Counter(call.endpoint_index for call in self.calls if call.started_at >= since)
        return [call_counts[index] / call_counts.total() for index in range(len(self.weights))]


def _build_call_record(call: SimulatedCall) -> CallRecord:
    state = call.state
    endpoint_index = None if state.delivered == "no" else int(state.attempts[-1].agent_id)
    succeeded = isinstance(call.terminal_actions[0], Complete)
    return CallRecord(call.started_at, endpoint_index, succeeded, call.ended_at - call.started_at)


def count_failed_or_slow_calls(balancer: Balancer, profile: LoadProfile, fault: str, seed: int) -> int:
    """Simulate `profile` with `fault` at endpoint 0, from the end of the warm-up."""
    random, fault_at = Random(seed), profile.warm_up_seconds

    def get_response(endpoint_index: int, now: float) -> tuple[float, bool] | None:
        latency_seconds = profile.latency_seconds * sample_narrow_latency(random)
        if endpoint_index > 0:
            return latency_seconds, True
        if fault == "killed" and now + latency_seconds > fault_at:
            return (fault_at - now, False) if now < fault_at else None
        return apply_fault(fault if now >= fault_at else None, latency_seconds, random)

    simulation = PoolSimulation(balancer, [1] * profile.endpoint_count, profile.deadline_seconds)
    simulation.run_calls(profile.generate_arrivals(Random(-seed)), get_response)
    return sum(profile.is_failed_or_slow(call.succeeded, call.latency_seconds) for call in simulation.calls)


def simulate_healthy_pool(
    weights: Sequence[int],
    arrival_times: Iterable[float],
    latency_seconds: float,
    distribution: LatencyDistribution,
    error_rate: float = 0,
) -> PoolSimulation:
    random = Random(1)

    def get_response(endpoint_index: int, now: float) -> tuple[float, bool]:
        return (0, False) if random.random() < error_rate else (latency_seconds * distribution(random), True)

    return PoolSimulation("adaptive", weights, 1000 * latency_seconds).run_calls(arrival_times, get_response)


def compute_max_weight_deviation(simulation: PoolSimulation) -> float:
    """Return the largest relative deviation of an endpoint's traffic share from its share of the weights."""
    total_weight = sum(simulation.weights)
    return max(
        abs(share * total_weight / weight - 1)
        for share, weight in zip(simulation.get_traffic_shares(), simulation.weights, strict=True)
    )


def print_fault_table() -> None:
    def compute_mean_counts(balancer: Balancer, profile: LoadProfile) -> list[float]:
        return [
            mean(count_failed_or_slow_calls(balancer, profile, fault, seed) for seed in range(1, 6)) for fault in FAULTS
        ]

    print("Failed or slow calls, adaptive / least_conn, the mean of 5 seeds\n")
    print(f"| Load profile | {' | '.join(FAULTS)} | Ratio |\n|---|{'--:|' * (len(FAULTS) + 1)}")
    for profile in LOAD_PROFILES:
        adaptive_counts = compute_mean_counts("adaptive", profile)
        baseline_counts = compute_mean_counts("least_conn", profile)
        count_pairs = zip(adaptive_counts, baseline_counts, strict=True)
        cells = " | ".join(f"{adaptive:.1f} / {baseline:.1f}" for adaptive, baseline in count_pairs)
        print(f"| {profile} | {cells} | {sum(adaptive_counts) / sum(baseline_counts):.2f} |")


def print_weight_deviation_table() -> None:
    print("\nHealthy agents: the largest deviation from the weights, in 20,000 calls at 0.1, 2.4 and 100 in flight\n")
    print("| Latency | 1:1 | 1:2:2 | 99:1 | 20 equal | Breaker trips |\n|---|--:|--:|--:|--:|--:|")
    profiles = [LoadProfile(0, rate, latency, 20_000 / rate / 1.5) for rate, latency in ((1, 0.1), (40, 0.06), (5, 20))]
    for label, distribution in LONG_TAIL_DISTRIBUTIONS.items():
        cells, trip_count = [], 0
        for weights in ([1, 1], [1, 2, 2], [99, 1], [1] * 20):
            simulations = [
                simulate_healthy_pool(
                    weights, profile.generate_arrivals(Random(1)), profile.latency_seconds, distribution
                )
                for profile in profiles
            ]
            cells.append(f"{max(map(compute_max_weight_deviation, simulations)):.0%}")
            trip_count += sum(simulation.breaker_trip_count for simulation in simulations)
        print(f"| {label} | {' | '.join(cells)} | {trip_count} |")


def main() -> None:
    print_fault_table()
    print_weight_deviation_table()


if __name__ == "__main__":
    main()
