"""Views for an endpoint's page and the operator actions on it."""

from typing import Any

from asgiref.sync import async_to_sync
from django.contrib import messages
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from console import page_urls
from console.live.snapshot import Snapshot, ViewState
from console.permissions import action_view, page_view
from console.queries import effective_config, impact_analysis, time_series
from console.queries.routing_table import TableFilter
from console.views.weights import build_weight_form
from protocols.mcp.models import ReplicaTool
from registry.actions.endpoints import EndpointUpdate, remove_endpoint, restore_endpoint, update_endpoint
from registry.actions.health import reset_breaker
from registry.admin.base import get_actor
from registry.models import TOOL_PREFIX, Capability, Endpoint, Incident, JournalEntry, Policy, Settings
from routing import health_checks
from routing.models import FailedAttempt, SessionAffinity

MAX_RECENT_ITEMS = 10
MAX_SHOWN_POLICIES = 5
MAX_SHOWN_ROUTES = 200


@page_view
def show_endpoint(request: HttpRequest, agent_id: str) -> HttpResponse:
    if agent_id.startswith(TOOL_PREFIX):
        return redirect(page_urls.get_tool_url(agent_id))
    endpoint = get_object_or_404(Endpoint, agent_id=agent_id)
    snapshot, relay_policy = Snapshot(), Policy.load_relay_wide()
    served_capabilities = (
        Capability.objects.filter(endpoint_capabilities__endpoint=endpoint)
        .select_related("policy", "fallback")
        .distinct()
    )
    context = build_history_context(request, endpoint, snapshot) | {
        "effective_settings": list(effective_config.iter_endpoint_settings(endpoint)),
        "capability_settings": [
            (capability, effective_config.get_capability_settings(capability, relay_policy, snapshot.fleet.settings))
            for capability in served_capabilities[:MAX_SHOWN_POLICIES]
        ],
        "tool_names": ReplicaTool.list_served_pool_names(agent_id),
        "advertised_capabilities": endpoint.advertised_capabilities.select_related("capability"),
        "weight_form": build_weight_form(endpoint),
    }
    return render(request, "console/endpoint.html", context)


def build_history_context(request: HttpRequest, endpoint: Endpoint, snapshot: Snapshot) -> dict[str, Any]:
    """Return the template context shared by the endpoint page and the tool page."""
    agent_id = endpoint.agent_id
    view = ViewState(TableFilter(endpoint=agent_id))
    return {
        "endpoint": endpoint,
        "mcp_server": "",
        "view": view,
        "fragments": snapshot.render_fragments(view),
        "findings": [finding for finding in snapshot.fleet.findings if finding.is_about(agent_id)],
        "span_choices": time_series.SPANS,
        "time_series": time_series.load_for_endpoint(
            agent_id, time_series.choose_span(request.GET.get("span"), endpoint.created_at)
        ),
        "failed_attempts": FailedAttempt.objects.filter(agent_id=agent_id)[:MAX_RECENT_ITEMS],
        "incidents": Incident.objects.filter(agent_id=agent_id)[:MAX_RECENT_ITEMS],
        "journal_entries": JournalEntry.objects.filter(topic="endpoint", subject=agent_id)[:MAX_RECENT_ITEMS],
    }


@page_view
def handle_drain(request: HttpRequest, agent_id: str) -> HttpResponse:
    """Drain the endpoint on POST. A GET shows which callers that would break."""
    endpoint = get_object_or_404(Endpoint, agent_id=agent_id)
    if request.method == "POST":
        update_endpoint(agent_id, EndpointUpdate(drained=True), get_actor(request))
        messages.success(
            request, f"Drained {agent_id}. In-flight calls will finish, and no new calls are routed to it."
        )
        return redirect("endpoint", agent_id)
    return render(request, "console/drain_endpoint.html", _build_impact_context(endpoint))


@page_view
def handle_remove(request: HttpRequest, agent_id: str) -> HttpResponse:
    """Remove the endpoint on POST. A GET shows which callers that would break."""
    endpoint = get_object_or_404(Endpoint, agent_id=agent_id)
    if request.method == "POST":
        remove_endpoint(agent_id, get_actor(request))
        messages.success(request, f"Removed {agent_id}. Registration is blocked until it is restored.")
        return redirect("endpoint", agent_id)
    return render(request, "console/remove_endpoint.html", _build_impact_context(endpoint))


@action_view
def handle_restore(request: HttpRequest, agent_id: str) -> str:
    endpoint = get_object_or_404(Endpoint, agent_id=agent_id)
    restore_endpoint(agent_id, get_actor(request))
    endpoint.refresh_from_db()
    return f"Restored {agent_id}." + ("" if endpoint.registered else " It rejoins when its agent registers again.")


def _build_impact_context(endpoint: Endpoint) -> dict[str, Any]:
    """Return the template context that lists what depends on `endpoint`."""
    routes = impact_analysis.predict_drain_impact(endpoint)
    return {
        "endpoint": endpoint,
        "routes": routes[:MAX_SHOWN_ROUTES],
        "broken_caller_count": len({route.caller for route in routes if route.would_break}),
        "session_count": SessionAffinity.objects.filter(agent_id=endpoint.agent_id).count(),
        "unique_metadata": impact_analysis.find_unique_metadata(endpoint),
    }


@action_view
def handle_resume(request: HttpRequest, agent_id: str) -> str:
    get_object_or_404(Endpoint, agent_id=agent_id)
    update_endpoint(agent_id, EndpointUpdate(drained=False), get_actor(request))
    return f"Resumed {agent_id}."


@action_view
def handle_breaker_reset(request: HttpRequest, agent_id: str) -> str:
    get_object_or_404(Endpoint, agent_id=agent_id)
    reset_breaker(agent_id, get_actor(request))
    return f"Reset the circuit breaker of {agent_id}."


@action_view
def handle_probe(request: HttpRequest, agent_id: str) -> str:
    endpoint, settings = get_object_or_404(Endpoint, agent_id=agent_id, registered=True), Settings.load_current()
    close_old_connections()  # do not hold a pooled database connection during the probe
    if failure := async_to_sync(health_checks.probe_now)(endpoint, settings, get_actor(request)).failure:
        messages.error(request, f"{agent_id} failed its health check: {failure}.")
        return ""
    return f"{agent_id} passed its health check."
