"""Views for reviewing the MCP tools that await an operator's approval."""

from difflib import unified_diff
from typing import NamedTuple

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from console import formatting
from console.definition_text import format_tool
from console.permissions import action_view, page_view
from console.views.listing import get_page
from protocols.mcp import actions, approval_queries
from protocols.mcp.approval_queries import ToolRequest
from protocols.mcp.models import Replica, ReplicaTool
from reach_common import validation
from registry.admin.base import get_actor
from toolbox.models import Tool

PAGE_SIZE = 20


class ToolRequestRow(NamedTuple):
    tool_request: ToolRequest
    definition_text: str


@page_view
def list_tool_requests(request: HttpRequest) -> HttpResponse:
    sorted_requests = sorted(
        approval_queries.group_into_requests(ReplicaTool.filter_unapproved()),
        key=lambda tool_request: (bool(tool_request.refusal), tool_request.server),
    )
    server = request.GET.get("q") or None
    matching_requests = [tool_request for tool_request in sorted_requests if server in (None, tool_request.server)]
    page = get_page(request, matching_requests, PAGE_SIZE)
    changed_names = [tool_request.name for tool_request in page if tool_request.kind == "change"]
    tools = Tool.objects.in_bulk(changed_names, field_name="name")
    rows = []
    for tool_request in page:
        approved_tool = tools.get(tool_request.name) if tool_request.kind == "change" else None
        rows.append(ToolRequestRow(tool_request, _format_definition_or_diff(tool_request, approved_tool)))
    over_quota_replicas = (
        Replica.objects.filter(endpoint__registered=True).exclude(quota_error="").select_related("endpoint")
    )
    context = {
        "page": page,
        "rows": rows,
        "search_text": server,
        "over_quota_replicas": over_quota_replicas[:PAGE_SIZE],
    }
    return render(request, "console/tool_requests.html", context)


@action_view
def approve_new_tools(request: HttpRequest, last_id: int) -> str:
    approved_names = actions.approve_new_tools(last_id, get_actor(request), request.GET.get("shown"))
    return f"Approved {formatting.format_list(approved_names)}."


@action_view
def approve_tool(request: HttpRequest, name: str, request_id: int) -> str:
    values = {"id": request_id, "name": request.POST.get("name") or None, "idempotent": "idempotent" in request.POST}
    if request.POST.get("kind") == "change":
        del values["idempotent"]
    approval = validation.convert_value(values, actions.ToolApproval)
    return f"Approved {actions.approve_tool(name, approval, get_actor(request))}."


@action_view
def reject_tool(request: HttpRequest, name: str, request_id: int) -> str:
    values = {"id": request_id, "reason": request.POST.get("reason") or "Rejected by an operator."}
    validation.reject_nul_characters(values)
    actions.reject_tool(name, validation.convert_value(values, actions.ToolRejection), get_actor(request))
    return f"Rejected {name}."


def _format_definition_or_diff(tool_request: ToolRequest, tool: Tool | None) -> str:
    """Return the model-visible definition in `tool_request`, or its diff against the approved `tool`."""
    if tool is None or not tool_request.offered:
        return format_tool(tool_request.offered)
    approved_lines = format_tool(tool.values).splitlines()
    offered_lines = format_tool(tool_request.offered).splitlines()
    return "\n".join(unified_diff(approved_lines, offered_lines, "approved", "offered", lineterm=""))
