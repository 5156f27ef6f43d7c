"""Summarizes the status of the deployment in one sentence, most severe problem first."""

from typing import NamedTuple

from django.utils.text import capfirst

from console import formatting
from console.models import Finding
from console.queries.fleet_status import FleetStatus
from console.severity import Severity
from registry.models import TOOL_OWNER


class StatusSummary(NamedTuple):
    text: str
    severity: Severity


def summarize_status(fleet: FleetStatus) -> StatusSummary:
    unserved_capabilities = [
        finding.capability for finding in fleet.findings if finding.kind == Finding.Kind.NO_PROVIDER
    ]
    finding_titles = [finding.title for finding in fleet.findings if finding.kind != Finding.Kind.NO_PROVIDER]
    outage_clauses = [
        *_describe_names(unserved_capabilities, "has no healthy provider", "capabilities have no healthy provider"),
        *_describe_names(fleet.down_agent_ids, "is down", "endpoints are down"),
    ]
    system_clauses = [component.summary_text for component in fleet.system_health.components if component.summary_text]
    system_clauses += ["health data is stale"] if fleet.is_stale else []
    pending_tag_count = len({request.tag for request in fleet.capability_requests})
    pending_counts = (("tag", pending_tag_count), ("tool", fleet.pending_tool_count))
    approval_clauses = [
        formatting.format_count(count, f"{noun} is", f"{noun}s are") + " pending approval"
        for noun, count in pending_counts
        if count
    ]

    other_clauses = [*system_clauses, *_describe_finding_count(finding_titles), *approval_clauses]
    if outage_clauses:
        return StatusSummary(_join_clauses(*outage_clauses, *other_clauses), Severity.CRITICAL)
    if system_clauses:
        return StatusSummary(capfirst(_join_clauses(*other_clauses)), Severity.WARNING)
    if finding_titles:
        further_clauses = [*_describe_finding_count(finding_titles[1:], "more "), *approval_clauses]
        return StatusSummary(_join_clauses(finding_titles[0], *further_clauses), Severity.WARNING)
    if not (fleet.agent_ids or fleet.tool_count):
        return StatusSummary("No agents are registered.", Severity.NEUTRAL)
    drained_owners = [endpoint.owner for endpoint in fleet.attention_endpoints.values() if endpoint.drained]
    drained_tool_count = drained_owners.count(TOOL_OWNER)
    healthy_clauses = [
        *_describe_counts(len(fleet.agent_ids), len(drained_owners) - drained_tool_count, "endpoint", "up"),
        *_describe_counts(fleet.tool_count, drained_tool_count, "tool", "ready"),
    ]
    return StatusSummary(f"Healthy: {_join_clauses(*healthy_clauses, *approval_clauses)}", Severity.OK)


def _describe_counts(total_count: int, drained_count: int, noun: str, state: str) -> list[str]:
    clauses = []
    if total_count:
        clauses.append(f"{formatting.format_count(total_count - drained_count, f'{noun} is', f'{noun}s are')} {state}")
    if drained_count:
        clauses.append(f"{formatting.format_count(drained_count, 'is', 'are')} drained")
    return clauses


def _join_clauses(*clauses: str) -> str:
    return f"{formatting.format_list(clauses, max_items=len(clauses))}."


def _describe_finding_count(finding_titles: list[str], qualifier: str = "") -> list[str]:
    count_text = formatting.format_count(len(finding_titles), f"{qualifier}finding is", f"{qualifier}findings are")
    return [f"{count_text} open"] if finding_titles else []


def _describe_names(names: list[str], singular_text: str, plural_text: str) -> list[str]:
    """Return a clause that names a single item or counts several, or no clause if `names` is empty."""
    return [f"{names[0]} {singular_text}" if len(names) == 1 else f"{len(names):,} {plural_text}"] if names else []
