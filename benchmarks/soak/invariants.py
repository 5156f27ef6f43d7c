"""The invariants of the soak test. Each check yields a description of every violation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from math import inf

from agent_reach.relay_client import IDLE_TIMEOUT_SECONDS
from benchmarks.soak.event_log import CallRecord
from benchmarks.soak.fixtures import SUBSCRIBERS
from benchmarks.soak.resource_usage import compute_quarter_medians
from benchmarks.soak.runner import SoakResult

TOLERANCE_SECONDS = 1  # for CPU contention; below the client's margin, which would mask a missed deadline
MAX_GROWTH_MEGABYTES, MAX_DESCRIPTOR_GROWTH = 5, 10  # from the second quarter to the last
KINDS_WITHOUT_AGENT = "message", "append"


def find_lost_writes(result: SoakResult) -> Iterator[str]:
    yield from (f"{id} never reached {subscription}" for id, subscription in result.list_unhandled_messages())
    yield from (
        f"{call.id} is not in {call.group}"
        for call in result.list_successful_calls("append")
        if not result.stored_append_counts[call.id]
    )


def find_ordering_violations(result: SoakResult) -> Iterator[str]:
    """Check the order of first executions only: a disconnected consumer may finish a message again later."""
    published_calls = {call.id: call for call in result.list_successful_calls("message")}
    for subscription in SUBSCRIBERS:
        latest_publish_times: defaultdict[str, float] = defaultdict(float)
        for id in dict.fromkeys(
            execution.id for execution in result.executions if execution.subscription == subscription
        ):
            if call := published_calls.get(id):
                if call.started_at < latest_publish_times[call.group]:
                    yield f"{id} reached {subscription} after a later message with its ordering key"
                latest_publish_times[call.group] = max(latest_publish_times[call.group], call.started_at)


def find_duplicate_executions(result: SoakResult) -> Iterator[str]:
    repeatable_ids = {call.id for call in result.calls if call.kind in ("idempotent", "message")}
    execution_counts = (
        Counter(execution.id for execution in result.executions if execution.id not in repeatable_ids)
        + result.stored_append_counts
    )
    yield from (f"{id} ran {count} times" for id, count in execution_counts.items() if count > 1)


def find_incorrect_responses(result: SoakResult) -> Iterator[str]:
    """Check each result, error code and `delivered` value against the agents' log.

    With an Idempotency-Key, `delivered: no` describes one request, so it must be true only if all requests with that
    key report it.
    """
    executions = {(execution.id, execution.execution_id) for execution in result.executions}
    possibly_delivered_ids = {
        call.id for call in result.calls if call.delivered != "no" or call.kind in KINDS_WITHOUT_AGENT
    }
    yield from (
        f"{id} ran, but was reported as not delivered" for id in {id for id, _ in executions} - possibly_delivered_ids
    )
    for call in result.calls:
        if (
            call.code == "ok"
            and call.kind not in KINDS_WITHOUT_AGENT
            and (call.id, call.execution_id) not in executions
        ):
            yield f"{call.id} got the result of another call"
        elif call.code.startswith(("internal_error", "malformed")):
            yield f"{call.id} got {call.code}"


def has_paused_relay(result: SoakResult, call: CallRecord) -> bool:
    return any(
        fault.paused_process in call.relays
        and outage.started_at < (call.ended_at or inf)
        and call.started_at < outage.repaired_at
        for outage in result.outages
        for fault in outage.window.faults
    )


def compute_overrun_seconds(result: SoakResult, call: CallRecord) -> float:
    """Return the seconds by which `call` exceeded its deadline.

    After a stream's first event, it applies to each gap between events.
    """
    if call.ended_at is None or call.responded_at is None:
        return inf
    response_limit, idle_limit = (
        (call.client_timeout_seconds, IDLE_TIMEOUT_SECONDS)
        if has_paused_relay(result, call)
        else (call.deadline_seconds,) * 2
    )
    return max(call.responded_at - call.started_at - response_limit, call.max_idle_seconds - idle_limit)


def find_missed_deadlines(result: SoakResult) -> Iterator[str]:
    for call in result.calls:
        if (overrun_seconds := compute_overrun_seconds(result, call)) > TOLERANCE_SECONDS:
            yield f"{call.id} through {' or '.join(call.relays)} ended {overrun_seconds:.2f} s late, as {call.code}"


def find_memory_leaks(result: SoakResult) -> Iterator[str]:
    for name, samples in result.usage.items():
        _, second_quarter, _, last_quarter = compute_quarter_medians(samples)
        if last_quarter.megabytes - second_quarter.megabytes > MAX_GROWTH_MEGABYTES:
            yield f"{name} grew from {second_quarter.megabytes:.1f} to {last_quarter.megabytes:.1f} MB"


def find_descriptor_leaks(result: SoakResult) -> Iterator[str]:
    for name, samples in result.usage.items():
        _, second_quarter, _, last_quarter = compute_quarter_medians(samples)
        if last_quarter.descriptor_count - second_quarter.descriptor_count > MAX_DESCRIPTOR_GROWTH:
            first_count, last_count = second_quarter.descriptor_count, last_quarter.descriptor_count
            yield f"{name} went from {first_count:.0f} to {last_count:.0f} descriptors"


def find_failed_recoveries(result: SoakResult) -> Iterator[str]:
    yield from (
        f"after {outage.name}, missing: {', '.join(outage.unmet_conditions)}"
        for outage in result.outages
        if outage.unmet_conditions
    )


INVARIANT_CHECKS: dict[str, Callable[[SoakResult], Iterator[str]]] = {
    "No accepted message or append is lost": find_lost_writes,
    "Messages with one ordering key are delivered in order": find_ordering_violations,
    "Nothing runs twice unless it is idempotent": find_duplicate_executions,
    "Every response is correct, and none is an internal error": find_incorrect_responses,
    "No call exceeds its deadline": find_missed_deadlines,
    "Memory does not grow": find_memory_leaks,
    "The descriptor count does not grow": find_descriptor_leaks,
    "Everything recovers with no restart": find_failed_recoveries,
}
