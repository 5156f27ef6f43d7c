"""Decides which successful calls the call log keeps. Sampling is by trace id, so that traces are complete."""

import time

from cachetools import FIFOCache

from agent_reach.wire.types import is_trace_in_sample
from routing.table import RoutingTable

MAX_FORCED_TRACES = 10_000


class LogSampler:
    def __init__(self, table: RoutingTable) -> None:
        self._table = table
        self._forced_trace_ids: FIFOCache[str, None] = FIFOCache(MAX_FORCED_TRACES)

    def get_sample_rate(self) -> float:
        log_all_until = self._table.log_all_until
        return 1 if log_all_until and time.time() < log_all_until else self._table.settings.log_sample_rate

    def is_sampled(self, trace_id: str) -> bool:
        return is_trace_in_sample(trace_id, self.get_sample_rate()) or trace_id in self._forced_trace_ids

    def force_sampling(self, trace_id: str) -> None:
        """Sample the rest of a trace that had a failure, so that its parent calls, which end later, are logged too."""
        self._forced_trace_ids[trace_id] = None
