"""An endpoint whose handler is in this process, with the relay's latest route snapshot for in-process calls."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from enum import Enum, auto
from hashlib import sha256

from msgspec.structs import replace

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.pool import EndpointInfo, Host
from agent_reach.handlers.active_calls import CallAbortedError
from agent_reach.handlers.handler import Handler
from agent_reach.local_dispatch.load_report import LoadReportBuffer
from agent_reach.relay_client import RelayClient
from agent_reach.transports.in_process import ActiveAttempts, InProcessCall
from agent_reach.wire.heartbeat import (
    MAX_CALLERS,
    BreakerTransition,
    CallLogRecord,
    Heartbeat,
    HeartbeatResponse,
    LocalOutcome,
    RouteConfig,
    RouteSnapshot,
    StatsKey,
)
from agent_reach.wire.types import Registration, is_trace_in_sample

RequestHeartbeat = Callable[[Callable[[], object] | None], object]  # sends a heartbeat now, then calls its argument

CHANNEL_TYPE = "in_process"

# Heartbeats carry the grants, and a revocation must take effect within 5 s. These cap the relay's heartbeat interval.
MAX_SNAPSHOT_AGE_SECONDS = 4.0
MAX_SNAPSHOT_AGE_IN_USE_SECONDS = 2.0


class AcceptedCalls(Enum):
    """Which in-process calls an endpoint accepts. Shutdown restricts them."""

    ALL = auto()
    NESTED = auto()  # only those that a call in flight makes
    NONE = auto()


class LocalEndpoint:
    """An endpoint whose handler is in this process. `lock` is that of the LocalDispatcher."""

    def __init__(
        self,
        registration: Registration,
        handler: Handler,
        relay_client: RelayClient,
        request_heartbeat: RequestHeartbeat,
        lock: AbstractContextManager[object],
    ) -> None:
        self.registration, self.handler = registration, handler
        self._request_heartbeat, self._lock = request_heartbeat, lock
        self._provider_key_digest = relay_client.key_digest
        self.relay_urls = frozenset(relay_client.urls)
        self.has_relay_channel = set(registration.supported_channels) != {CHANNEL_TYPE}
        self.has_limits = bool(registration.max_concurrency or registration.rate_per_second)
        self.host = Host(
            EndpointInfo(registration.agent_id, (CHANNEL_TYPE,), CHANNEL_TYPE, metadata=registration.metadata)
        )
        self.snapshot: RouteSnapshot | None = None
        self.routes: list[RouteConfig] = []
        self.active_attempts: ActiveAttempts = {}
        self.caller_key_digests = {relay_client.key_digest: None}  # ordered set; heartbeats request their grants
        self.report_buffer = LoadReportBuffer(lock)
        self.refresh_requested_at = float("-inf")
        self.is_refresh_pending = True  # awaiting the first snapshot for the endpoint, or for a new API key
        self.is_dormant = False  # a forked child sends no heartbeat until it has a call to report
        self.accepted_calls = AcceptedCalls.ALL
        self._snapshot_received_at = float("-inf")
        self._clock_skew_seconds = 0.0  # the relay's clock minus the local clock

    def store_snapshot(self, snapshot: RouteSnapshot | None) -> None:
        """Requires the lock. Use `LocalDispatcher.apply_snapshot`, which also updates the pools."""
        self.snapshot, self._snapshot_received_at = snapshot, time.monotonic()
        if snapshot is None:
            self.routes = []
            return
        if snapshot.routes is not None:
            self.routes = snapshot.routes
        breaker_statuses = {CHANNEL_TYPE: snapshot.breaker}
        self.host.update_endpoint(
            replace(self.host.endpoint, weight=snapshot.weight, breaker_statuses=breaker_statuses)
        )

    def inherit_snapshot(self, parent: "LocalEndpoint") -> None:
        """Initialize the endpoint of a forked child from that of its `parent` process."""
        self.store_snapshot(parent.snapshot)
        self.routes, self.caller_key_digests = parent.routes, parent.caller_key_digests
        self._snapshot_received_at, self._clock_skew_seconds = parent._snapshot_received_at, parent._clock_skew_seconds
        self.is_dormant = True

    def is_snapshot_expired(self) -> bool:
        return time.monotonic() - self._snapshot_received_at > MAX_SNAPSHOT_AGE_SECONDS

    def get_max_snapshot_age_seconds(self) -> float:
        return MAX_SNAPSHOT_AGE_IN_USE_SECONDS if self.active_attempts else MAX_SNAPSHOT_AGE_SECONDS

    def request_heartbeat(self, on_done: Callable[[], object] | None = None) -> None:
        """Request an immediate heartbeat from any thread, and call `on_done` after it."""
        self.is_dormant = False
        self._request_heartbeat(on_done)

    def add_heartbeat_fields(self, heartbeat: Heartbeat) -> Heartbeat:
        """Return `heartbeat` with the backlog, the load report and the request for a snapshot."""
        return replace(
            heartbeat,
            backlog=len(self.handler.thread_pool.pending_jobs),
            callers=list(self.caller_key_digests),
            routes_digest=self.snapshot and self.snapshot.routes_digest,
            batch=self.report_buffer.get_next_report(),
            moves=self.report_buffer.breaker_transitions,
        )

    def acknowledge_heartbeat(self, heartbeat: Heartbeat, response: HeartbeatResponse, sent_at: float) -> None:
        """Process the `response` to `heartbeat`, which was sent at the Unix time `sent_at`."""
        if response.in_process:
            self._abort_unauthorized_calls(response.in_process, heartbeat.callers)
        # The smallest offset that is consistent with the round trip.
        self._clock_skew_seconds = response.now - min(max(response.now, sent_at), time.time())
        self.report_buffer.acknowledge_report(heartbeat.moves)

    def _abort_unauthorized_calls(self, snapshot: RouteSnapshot, checked_key_digests: Collection[str]) -> None:
        """Abort the calls that `snapshot` no longer authorizes. It covers only `checked_key_digests`."""
        for abort_signal, (key_digest, capability) in self.active_attempts.copy().items():
            if key_digest not in checked_key_digests:
                continue
            if not (caller := snapshot.callers.get(key_digest)):
                abort_signal.abort(CallAbortedError("unauthenticated", "The API key was revoked during the call."))
            elif caller.authorized is not None and capability not in caller.authorized:
                detail = f"API key {caller.name} lost access to {capability} at {self.host.agent_id} during the call."
                abort_signal.abort(CallAbortedError("forbidden", detail))

    def abort_all_calls(self) -> None:
        """Abort every call in flight, because the provider's own API key was revoked."""
        for abort_signal, (key_digest, _) in self.active_attempts.copy().items():
            code = "unauthenticated" if key_digest == self._provider_key_digest else "forbidden"
            abort_signal.abort(
                CallAbortedError(code, f"The API key of {self.host.agent_id} was revoked during the call.")
            )

    def add_caller(self, key_digest: str) -> bool:
        """Add `key_digest` to the API keys whose grants heartbeats request. Return whether it is new."""
        if key_digest in self.caller_key_digests:
            return False
        self.caller_key_digests = dict.fromkeys([*self.caller_key_digests, key_digest][-MAX_CALLERS:])
        self.is_refresh_pending = True
        return True

    def get_relay_time(self) -> float:
        return time.time() + self._clock_skew_seconds

    def report_breaker_transition(self, status: BreakerStatus) -> None:
        """Requires the lock."""
        self.report_buffer.add_breaker_transition(BreakerTransition(*status))
        self.request_heartbeat()

    def report_attempt(
        self, call: InProcessCall, attempt: Attempt, outcome: LocalOutcome, *, is_retry: bool, is_last: bool
    ) -> None:
        """Add `attempt` to the next load report. `is_last` is whether it ended `call`."""
        stats_key = StatsKey(call.key_digest, attempt.capability, call.schema_version, outcome, is_retry, is_last)
        report_buffer, is_ok = self.report_buffer, outcome == "ok"
        with self._lock:
            report_buffer.latencies[stats_key].add_sample(attempt.latency_seconds)
            if report_buffer.has_log_capacity(is_ok) and (not is_ok or is_retry or self._is_sampled(call)):
                report_buffer.add_log_record(self._build_log_record(call, attempt, stats_key))

    def _is_sampled(self, call: InProcessCall) -> bool:
        return is_trace_in_sample(call.request.trace_id, self.snapshot.log_sample_rate if self.snapshot else 0)

    def _build_log_record(self, call: InProcessCall, attempt: Attempt, stats_key: StatsKey) -> CallLogRecord:
        request = call.request
        return CallLogRecord(
            series=stats_key,
            at=self.get_relay_time() - (time.monotonic() - attempt.started_at),
            seconds=attempt.latency_seconds,
            call_id=call.id,
            trace_id=request.trace_id,
            parent_span=request.parent_span,
            span=attempt.span_id,
            hops=request.hops,
            idempotent=call.state.is_idempotent,
            payload_sha256=sha256(memoryview(request.payload)).hexdigest(),
            payload_bytes=len(request.payload),
        )
