"""The relay's side of the in-process channel: builds route snapshots for clients, and records their load reports.

In-process calls themselves never pass through the relay.
"""

import time
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple, get_args

import msgspec
from cachetools import FIFOCache

from agent_reach.dispatch.histogram import Histogram
from agent_reach.dispatch.outcome import FAULT_OUTCOMES, Outcome
from agent_reach.dispatch.pool import Host, Pool, PoolMember
from agent_reach.wire.heartbeat import (
    CallerGrants,
    CallLogRecord,
    Heartbeat,
    HistogramReport,
    LoadReport,
    LocalOutcome,
    RouteConfig,
    RouteSnapshot,
)
from agent_reach.wire.types import HTTP_STATUS_BY_CODE, Delivered, Priority
from registry.auth.grants import is_granted
from registry.auth.key_cache import ApiKeyCache, Caller
from registry.config import ChannelSpec
from routing.observability.recorder import CALLER_DISCONNECTED, Recorder
from routing.table import RoutingTable

IN_PROCESS_CHANNEL = "in_process"
HTTP_STATUS_BY_OUTCOME = {"ok": 200, CALLER_DISCONNECTED[0]: CALLER_DISCONNECTED[1], **HTTP_STATUS_BY_CODE}
MAX_TRACKED_REPORT_IDS = 20_000


class ReportedOutcome(NamedTuple):
    """How the relay records a `LocalOutcome`."""

    attempt_outcome: Outcome | None  # None if no handler ran
    call_outcome: str
    delivered: Delivered
    reason: str


REPORTED_OUTCOMES: dict[LocalOutcome, ReportedOutcome] = {
    "ok": ReportedOutcome(Outcome.OK, "ok", "yes", ""),
    "rejected": ReportedOutcome(Outcome.REJECTED, "rejected", "yes", "the handler rejected the payload"),
    "abandoned": ReportedOutcome(Outcome.ABANDONED, "abandoned", "unknown", "the caller cancelled the call"),
    "error": ReportedOutcome(Outcome.ERROR, "upstream_error", "yes", "the handler raised an exception"),
    "invalid_result": ReportedOutcome(Outcome.INVALID_RESULT, "invalid_result", "yes", "the result is invalid"),
    "timeout": ReportedOutcome(Outcome.TIMEOUT, "timeout", "unknown", "no response before the deadline"),
    "hurried": ReportedOutcome(Outcome.ABANDONED, "timeout", "unknown", "the deadline expired"),
    "invalid_payload": ReportedOutcome(None, "invalid_payload", "no", "the payload does not match the schema"),
}


class InProcessHeartbeatHandler:
    """Serves the in-process part of a heartbeat."""

    def __init__(self, table: RoutingTable, api_key_cache: ApiKeyCache, recorder: Recorder) -> None:
        self._table, self._api_key_cache, self._recorder = table, api_key_cache, recorder
        self._recorded_report_ids: FIFOCache[str, None] = FIFOCache(MAX_TRACKED_REPORT_IDS)

    def build_route_snapshot(self, host: Host, heartbeat: Heartbeat) -> RouteSnapshot | None:
        """Return the route snapshot for `host`, or None if it may not be called in-process."""
        endpoint, settings = host.endpoint, self._table.settings
        channel = settings.get_channel("in_process")
        if not (channel and (IN_PROCESS_CHANNEL in endpoint.supported_channels or settings.auto_discover_in_process)):
            return None
        pools = [self._table.pools[name] for name in sorted(host.members) if name in self._table.pools]
        routed_pools = [] if endpoint.drained else pools
        routes = [_build_route_config(pool, host.members[pool.name], channel) for pool in routed_pools]
        routes_digest = sha256(msgspec.json.encode(routes)).hexdigest()
        callers = {
            key_digest: _build_caller_grants(caller, pools, channel, is_drained=endpoint.drained)
            for key_digest in heartbeat.callers
            if (caller := self._api_key_cache.get_by_digest(key_digest))
        }
        return RouteSnapshot(
            routes=None if routes_digest == heartbeat.routes_digest else routes,
            routes_digest=routes_digest,
            channel=channel.name,
            callers=callers,
            weight=endpoint.weight,
            breaker=host.breakers[IN_PROCESS_CHANNEL].status,
            log_sample_rate=self._recorder.sampler.get_sample_rate(),
        )

    def record_load_report(self, host: Host, report: LoadReport) -> None:
        """Add `report` to the statistics and the call log, once per `report.id`.

        Ignore entries for a capability that `host` does not provide, or whose digest matches no API key.
        """
        if report.id in self._recorded_report_ids:
            return
        self._recorded_report_ids[report.id] = None
        entries: list[HistogramReport | CallLogRecord] = [*report.tallies, *report.notes]
        for entry in entries:
            caller = self._api_key_cache.get_by_digest(entry.series.caller)
            if not (caller and entry.series.capability in host.members):
                continue
            if isinstance(entry, HistogramReport):
                self._record_histogram(entry, host, caller.name)
            else:
                self._recorder.enqueue_log_rows(*_build_log_rows(entry, host.agent_id, caller.name))

    def _record_histogram(self, report: HistogramReport, host: Host, caller_name: str) -> None:
        series, histogram = report.series, Histogram(report.buckets)
        outcome, code, _, _ = REPORTED_OUTCOMES[series.ending]
        labels = series.capability, host.agent_id, caller_name
        if outcome:
            self._recorder.merge_histogram(("attempt", *labels, "", outcome), histogram)
        if series.is_last:
            pool, member = self._table.pools[series.capability], host.members[series.capability]
            version = series.version if pool.supports_version(member, series.version) else None
            self._recorder.merge_histogram(("call", *labels, version or "", code), histogram)
        if series.is_retry and outcome is Outcome.OK:
            self._recorder.merge_histogram(("rescue", series.capability, "", "", "", "ok"), histogram)


def _build_caller_grants(caller: Caller, pools: list[Pool], channel: ChannelSpec, *, is_drained: bool) -> CallerGrants:
    authorized = frozenset(pool.name for pool in pools if is_granted(caller.grants.reaches, pool.name, pool.aliases))
    is_limited = bool(caller.max_concurrency or caller.rate_per_second or channel.is_limited)
    return CallerGrants(caller.name, frozenset() if is_drained else authorized, is_limited, authorized)


def _build_route_config(pool: Pool, member: PoolMember, channel: ChannelSpec) -> RouteConfig:
    policy = pool.policy
    versions = sorted(pool.get_member_versions(member))
    enforced_schemas = pool.schemas_by_version if policy.schema_validation == "enforced" else {}
    return RouteConfig(
        capability=pool.name,
        aliases=list(pool.aliases),
        tag=member.tag,
        idempotent=pool.idempotent,
        default_version=pool.default_version,
        versions=versions,
        schemas={
            version: (schemas.payload.source, schemas.result and schemas.result.source)
            for version, schemas in enforced_schemas.items()
            if version in versions
        },
        deadline_ms={priority: pool.get_deadline_ms(priority) for priority in get_args(Priority)},
        base_timeout_ms=round(pool.get_base_timeout_seconds(channel, "normal") * 1000),
        max_attempts=pool.get_max_attempts(channel),
        breaker=policy.circuit_breaker,
        sticky_session=policy.sticky_session,
        is_relayed=any(peer.host.endpoint.primary_channel != IN_PROCESS_CHANNEL for peer in pool.members.values()),
        balancer=policy.balancer,
        retry_backoff=(policy.retry_backoff.base_ms, policy.retry_backoff.multiplier),
    )


def _build_log_rows(
    log_record: CallLogRecord, agent_id: str, caller_name: str
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return the row of the call if the attempt was its last, and the row of the attempt if it failed."""
    series = log_record.series
    outcome, code, delivered, reason = REPORTED_OUTCOMES[series.ending]
    common_fields: dict[str, Any] = {
        "at": datetime.fromtimestamp(min(log_record.at, time.time()), UTC),
        "agent_id": agent_id,
        "capability": series.capability,
        "caller": caller_name,
        "trace_id": log_record.trace_id,
    }
    latency_ms = round(log_record.seconds * 1000, 3)
    attempt = {
        "agent_id": agent_id,
        "span": log_record.span,
        "channel": IN_PROCESS_CHANNEL,
        "outcome": str(outcome),
        "reason": reason,
        "chosen": "it is in the caller's own process",
        "slow": False,
        "delivered": delivered,
    }
    call_row = {
        **common_fields,
        **{
            name: getattr(log_record, name)
            for name in ("call_id", "parent_span", "hops", "payload_sha256", "payload_bytes")
        },
        "schema_version": series.version or "",
        "outcome": code,
        "status": HTTP_STATUS_BY_OUTCOME[code],
        "delivered": delivered,
        "detail": reason and f"In-process call to {agent_id}: {reason}.",
        "in_doubt": code == "timeout" and not log_record.idempotent,
        "latency_ms": latency_ms,
        "attempts": [attempt | {"start_ms": 0, "latency_ms": latency_ms}] if outcome else [],
        "passed_over": {},
    }
    failed_attempt_row = (
        common_fields | {"outcome": str(outcome), "reason": reason} if outcome in FAULT_OUTCOMES else None
    )
    return call_row if series.is_last else None, failed_attempt_row
