"""Formats a soak scenario's results as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.soak.faults import Outage
from benchmarks.soak.invariants import compute_overrun_seconds, has_paused_relay
from benchmarks.soak.load import REQUESTS_PER_SECOND, WRITE_KINDS
from benchmarks.soak.resource_usage import compute_quarter_medians
from benchmarks.soak.runner import SoakResult

MAX_VIOLATIONS_SHOWN = 10


def format_report(result: SoakResult, violations: Mapping[str, list[str]]) -> str:
    heading = f"{result.seconds / 60:.1f} minutes, {len(result.calls):,} requests, {len(result.outages)} outages"
    sections = (
        _format_requests(result),
        _format_duplicates(result),
        _format_outages(result),
        _format_resource_usage(result),
        _format_invariants(violations),
    )
    return "\n\n".join([heading, *map("\n".join, sections)])


def _format_requests(result: SoakResult) -> Iterator[str]:
    yield "| Kind | Requests | Succeeded | Maximum overrun, s | With a paused relay, s | Errors |"
    yield "|---|--:|--:|--:|--:|---|"
    for kind in REQUESTS_PER_SECOND:
        calls, max_overruns = [call for call in result.calls if call.kind == kind], [0.0, 0.0]
        for call in calls:
            is_relay_paused = has_paused_relay(result, call)
            max_overruns[is_relay_paused] = max(max_overruns[is_relay_paused], compute_overrun_seconds(result, call))
        code_counts = Counter(call.code for call in calls)
        success_count, errors = (
            code_counts.pop("ok", 0),
            ", ".join(f"{code} {count}" for code, count in code_counts.most_common()),
        )
        overrun_cells = " | ".join(f"{seconds:.2f}" for seconds in max_overruns)
        yield f"| {kind} | {len(calls):,} | {success_count:,} | {overrun_cells} | {errors} |"


def _format_duplicates(result: SoakResult) -> Iterator[str]:
    execution_counts = Counter((execution.id, execution.subscription) for execution in result.executions)
    duplicate_counts = Counter(bool(subscription) for (_, subscription), count in execution_counts.items() if count > 1)
    yield f"Calls that ran more than once: {duplicate_counts[False]}."
    yield f"Deliveries that were handled more than once: {duplicate_counts[True]}."


def _format_outages(result: SoakResult) -> Iterator[str]:
    """Yield a row per fault. Count only calls that need no database write and were not expected to fail."""
    yield "| Fault | Count | Calls during the fault | Failed | Longest recovery, s |\n|---|--:|--:|--:|--:|"
    outages_by_name: defaultdict[str, list[Outage]] = defaultdict(list)
    for outage in result.outages:
        outages_by_name[outage.name if len(outage.window.faults) == 1 else "two faults together"].append(outage)
    for name, outages in sorted(outages_by_name.items()):
        calls = [
            call
            for call in result.calls
            if call.kind not in WRITE_KINDS and not call.is_expected_to_fail
            if any(outage.started_at < call.started_at < outage.repaired_at for outage in outages)
        ]
        failed_count, max_recovery_seconds = (
            sum(call.code != "ok" for call in calls),
            max(outage.recovered_at - outage.repaired_at for outage in outages),
        )
        yield f"| {name} | {len(outages)} | {len(calls):,} | {failed_count:,} | {max_recovery_seconds:.0f} |"


def _format_resource_usage(result: SoakResult) -> Iterator[str]:
    yield "| Never killed | MB, by quarter | Descriptors, by quarter |\n|---|---|---|"
    for name, samples in result.usage.items():
        megabytes = ", ".join(f"{quarter.megabytes:.1f}" for quarter in compute_quarter_medians(samples))
        descriptors = ", ".join(f"{quarter.descriptor_count:.0f}" for quarter in compute_quarter_medians(samples))
        yield f"| {name} | {megabytes} | {descriptors} |"


def _format_invariants(violations: Mapping[str, list[str]]) -> Iterator[str]:
    for invariant, descriptions in violations.items():
        yield f"- {invariant}: {f'VIOLATED {len(descriptions)} times' if descriptions else 'held'}"
        yield from (f"  - {description}" for description in descriptions[:MAX_VIOLATIONS_SHOWN])
