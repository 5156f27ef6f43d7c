"""Views for the tool list and a tool's page."""

from typing import NamedTuple

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from console.findings import slow_tools
from console.live.snapshot import Snapshot, ViewState
from console.permissions import page_view
from console.queries import effective_config, time_series, tool_arguments
from console.queries.fleet_status import FleetStatus, StatusBadge
from console.queries.providers import Provider, load_tool_providers
from console.queries.routing_table import TableFilter
from console.severity import Severity
from console.views import endpoints
from console.views.listing import get_page, get_search_text
from protocols.mcp.models import ReplicaTool
from protocols.mcp.wire import SERVER_PREFIX
from reach_common.redaction import redact_secrets
from registry.models import TOOL_PREFIX, Endpoint, Policy, Settings
from routing.models import FailedAttempt
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, Kind, Period, StatsSummary
from toolbox.definition import ToolDefinition
from toolbox.models import Credential, Tool


class ToolRow(NamedTuple):
    tool: Tool
    description: str
    auth_type: str
    status: StatusBadge
    slow_evidence: str
    deadline_ms: int
    attempts: StatsSummary
    call_count: int
    success_rate: float | None


@page_view
def list_tools(request: HttpRequest) -> HttpResponse:
    search_text, relay_policy = get_search_text(request), Policy.load_relay_wide()
    fleet = FleetStatus.load(Settings.load_current())
    # Recomputed here, so that the flag does not depend on Celery and remains after its finding is dismissed.
    slow_evidence_by_name = {
        finding.agent_id.removeprefix(TOOL_PREFIX): finding.evidence for finding in slow_tools.iter_findings()
    }
    down_ids = set(fleet.down_agent_ids)
    names = sorted(
        _search_tool_names(search_text),
        key=lambda name: (name not in slow_evidence_by_name, TOOL_PREFIX + name not in down_ids, name.lower()),
    )
    page = get_page(request, names)
    tool_by_name = Tool.objects.filter(name__in=page.object_list).select_related("endpoint").in_bulk(field_name="name")
    agent_ids = [TOOL_PREFIX + name for name in tool_by_name]
    attempt_summaries = stats_queries.summarize_stats(
        "attempt", "capability", DAY, Period.HOUR, capability__in=agent_ids
    )
    pools = load_tool_providers(agent_id__in=agent_ids)
    call_summaries = stats_queries.count_outcomes(
        Kind.CAPABILITY, Period.HOUR, fleet.now - DAY, "capability", capability__in=agent_ids
    )
    auth_types = {name: values["type"] for name, values in Credential.objects.values_list("name", "values")}

    def build_row(tool: Tool) -> ToolRow:
        endpoint = tool.endpoint
        summary = call_summaries[endpoint.agent_id]
        ok_count = summary.outcomes["ok"]
        return ToolRow(
            tool,
            tool.values.get("description", ""),
            auth_types.get(tool.auth, ""),
            _get_status_badge(endpoint, pools.get(endpoint.agent_id, []), fleet),
            slow_evidence_by_name.get(tool.name, ""),
            effective_config.get_default_deadline_ms(tool, relay_policy),
            attempt_summaries.get(endpoint.agent_id, StatsSummary()),
            summary.count,
            ok_count / (ok_count + summary.failed_call_count) if ok_count + summary.failed_call_count else None,
        )

    rows = [build_row(tool_by_name[name]) for name in page if name in tool_by_name]
    return render(
        request, "console/tools.html", {"page": page, "rows": rows, "search_text": search_text, "fleet": fleet}
    )


@page_view
def show_tool(request: HttpRequest, name: str) -> HttpResponse:
    tool = get_object_or_404(Tool.objects.select_related("endpoint"), name=name)
    definition, snapshot = ToolDefinition(tool.values), Snapshot()
    context = endpoints.build_history_context(request, tool.endpoint, snapshot) | {
        "tool": tool,
        "spec": definition.spec,
        # Any user can see this page, and the URL's query may contain a credential.
        "upstream_url": redact_secrets(definition.spec.endpoint),
        "auth_type": Credential.objects.filter(name=tool.auth).values_list("values__type", flat=True).first(),
        "arguments": tool_arguments.list_arguments(definition.input_schema),
        "output_fields": definition.output_fields,
        "effective_settings": effective_config.iter_tool_settings(tool, definition, Policy.load_relay_wide()),
    }
    if server := definition.adapter.server_name:  # an MCP tool's attempts are recorded under its replicas
        capability_name, replica_ids = TOOL_PREFIX + name, ReplicaTool.filter_serving_endpoints(name).values("agent_id")
        view = ViewState(TableFilter(capability=capability_name))
        context |= {
            "mcp_server": server,
            "has_pending_change": ReplicaTool.filter_pending().filter(name=name, replica__server=server).exists(),
            "view": view,
            "fragments": snapshot.render_fragments(view),
            "time_series": time_series.load_for_capability(
                capability_name, replica_ids, time_series.choose_span(request.GET.get("span"), tool.endpoint.created_at)
            ),
            "failed_attempts": FailedAttempt.objects.filter(capability=capability_name)[: endpoints.MAX_RECENT_ITEMS],
        }
    return render(request, "console/tool.html", context)


def _get_status_badge(endpoint: Endpoint, pool: list[Provider], fleet: FleetStatus) -> StatusBadge:
    if endpoint.drained:
        return StatusBadge("drained", Severity.NEUTRAL)
    if not endpoint.url.startswith(SERVER_PREFIX):
        return fleet.get_breaker_badge(endpoint)
    replicas = [provider for provider in pool if provider.agent_id != endpoint.agent_id]
    if not replicas:
        return StatusBadge(
            "no replica", Severity.NEUTRAL, "no MCP server lists this tool, so it is hidden from callers"
        )
    unavailable_reasons = [
        f"{provider.agent_id} {provider.unavailable_reason}" for provider in replicas if provider.unavailable_reason
    ]
    ready_count = len(replicas) - len(unavailable_reasons)
    return StatusBadge(
        f"{ready_count} of {len(replicas)} up",
        Severity.from_pool(ready_count, len(replicas)),
        "; ".join(unavailable_reasons),
    )


def _search_tool_names(search_text: str) -> list[str]:
    if not search_text:
        return list(Tool.objects.values_list("name", flat=True))
    search_term = search_text.casefold().removeprefix(TOOL_PREFIX)
    return [
        tool.name
        for tool in Tool.objects.iterator()
        for values in [{"description": "", "protocol": "http", "auth": ""} | tool.values]
        if any(search_term in values[key].casefold() for key in ("name", "description", "protocol", "auth"))
    ]
