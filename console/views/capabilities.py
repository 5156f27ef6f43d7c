"""Views for the capability catalog, a capability's page, and retiring or restoring a version."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from agent_reach.wire.types import Version
from console import formatting, page_urls
from console.live.snapshot import Snapshot, ViewState
from console.permissions import action_view, page_view
from console.queries import effective_config, impact_analysis, time_series
from console.queries.component_health import SystemHealth
from console.queries.providers import count_ready, load_providers
from console.queries.routing_table import TableFilter
from console.severity import Severity
from console.views.listing import get_page, get_search_text
from reach_common import validation
from registry.actions.capabilities import retire_version
from registry.admin.base import get_actor
from registry.models import TOOL_PREFIX, Capability, Policy
from routing.models import FailedAttempt
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, StatsSummary

MAX_RECENT_ITEMS, MAX_SHOWN_ROUTES = 10, 200


class CapabilityRow(NamedTuple):
    capability: Capability
    ready_count: int
    provider_count: int
    severity: Severity
    calls: StatsSummary


class VersionRow(NamedTuple):
    name: str
    has_schemas: bool
    provider_count: int
    callers_text: str
    is_retired: bool


@page_view
def list_capabilities(request: HttpRequest) -> HttpResponse:
    search_text = get_search_text(request)
    page = get_page(request, Capability.objects.filter(name__icontains=search_text))
    names = [capability.name for capability in page]
    pools = load_providers(capability__name__in=names)
    call_summaries = stats_queries.summarize_stats(
        "call", "capability", DAY, period=stats_queries.Period.HOUR, capability__in=names
    )
    is_stale, rows = SystemHealth.load(timezone.now()).is_celery_down, []
    for capability in page:
        pool = pools.get(capability.name, [])
        severity = Severity.from_pool(count_ready(pool), len(pool)) if pool else Severity.NEUTRAL
        if is_stale and severity == Severity.OK:
            severity = Severity.WARNING
        calls = call_summaries.get(capability.name, StatsSummary())
        rows.append(CapabilityRow(capability, count_ready(pool), len(pool), severity, calls))
    context = {"page": page, "rows": rows, "search_text": search_text, "is_stale": is_stale}
    return render(request, "console/capabilities.html", context)


@page_view
def show_capability(request: HttpRequest, name: str) -> HttpResponse:
    if name.startswith(TOOL_PREFIX):
        return redirect(page_urls.get_tool_url(name))
    capability = Capability.objects.select_related("policy", "fallback").filter(name=name).first()
    if capability is None:
        return redirect("capability", get_object_or_404(Capability, aliases__name=name).name)
    view, snapshot = ViewState(TableFilter(capability=name, page=TableFilter.from_query(request.GET).page)), Snapshot()
    span = time_series.choose_span(request.GET.get("span"), capability.created_at)
    context: dict[str, Any] = {
        "capability": capability,
        "view": view,
        "fragments": snapshot.render_fragments(view),
        "findings": [finding for finding in snapshot.fleet.findings if finding.capability == name][:MAX_RECENT_ITEMS],
        "span_choices": time_series.SPANS,
        "time_series": time_series.load_for_capability(
            name, capability.endpoint_capabilities.values("endpoint__agent_id"), span
        ),
        "failed_attempts": FailedAttempt.objects.filter(capability=name)[:MAX_RECENT_ITEMS],
        "effective_settings": effective_config.get_capability_settings(
            capability, Policy.load_relay_wide(), snapshot.fleet.settings
        ),
        "versions": _build_version_rows(capability),
    }
    return render(request, "console/capability.html", context)


@page_view
def retire_capability_version(request: HttpRequest, name: str, version: str) -> HttpResponse:
    """Retire `version` on POST. A GET shows which callers that would break."""
    capability = get_object_or_404(Capability, name=name)
    validation.convert_value(version, Version, path="version")
    if request.method == "POST":
        retire_version(name, version, get_actor(request))
        messages.success(request, f"Retired version {version} of {name}. Calls that request it are rejected.")
        return redirect("capability", name)
    routes = impact_analysis.load_recent_routes(capability=name, version=version)
    context = {
        "capability": capability,
        "version": version,
        "routes": routes[:MAX_SHOWN_ROUTES],
        "broken_caller_count": len(routes),
    }
    return render(request, "console/retire_version.html", context)


@action_view
def restore_capability_version(request: HttpRequest, name: str, version: str) -> str:
    retire_version(name, version, get_actor(request), retired=False)
    return f"Restored version {version} of {name}."


def _build_version_rows(capability: Capability) -> list[VersionRow]:
    versions_with_schemas = set(capability.versions.values_list("version", flat=True))
    pool = load_providers(capability=capability).get(capability.name, [])
    provider_counts = Counter(version for provider in pool for version in provider.versions)
    callers_by_version: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for route in impact_analysis.load_recent_routes(capability=capability.name):
        callers_by_version[route.version][route.caller] = route.call_count
    retired_versions = capability.retired_versions
    versions = {*versions_with_schemas, *provider_counts, *callers_by_version, *retired_versions}
    return [
        VersionRow(
            name,
            name in versions_with_schemas,
            provider_counts[name],
            formatting.format_counts(callers_by_version[name]),
            name in retired_versions,
        )
        for name in sorted((versions | {capability.default_version}) - {""})
    ]
