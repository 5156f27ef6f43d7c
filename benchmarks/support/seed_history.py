"""Seeds a relay's database with synthetic history: roll-ups, a call log, failed attempts and incidents.

Run it with the relay's environment variables. Each capability has its own latency and a daily traffic cycle. The first
endpoint's p99 doubles over the last day, and one endpoint in twenty has an incident.
"""

import os
import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from math import cos, pi
from typing import Any

import django
import msgspec

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "reach_project.settings")
django.setup()

from django.db import connection, transaction
from django.utils import timezone

from agent_reach.dispatch.histogram import Histogram
from registry.models import (
    TOOL_OWNER,
    Capability,
    Endpoint,
    EndpointCapability,
    Incident,
    JournalEntry,
)
from routing.models import (
    CallLogEntry,
    FailedAttempt,
)
from routing.observability.stats_queries import (
    DAY,
    HOUR,
    MINUTE,
    floor_time,
)
from routing.observability.stats_store import INSERT_SQL

CALLERS = ("planner", "support-bot")
LOGGED_CALLS_PER_ENDPOINT = 200
NOW = timezone.now()

rng = random.Random(1)
AgentIdsByCapability = dict[str, list[str]]


@cache
def encode_histogram(call_count: int, latency_level: int, variant: int) -> bytes:
    """Return a histogram of `call_count` latencies with a median of 2 ** (latency_level / 8) ms.

    `variant` only varies the cache key.
    """
    median_seconds = 0.001 * 2 ** (latency_level / 8)
    histogram = Histogram.from_latencies(
        median_seconds * rng.lognormvariate(0, 0.4) for _ in range(min(call_count, 2000))
    )
    return msgspec.msgpack.encode(
        {bucket: count * -(-call_count // 2000) for bucket, count in histogram.buckets.items()}
    )


def generate_rollup_rows(
    pools: AgentIdsByCapability, period: str, start: datetime, incident_times: dict[str, datetime]
) -> Iterator[tuple[Any, ...]]:
    """Yield the statistics rows of the `period` that begins at `start`.

    Per-caller minute rows cover only the last hour, because no page reads older ones.
    """
    step = HOUR if period == "hour" else MINUTE
    load_factor = 1 - 0.5 * cos(2 * pi * (start.hour + start.minute / 60 - 3) / 24)
    call_count = 2 * round(15 * load_factor) * (step // MINUTE)
    is_detailed = period == "hour" or NOW - start < HOUR
    timestamp = connection.ops.adapt_datetimefield_value(start)
    for pool_index, (capability, agent_ids) in enumerate(pools.items()):
        normal_level, totals = 56 + 7 * (pool_index % 5) + round(2 * load_factor), {"ok": 0, "upstream_error": 0}
        failover_count = 0

        def build_row(
            kind: str, agent_id: str, caller: str, outcome: str, count: int, latency_level: int
        ) -> tuple[Any, ...]:
            histogram = encode_histogram(count, latency_level, rng.randrange(4))
            return period, timestamp, kind, capability, agent_id, caller, "", outcome, count, histogram  # noqa: B023

        for endpoint_index, agent_id in enumerate(agent_ids):
            latency_level = normal_level + (
                round(8 * max(0, 1 - (NOW - start) / DAY)) if pool_index == endpoint_index == 0 else 0
            )
            is_down = agent_id in incident_times and start <= incident_times[agent_id] < start + step
            failure_count = 6 if is_down else int(rng.random() < 0.0005 * call_count)
            yield build_row("endpoint", agent_id, "", "ok", call_count, latency_level)
            for kind in ("attempt", "call") if is_detailed else ():
                yield from (
                    build_row(kind, agent_id, caller, "ok", call_count // 2, latency_level) for caller in CALLERS
                )
            if failure_count:
                yield build_row("endpoint", agent_id, "", "error", failure_count, normal_level)
                yield build_row("attempt", agent_id, CALLERS[0], "error", failure_count, normal_level)
                failover_count += failure_count - is_down
            totals["ok"] += call_count
            totals["upstream_error"] += is_down
        if failover_count:
            yield build_row("rescue", "", "", "ok", failover_count, normal_level)
        for outcome, count in totals.items():
            if count:
                yield build_row("capability", "", "", outcome, count, normal_level)
                yield from (build_row("route", "", caller, outcome, -(-count // 2), normal_level) for caller in CALLERS)


def store_rollups(pools: AgentIdsByCapability, incident_times: dict[str, datetime]) -> None:
    for period, step, retention in (("hour", HOUR, 30 * DAY), ("minute", MINUTE, 2 * DAY)):
        starts = [floor_time(NOW, step) - step * steps_ago for steps_ago in range(retention // step, -1, -1)]
        for offset in range(0, len(starts), 100):
            with transaction.atomic(), connection.cursor() as cursor:
                for start in starts[offset : offset + 100]:
                    cursor.executemany(INSERT_SQL, list(generate_rollup_rows(pools, period, start, incident_times)))


def store_call_log(capability: str, agent_id: str) -> None:
    calls = []
    for _ in range(LOGGED_CALLS_PER_ENDPOINT):
        is_ok, latency_ms = rng.random() < 0.97, rng.lognormvariate(5, 0.4)
        outcome, reason = ("ok", "") if is_ok else ("error", "returned 500")
        attempt = {
            "agent_id": agent_id,
            "span": rng.randbytes(8).hex(),
            "chosen": "the balancer selected it",
            "start_ms": 0,
        }
        calls.append(
            CallLogEntry(
                at=NOW - DAY * rng.uniform(0, 2),
                trace_id=rng.randbytes(16).hex(),
                caller=rng.choice(CALLERS),
                capability=capability,
                agent_id=agent_id,
                outcome="ok" if is_ok else "upstream_error",
                status=200 if is_ok else 502,
                delivered="yes",
                latency_ms=latency_ms,
                payload_bytes=1000,
                attempts=[attempt | {"outcome": outcome, "reason": reason, "latency_ms": latency_ms}],
                passed_over={},
            )
        )
    CallLogEntry.objects.bulk_create(calls)
    shared_fields = ("at", "agent_id", "capability", "caller", "trace_id")
    failure_values = ({name: getattr(call, name) for name in shared_fields} for call in calls if call.status != 200)
    FailedAttempt.objects.bulk_create(
        FailedAttempt(**values, outcome="error", reason="returned 500") for values in failure_values
    )


def store_incident(capability: str, agent_id: str, started_at: datetime) -> None:
    ended_at, cause, ending = (
        started_at + timedelta(seconds=rng.uniform(60, 900)),
        "5 consecutive failures",
        "the probe call succeeded",
    )
    interval = [started_at.timestamp(), ended_at.timestamp()]
    time_fields = {
        "began_at": started_at,
        "down_since": started_at,
        "ended_at": ended_at,
        "ended_downtime_seconds": interval[1] - interval[0],
    }
    Incident.objects.create(
        agent_id=agent_id,
        capabilities=[capability],
        cause=f"its breaker opened: {cause}",
        ending=ending,
        resolution="recovered",
        ended_intervals=[interval],
        failed_attempts=6,
        failed_calls=1,
        counted_at=NOW,
        **time_fields,
    )
    for timestamp, event, reason in ((started_at, "breaker_open", cause), (ended_at, "breaker_closed", ending)):
        JournalEntry.objects.create(
            at=timestamp, topic="endpoint", subject=agent_id, event=event, actor="relay", reason=reason
        )


def main() -> None:
    pools: AgentIdsByCapability = {}
    for tag, agent_id in (
        EndpointCapability.objects.exclude(capability=None).order_by("id").values_list("tag", "endpoint__agent_id")
    ):
        pools.setdefault(tag, []).append(agent_id)
    pools |= {name: [name] for name in Endpoint.objects.filter(owner=TOOL_OWNER).values_list("agent_id", flat=True)}
    members = [(capability, agent_id) for capability, agent_ids in pools.items() for agent_id in agent_ids]
    incident_times = {agent_id: NOW - HOUR * rng.uniform(1, 20) for _, agent_id in members[4::20]}
    store_rollups(pools, incident_times)
    with transaction.atomic():
        Capability.objects.update(created_at=NOW - 30 * DAY)
        Endpoint.objects.update(created_at=NOW - 30 * DAY)
        JournalEntry.objects.update(at=NOW - 30 * DAY)
        for capability, agent_id in members:
            store_call_log(capability, agent_id)
            if agent_id in incident_times:
                store_incident(capability, agent_id, incident_times[agent_id])


if __name__ == "__main__":
    main()
