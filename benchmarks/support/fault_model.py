"""Load profiles and endpoint faults, shared by the fault tolerance benchmark and the simulation."""

from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

FAULTS = ("hung", "slow", "failing", "flaky", "killed")
SLOWDOWN_FACTOR = 10
FLAKY_FAILURE_RATE = 0.3

LatencyDistribution = Callable[[Random], float]  # samples a call's latency, as a multiple of the normal latency


def sample_narrow_latency(random: Random) -> float:
    return random.lognormvariate(0, 0.2)


class LoadProfile(NamedTuple):
    endpoint_count: int
    calls_per_second: float
    latency_seconds: float  # of a healthy endpoint
    fault_seconds: float

    @property
    def deadline_seconds(self) -> float:
        return 16 * self.latency_seconds

    @property
    def warm_up_seconds(self) -> float:
        return self.fault_seconds / 2

    def is_failed_or_slow(self, succeeded: bool, latency_seconds: float) -> bool:
        return not succeeded or latency_seconds > self.deadline_seconds / 2

    def generate_arrivals(self, random: Random) -> Iterator[float]:
        """Yield arrival times from a Poisson process. The load is open-loop: it does not wait for responses."""
        now = 0.0
        while (now := now + random.expovariate(self.calls_per_second)) < self.warm_up_seconds + self.fault_seconds:
            yield now

    def __str__(self) -> str:
        latency = f"{self.latency_seconds * 1000:g} ms" if self.latency_seconds < 1 else f"{self.latency_seconds:g} s"
        return f"{self.endpoint_count} at {latency}, {self.calls_per_second:g}/s, {self.fault_seconds:g} s"


def apply_fault(fault: str | None, latency_seconds: float, random: Random) -> tuple[float, bool]:
    """Return (duration in seconds, success) under `fault`, for a call that normally takes `latency_seconds`."""
    if fault == "hung":
        return 1e6, False
    if fault == "failing" or (fault == "flaky" and random.random() < FLAKY_FAILURE_RATE):
        return 0.0, False
    return latency_seconds * (SLOWDOWN_FACTOR if fault == "slow" else 1), True
