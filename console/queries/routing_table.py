"""The console's routing table: filters endpoints, sorts them worst first, and builds their rows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from django import forms
from django.core.paginator import Paginator
from django.db.models import Q
from django.http import QueryDict
from django.utils.http import urlencode

from console.models import Finding
from console.queries.fleet_status import FleetStatus, StatusBadge
from console.queries.overview_stats import RECENT_MINUTES, SPARKLINE_MINUTES, EndpointStats, OverviewStats
from console.severity import Severity
from protocols.mcp.models import ReplicaTool
from registry.models import TOOL_PREFIX, Endpoint, EndpointCapability, RelayInstance

PAGE_SIZE = 50
MAX_SHOWN_TAGS = 3
MAX_CAPABILITY_LENGTH = len(TOOL_PREFIX) + 64
FLAG_BY_FINDING_KIND = {
    Finding.Kind.LATENCY_DRIFT: "high latency",
    Finding.Kind.FAILED_ATTEMPTS: "high error rate",
    Finding.Kind.THROTTLED: "throttling",
    Finding.Kind.SLOW_TOOL: "too slow",
}


class TableFilterForm(forms.Form):
    q = forms.CharField(required=False, max_length=128)
    capability = forms.CharField(required=False, max_length=MAX_CAPABILITY_LENGTH)
    endpoint = forms.CharField(required=False, max_length=128)
    page = forms.IntegerField(required=False)


@dataclass(frozen=True)
class TableFilter:
    """The query parameters that filter and paginate a table. `q` is the search text."""

    q: str = ""
    capability: str = ""
    endpoint: str = ""
    page: int = 1

    @classmethod
    def from_query(cls, query: QueryDict) -> "TableFilter":
        """Parse `query`, using the default for each missing or invalid parameter."""
        form = TableFilterForm(query)
        form.is_valid()
        return cls(**{name: value for name, value in form.cleaned_data.items() if value})

    def to_query_string(self) -> str:
        return urlencode({name: value for name, value in asdict(self).items() if value})


class EndpointRow(NamedTuple):
    endpoint: Endpoint
    tags: list[tuple[str, str | None]]  # (tag, its capability name if approved)
    hidden_tag_count: int
    flags: list[str]
    health: StatusBadge
    breaker: StatusBadge
    backlog: int
    stats: EndpointStats


def build_table_context(fleet: FleetStatus, stats: OverviewStats, table_filter: TableFilter) -> dict[str, Any]:
    """Return the template context for one page of the routing table."""
    flags: defaultdict[str, set[str]] = defaultdict(set)
    for finding in fleet.findings:
        if flag := FLAG_BY_FINDING_KIND.get(Finding.Kind(finding.kind)):
            flags[finding.agent_id].add(flag)

    def get_sort_key(agent_id: str) -> tuple[int, bool, int, str]:
        """Sort by the order of magnitude of the failure count, not the count, so that rows do not keep reordering."""
        attention_endpoint = fleet.attention_endpoints.get(agent_id)
        has_warning = attention_endpoint and Severity.WARNING in (
            fleet.get_health_badge(attention_endpoint).severity,
            fleet.get_breaker_badge(attention_endpoint).severity,
        )
        failure_count = stats.failure_counts.get(agent_id, 0)
        conditions = (
            attention_endpoint and attention_endpoint.down_reason,
            agent_id in flags,
            has_warning,
            failure_count,
            attention_endpoint,
            True,
        )
        priority = next(priority for priority, is_met in enumerate(conditions) if is_met)
        return priority, agent_id.startswith(TOOL_PREFIX), -len(str(failure_count)), agent_id

    agent_ids = (
        [table_filter.endpoint]
        if table_filter.endpoint
        else sorted(_filter_agent_ids(fleet, table_filter, flags), key=get_sort_key)
    )
    page = Paginator(agent_ids, PAGE_SIZE).get_page(table_filter.page)
    endpoint_by_agent_id = (
        Endpoint.objects.filter(agent_id__in=page.object_list).defer("metadata").in_bulk(field_name="agent_id")
    )
    endpoints = [endpoint_by_agent_id[agent_id] for agent_id in page if agent_id in endpoint_by_agent_id]
    tags: dict[int, list[tuple[str, str | None]]] = {endpoint.pk: [] for endpoint in endpoints}
    advertised_capabilities = EndpointCapability.objects.filter(endpoint__in=tags)
    for pk, tag, capability_name in advertised_capabilities.values_list("endpoint", "tag", "capability__name"):
        tags[pk].append((tag, capability_name))
    backlogs = RelayInstance.sum_backlogs()
    rows = [
        EndpointRow(
            endpoint,
            tags[endpoint.pk][:MAX_SHOWN_TAGS],
            max(0, len(tags[endpoint.pk]) - MAX_SHOWN_TAGS),
            sorted(flags.get(endpoint.agent_id, [])),
            fleet.get_health_badge(endpoint),
            fleet.get_breaker_badge(endpoint),
            backlogs[endpoint.agent_id] + endpoint.backlog,
            endpoint_stats,
        )
        for endpoint, endpoint_stats in zip(endpoints, stats.get_endpoint_stats(endpoints), strict=True)
    ]
    return {
        "rows": rows,
        "page": page,
        "table_filter": table_filter,
        "ticks": stats.day_axis.build_ticks(),
        "recent_minutes": RECENT_MINUTES,
        "sparkline_minutes": SPARKLINE_MINUTES,
    }


def _filter_agent_ids(fleet: FleetStatus, table_filter: TableFilter, flagged_ids: Iterable[str]) -> list[str]:
    if not (table_filter.q or table_filter.capability):
        # Only tools with a problem are listed: tools have their own page, and may outnumber agents 100 to 1.
        return [
            *fleet.agent_ids,
            *(agent_id for agent_id in {*fleet.down_agent_ids, *flagged_ids} if agent_id.startswith(TOOL_PREFIX)),
        ]
    search_text = table_filter.q
    endpoints = Endpoint.objects.filter(registered=True)
    if search_text:
        endpoints |= Endpoint.objects.filter(removed=True)  # so that an operator can find one to restore
        endpoints = endpoints.filter(
            Q(agent_id__icontains=search_text)
            | Q(owner__icontains=search_text)
            | Q(advertised_capabilities__tag__icontains=search_text)
        )
    if table_filter.capability.startswith(TOOL_PREFIX):
        endpoints &= ReplicaTool.filter_serving_endpoints(table_filter.capability.removeprefix(TOOL_PREFIX))
    elif table_filter.capability:
        endpoints = endpoints.filter(advertised_capabilities__capability__name=table_filter.capability)
    return list(endpoints.values_list("agent_id", flat=True).distinct())
