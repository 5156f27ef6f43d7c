"""Samples the memory and file descriptors of the processes that are never killed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from threading import Event, Thread
from typing import NamedTuple

from tests.support.deployments.processes import read_rss_megabytes


class ResourceUsage(NamedTuple):
    megabytes: float
    descriptor_count: float


@contextmanager
def sample_resource_usage(pids: Mapping[str, int]) -> Iterator[dict[str, list[ResourceUsage]]]:
    """Sample each of `pids` once a second, and yield the growing lists of samples by name."""
    samples: dict[str, list[ResourceUsage]] = {name: [] for name in pids}
    stop_event = Event()

    def collect_samples() -> None:
        while not stop_event.wait(1):
            for name, pid in pids.items():
                with suppress(OSError):  # the recovery check reports a process that has exited
                    descriptor_count = len(list(Path(f"/proc/{pid}/fd").iterdir()))
                    samples[name].append(ResourceUsage(read_rss_megabytes(pid), descriptor_count))

    Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stop_event.set()


def compute_quarter_medians(samples: list[ResourceUsage]) -> list[ResourceUsage]:
    """Return the median of each quarter of `samples`.

    Medians ignore the spikes from calls that queue during a fault.
    """
    quarters = [samples[len(samples) * index // 4 : len(samples) * (index + 1) // 4] for index in range(4)]
    return [ResourceUsage(*map(median, zip(*quarter, strict=True))) for quarter in quarters]
