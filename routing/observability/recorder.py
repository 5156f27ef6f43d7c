"""Buffers call statistics and log rows, and writes them in batches, so that no call waits for the database."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.histogram import Histogram
from agent_reach.dispatch.outcome import FAULT_OUTCOMES
from agent_reach.wire.types import Delivered
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.errors import Problem
from routing import actions
from routing.call import Call
from routing.observability import call_log, stats_store
from routing.observability.call_log import CallResult
from routing.observability.sampling import LogSampler
from routing.observability.stats_store import SeriesKey, StatsRecord
from routing.table import RoutingTable

if TYPE_CHECKING:
    from routing.observability.tracing import TraceExporter

MAX_PENDING_ROWS = 100_000  # per queue, while the database is unavailable
WRITE_BATCH_SIZE = 500
# Each active series adds one row per batch. With many series a batch stays open longer, so that the write rate does not
# grow with the number of endpoints.
TARGET_ROWS_PER_SECOND, MAX_BATCH_SECONDS = 200, 20
CALLER_DISCONNECTED = "abandoned", 499  # outcome and status; 499 is nginx's "client closed request"
SUCCESS_RESULT = CallResult("ok", 200, "yes", "")
UNROUTABLE_CODES = frozenset({"unknown_capability", "capability_pending", "schema_incompatible"})
MAX_UNROUTABLE_NAMES = 20  # per caller per hour, since callers can send arbitrary names

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, table: RoutingTable) -> None:
        self.sampler = LogSampler(table)
        self._table = table
        self.listeners: list[Callable[[Mapping[SeriesKey, Histogram]], None]] = []  # called with each closed batch
        self.trace_exporter: TraceExporter | None = None
        self._histograms: defaultdict[SeriesKey, Histogram] = defaultdict(Histogram)
        self._unroutable_names: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._logged_rejection_counts = Counter[str]()
        self._hour_started_at = 0.0
        self._batch_started_at = time.monotonic()
        self._pending_stats: deque[StatsRecord] = deque()
        self._pending_calls: deque[dict[str, Any]] = deque()
        self._pending_failed_attempts: deque[dict[str, Any]] = deque()
        self._dropped_row_count = 0
        self._executor = DatabaseExecutor("statistics")
        self._flush_lock = asyncio.Lock()

    def record_attempt(self, call: Call, attempt: Attempt) -> None:
        series = "attempt", attempt.capability, attempt.agent_id, call.caller.name, "", attempt.outcome
        self._histograms[series].add_sample(attempt.latency_seconds)
        if attempt.outcome in FAULT_OUTCOMES:
            self._enqueue_row(self._pending_failed_attempts, call_log.build_failed_attempt_row(call, attempt))

    def record_call_success(self, call: Call, attempt: Attempt) -> None:
        capability, trace_id = call.request.capability, call.request.trace_id
        latency_seconds = attempt.started_at + attempt.latency_seconds - call.started_at
        series = "call", capability, attempt.agent_id, call.caller.name, call.schema_version or "", "ok"
        self._histograms[series].add_sample(latency_seconds)
        is_first_attempt = attempt is call.state.attempts[0] and not call.request.in_process_attempts
        if not is_first_attempt or attempt.capability != capability:  # a failover or a fallback succeeded
            self._histograms["rescue", capability, "", "", "", "ok"].add_sample(latency_seconds)
            self.sampler.force_sampling(trace_id)
        elif len(call.state.attempts) > 1 or call.logged_warnings:
            self.sampler.force_sampling(trace_id)
        if self.sampler.is_sampled(trace_id):
            result = SUCCESS_RESULT._replace(detail=" ".join(call.logged_warnings))
            self._enqueue_row(self._pending_calls, call_log.build_call_row(call, attempt.agent_id, result))
        if self.trace_exporter:
            self.trace_exporter.export_call(call, SUCCESS_RESULT)

    def record_call_failure(self, call: Call, problem: Problem) -> None:
        is_pool_empty = call.state.pool and not call.state.pool.members
        if problem.code in UNROUTABLE_CODES or (problem.code == "no_endpoint" and is_pool_empty):
            self._count_unroutable_call(call, problem.code)
        self._record_unsuccessful_call(
            call, CallResult(problem.code, problem.status, problem.delivered, problem.log_detail)
        )

    def record_abandoned_call(self, call: Call, delivered: Delivered) -> None:
        self._record_unsuccessful_call(
            call, CallResult(*CALLER_DISCONNECTED, delivered, "The caller disconnected before the response.")
        )

    def merge_histogram(self, series: SeriesKey, histogram: Histogram) -> None:
        """Add the statistics of calls that did not pass through this relay."""
        self._histograms[series].merge_from(histogram)

    def enqueue_log_rows(self, call_row: dict[str, Any] | None, failed_attempt_row: dict[str, Any] | None) -> None:
        if call_row and not self._exceeds_rejection_log_quota(call_row):
            self._enqueue_row(self._pending_calls, call_row)
        if failed_attempt_row:
            self._enqueue_row(self._pending_failed_attempts, failed_attempt_row)

    def close_batch(self) -> None:
        histograms, self._histograms = self._histograms, defaultdict(Histogram)
        now, self._batch_started_at = datetime.now(UTC), time.monotonic()
        for series, histogram in histograms.items():
            self._enqueue_row(self._pending_stats, (now, series, histogram))
        for listener in self.listeners:
            listener(histograms)

    @property
    def is_batch_due(self) -> bool:
        batch_seconds = min(len(self._histograms) / TARGET_ROWS_PER_SECOND, MAX_BATCH_SECONDS)
        return time.monotonic() - self._batch_started_at >= batch_seconds

    async def flush(self, force: bool = True) -> None:
        """Write the pending rows, and keep them for the next flush if the database is unavailable.

        With `force=False`, the open statistics batch is included only if it is due.
        """
        if force or self.is_batch_due:
            self.close_batch()
        async with self._flush_lock:
            await self._write_rows(self._pending_stats, stats_store.store_records)
            await self._write_rows(self._pending_calls, actions.store_call_log_entries)
            await self._write_rows(self._pending_failed_attempts, actions.store_failed_attempts)
        if self._dropped_row_count:
            logger.warning("Dropped %d statistics and call log rows during a database outage", self._dropped_row_count)
            self._dropped_row_count = 0

    async def _write_rows(self, rows: deque[Any], store_batch: Any) -> None:
        for _ in range(0, len(rows), WRITE_BATCH_SIZE):
            batch = [rows.popleft() for _ in range(min(WRITE_BATCH_SIZE, len(rows)))]
            try:
                # No deadline: a timed-out write could still commit, and its retry would count the rows twice.
                await self._executor.run_with_deadline(None, partial(store_batch, batch))
            except DatabaseUnavailable:
                rows.extendleft(reversed(batch))
                raise

    def _enqueue_row(self, rows: deque[Any], row: Any) -> None:
        if len(rows) < MAX_PENDING_ROWS:
            rows.append(row)
        else:
            self._dropped_row_count += 1

    def _reset_hourly_counts_if_due(self, now: float) -> None:
        if now - self._hour_started_at > 3600:
            self._unroutable_names.clear()
            self._logged_rejection_counts.clear()
            self._hour_started_at = now

    def _exceeds_rejection_log_quota(self, call_row: dict[str, Any]) -> bool:
        """Count a 4xx row with no attempts against the caller's hourly quota, and return whether it is exceeded.

        Even an API key with no grants can cause any number of such rows.
        """
        if call_row["attempts"] or not 400 <= call_row["status"] < 500:
            return False
        self._reset_hourly_counts_if_due(time.monotonic())
        self._logged_rejection_counts[call_row["caller"]] += 1
        return self._logged_rejection_counts[call_row["caller"]] > self._table.settings.quotas.logged_refusals_per_hour

    def _count_unroutable_call(self, call: Call, code: str) -> None:
        now = time.monotonic()
        self._reset_hourly_counts_if_due(now)
        names = self._unroutable_names[call.caller.name]
        name = call.capability, (call.schema_version or "") if code == "schema_incompatible" else ""
        if name in names or len(names) < MAX_UNROUTABLE_NAMES:
            names.add(name)
            series = "refusal", call.capability, "", call.caller.name, name[1], code
            self._histograms[series].add_sample(now - call.started_at)

    def _record_unsuccessful_call(self, call: Call, result: CallResult) -> None:
        agent_id = call.state.attempts[-1].agent_id if call.state.attempts else ""
        # Bound the label cardinality: omit an unknown capability, and a version for which no attempt was made.
        capability = call.capability if call.capability in self._table.pools else ""
        version = (call.state.attempts and call.schema_version) or ""
        series = "call", capability, agent_id, call.caller.name, version, result.outcome
        self._histograms[series].add_sample(time.monotonic() - call.started_at)
        self.sampler.force_sampling(call.trace_id)
        self.enqueue_log_rows(call_log.build_call_row(call, agent_id, result), None)
        if self.trace_exporter:
            self.trace_exporter.export_call(call, result)
