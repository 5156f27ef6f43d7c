"""A bounded buffer of the outcomes of an endpoint's in-process calls, which heartbeats report to the relay."""

import os
from collections import defaultdict
from contextlib import AbstractContextManager

from agent_reach.dispatch.histogram import Histogram
from agent_reach.wire.heartbeat import (
    MAX_BREAKER_TRANSITIONS,
    MAX_CALL_LOG_RECORDS,
    MAX_HISTOGRAM_REPORTS,
    BreakerTransition,
    CallLogRecord,
    HistogramReport,
    LoadReport,
    StatsKey,
)


class LoadReportBuffer:
    """Callers hold `lock` to update `latencies`, and around the `has_*` and `add_*` methods."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self.latencies: defaultdict[StatsKey, Histogram] = defaultdict(Histogram)
        self.breaker_transitions: list[BreakerTransition] = []
        self._unacknowledged_report: LoadReport | None = None  # resent with the same ID until a relay responds
        self._log_records: tuple[list[CallLogRecord], list[CallLogRecord]] = [], []  # failures, then successes

    def has_log_capacity(self, is_ok: bool) -> bool:
        return len(self._log_records[is_ok]) < MAX_CALL_LOG_RECORDS // 2

    def add_log_record(self, record: CallLogRecord) -> None:
        self._log_records[record.series.ending == "ok"].append(record)

    def add_breaker_transition(self, transition: BreakerTransition) -> None:
        self.breaker_transitions = [*self.breaker_transitions, transition][-MAX_BREAKER_TRANSITIONS:]

    def acknowledge_report(self, sent_transitions: list[BreakerTransition]) -> None:
        """Discard the last report and `sent_transitions`, because a relay has received them."""
        with self._lock:
            self._unacknowledged_report = None
            self.breaker_transitions = [
                transition for transition in self.breaker_transitions if transition not in sent_transitions
            ]

    def get_next_report(self) -> LoadReport | None:
        """Return the unacknowledged report, or else build one from the buffer. Return None if both are empty."""
        with self._lock:
            if self.latencies and not self._unacknowledged_report:
                histograms = [
                    HistogramReport(stats_key, self.latencies.pop(stats_key).buckets)
                    for stats_key in list(self.latencies)[:MAX_HISTOGRAM_REPORTS]
                ]
                self._unacknowledged_report = LoadReport(
                    os.urandom(16).hex(), histograms, [*self._log_records[0], *self._log_records[1]]
                )
                self._log_records = [], []
        return self._unacknowledged_report
