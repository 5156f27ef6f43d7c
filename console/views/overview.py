"""Views for the overview page, the lists that it links to, and its buttons."""

from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from console import actions
from console.live.snapshot import Snapshot, ViewState, parse_new_since
from console.permissions import Permissions, action_view, page_view
from console.queries.fleet_status import FleetStatus
from console.queries.routing_table import TableFilter
from console.queries.status_summary import summarize_status
from console.views.listing import get_page
from reach_common.errors import Problem
from registry import journal
from registry.actions.capability_requests import ApproveRequest, approve_request
from registry.admin.base import get_actor
from registry.models import CapabilityRequest, Incident, Settings


@page_view
def show_overview(request: HttpRequest) -> HttpResponse:
    if request.method == "HEAD":  # an open page checking that its session is valid does not count as a visit
        return HttpResponse()
    assert isinstance(request.user, User)
    # Filtering an open page is not a new visit, however long the page has been open.
    new_since = parse_new_since(request.headers.get("X-New-Since", "")) or actions.record_visit(request.user)
    view = ViewState(TableFilter.from_query(request.GET), Permissions.from_user(request.user), new_since)
    snapshot = Snapshot()
    template = "console/partials/live_table.html" if getattr(request, "htmx", None) else "console/overview.html"
    context = {
        "view": view,
        "fragments": snapshot.render_fragments(view),
        "status_summary": summarize_status(snapshot.fleet),
    }
    return render(request, template, context)


@page_view
def list_findings(request: HttpRequest) -> HttpResponse:
    page = get_page(request, FleetStatus.load(Settings.load_current()).findings)
    return render(request, "console/findings.html", {"page": page})


@page_view
def list_incidents(request: HttpRequest) -> HttpResponse:
    page = get_page(request, Incident.objects.defer("ended_intervals"))
    return render(request, "console/incidents.html", {"page": page})


@require_POST
@login_required
def mark_activity_seen(request: HttpRequest) -> HttpResponse:
    assert isinstance(request.user, User)
    actions.mark_all_seen(request.user)
    return redirect("overview")


@action_view
def dismiss_finding(request: HttpRequest, finding_id: int, last_row_id: int) -> str:
    actions.dismiss_finding(finding_id, last_row_id, get_actor(request))
    return ""


@action_view
def approve_capability_request(request: HttpRequest, request_id: int) -> str:
    with journal.write_transaction():
        pending_requests = CapabilityRequest.objects.filter(status=CapabilityRequest.Status.PENDING)
        capability_request = pending_requests.filter(pk=request_id).first()
        if capability_request is None:
            raise Problem("not_found", f"Capability request {request_id} is no longer pending.")
        tag, owner = capability_request.tag, capability_request.owner
        capability = approve_request(tag, ApproveRequest([owner]), get_actor(request))
    return f"Approved {tag} for {owner}. Its calls are {'' if capability.idempotent else 'not '}idempotent."
