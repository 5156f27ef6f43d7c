"""A latency histogram with fixed logarithmic buckets, so that histograms merge by addition.

Percentiles have a relative error of at most 2.2% for latencies of one microsecond or more.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from math import ceil, floor, log2

BUCKETS_PER_DOUBLING = 16
MIN_LATENCY_SECONDS = 1e-6


class Histogram:
    __slots__ = ("buckets",)

    def __init__(self, buckets: dict[int, int] | None = None) -> None:
        self.buckets = buckets or {}

    @classmethod
    def from_latencies(cls, latencies: Iterable[float]) -> "Histogram":
        histogram = cls()
        for seconds in latencies:
            histogram.add_sample(seconds)
        return histogram

    @classmethod
    def from_histograms(cls, histograms: Iterable["Histogram"]) -> "Histogram":
        total = cls()
        for histogram in histograms:
            total.merge_from(histogram)
        return total

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def add_sample(self, seconds: float) -> None:
        bucket = 0
        if seconds > MIN_LATENCY_SECONDS:
            bucket = floor(log2(seconds / MIN_LATENCY_SECONDS) * BUCKETS_PER_DOUBLING)  # faster than `int`
        self.buckets[bucket] = self.buckets.get(bucket, 0) + 1

    def merge_from(self, other: "Histogram") -> None:
        if not self.buckets:
            self.buckets = other.buckets.copy()
            return
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count

    def count_above(self, seconds: float) -> int:
        threshold_bucket = log2(seconds / MIN_LATENCY_SECONDS) * BUCKETS_PER_DOUBLING - 1
        return sum([count for bucket, count in self.buckets.items() if bucket > threshold_bucket])

    def get_percentile(self, percent: float) -> float | None:
        """Return the nearest-rank percentile in seconds, or None if the histogram is empty."""
        return self.get_percentiles(percent)[0] if self.buckets else None

    def get_percentiles(self, *percents: float) -> list[float]:
        """Return several percentiles in seconds, computed in one pass. All are 0 if the histogram is empty."""
        if not self.buckets:
            return [0.0] * len(percents)
        buckets = sorted(self.buckets)
        cumulative_counts = list(accumulate(map(self.buckets.__getitem__, buckets)))
        return [
            get_bucket_midpoint(buckets[bisect_left(cumulative_counts, ceil(cumulative_counts[-1] * percent / 100))])
            for percent in percents
        ]


def get_bucket_midpoint(bucket: int) -> float:
    """Return the geometric midpoint of `bucket`, in seconds."""
    return float(MIN_LATENCY_SECONDS * 2 ** ((bucket + 0.5) / BUCKETS_PER_DOUBLING))
