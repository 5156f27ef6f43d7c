"""Operators' approvals and rejections of the tools that MCP servers list.

A replica starts to serve a tool when it lists exactly the definition that was approved for its server. If it later
changes the definition, it keeps serving, and callers see only the approved definition until the change is approved.
"""

from typing import Annotated, Any

import msgspec
from django.db.models import QuerySet
from msgspec import UNSET, Meta, UnsetType

from agent_reach.wire.types import StrictStruct
from protocols.mcp import approval_queries
from protocols.mcp.approval_queries import ToolRequest
from protocols.mcp.models import Replica, ReplicaTool
from protocols.mcp.wire import SERVER_PREFIX
from reach_common.errors import Problem, ValidationError
from registry import journal
from registry.journal import Topic
from toolbox import actions as tool_actions
from toolbox.models import Tool
from toolbox.specs import ToolName

ToolRequestId = Annotated[int, Meta(ge=1, le=2**62)]
SUPERSEDED_REASON = "Superseded: another definition of this tool was approved."


class ToolApproval(StrictStruct, frozen=True):
    """`id` selects the request, and is optional if the tool has only one. `name` renames a new tool."""

    id: ToolRequestId | None = None
    name: ToolName | None = None
    idempotent: bool | UnsetType = UNSET


class ToolRejection(StrictStruct, frozen=True):
    reason: Annotated[str, Meta(min_length=1, max_length=2000)]
    id: ToolRequestId | None = None


def close_tool_requests(name: str, actor: str, **_: object) -> None:
    """Handle `last_api_key_revoked`: delete the pending tool requests of the API key name `name`."""
    pending_rows = ReplicaTool.objects.filter(ReplicaTool.IS_UNAPPROVED, refusal="", replica__endpoint__owner=name)
    reason = f"the last API key named {name} was revoked"
    for agent_id in sorted(set(pending_rows.values_list("replica__endpoint__agent_id", flat=True))):
        journal.record_entry(Topic.ENDPOINT, agent_id, "tool_requests_closed", actor, reason)
    pending_rows.delete()


@journal.write_transaction()
def approve_tool(name: str, approval: ToolApproval, actor: str) -> Tool:
    """Approve the request for the tool `name`, and return the created or updated tool."""
    has_request = approval.id or approval.name or _list_pending_requests(name)
    if not has_request and ReplicaTool.objects.filter(tool__name=name).exists():
        return tool_actions.get_tool(name)  # already approved: repeating the request succeeds
    request = _resolve_request(name, approval.id)
    if request.kind == "change" and approval.name not in (None, name):
        raise ValidationError("name", f"cannot be changed by approving a change. Delete the tool {name} first.")
    name = approval.name or name
    if request.kind != "change" and Tool.objects.filter(name=name).exists():
        raise ValidationError("name", f"a tool named {name} already exists. Choose another name, or delete that tool.")
    overrides = {} if approval.idempotent is UNSET else {"idempotent": approval.idempotent}
    _approve_requests([msgspec.structs.replace(request, name=name)], overrides, actor)
    return tool_actions.get_tool(name)


@journal.write_transaction()
def approve_new_tools(last_id: int, actor: str, shown_digest: str | None = None) -> list[str]:
    """Approve the new tools of one server, up to and including the `ReplicaTool` with the id `last_id`.

    `shown_digest` is the `PendingToolSummary.digest` that the operator saw. A replica that registers again restores its
    older requests, which `last_id` alone would include.
    """
    server = Replica.objects.filter(replica_tools=last_id).values("server")
    replica_tools = ReplicaTool.filter_pending().filter(replica__server__in=server, pk__lte=last_id)
    new_requests = _select_new_requests(replica_tools)
    if not new_requests:
        raise Problem("not_found", "These tool requests are no longer pending.")
    if shown_digest and shown_digest != approval_queries.hash_ids(replica_tools.values_list("pk", flat=True)):
        raise Problem("invalid_request", "The tool requests changed after the page loaded. Nothing was approved.")
    _approve_requests(new_requests, {}, actor)
    return [request.name for request in new_requests]


@journal.write_transaction()
def reject_tool(name: str, rejection: ToolRejection, actor: str) -> None:
    """Reject the request for the tool `name`. A replica whose change is rejected gets no more calls to that tool."""
    request = _resolve_request(name, rejection.id)
    row = ReplicaTool.objects.get(pk=request.id)
    matching_rows = ReplicaTool.objects.filter(
        replica__server=request.server, remote_name=row.remote_name, digest=row.digest
    )
    matching_rows.update(refusal=rejection.reason, tool=None)
    for agent_id in request.replicas:
        journal.record_entry(Topic.ENDPOINT, agent_id, "tool_rejected", actor, f"{name}: {rejection.reason}")


def approve_new_requests(replica_tools: QuerySet[ReplicaTool], actor: str) -> None:
    """Approve those of `replica_tools` that neither change a tool nor clash with a name. They must share a server."""
    _approve_requests(_select_new_requests(replica_tools), {}, actor)


def _select_new_requests(replica_tools: QuerySet[ReplicaTool]) -> list[ToolRequest]:
    """Return the oldest `new` request for each tool. Replicas can list one tool under different prefixes."""
    by_remote_name: dict[str, ToolRequest] = {}
    for request in approval_queries.group_into_requests(replica_tools):
        if request.kind == "new":
            by_remote_name.setdefault(request.offered["tool"], request)
    return list(by_remote_name.values())


def _list_pending_requests(name: str) -> list[ToolRequest]:
    return approval_queries.group_into_requests(ReplicaTool.filter_pending().filter(name=name))


def _resolve_request(name: str, request_id: int | None) -> ToolRequest:
    """Return the request with `request_id`, even a rejected one, or else the only pending request for `name`."""
    if request_id:
        valid_rows = ReplicaTool.filter_unapproved().filter(name=name).exclude(digest="")
        tool_requests = approval_queries.group_into_requests(valid_rows)
        candidates = [request for request in tool_requests if request.id == request_id]
    else:
        candidates = _list_pending_requests(name)
    if not candidates:
        detail = f"No matching request for the tool {name[:100]}. It may have been approved, rejected or replaced."
        raise Problem("not_found", detail)
    if len(candidates) > 1:
        candidate_summary = ", ".join(f"{request.id} ({request.server})" for request in candidates[:10])
        raise ValidationError("id", f"is required, because several tool requests have this name: {candidate_summary}.")
    return candidates[0]


def _approve_requests(tool_requests: list[ToolRequest], overrides: dict[str, Any], actor: str) -> None:
    """Create or update the tools for `tool_requests`, which share a server. An update keeps the operator's settings."""
    if not tool_requests:
        return
    server, rows = tool_requests[0].server, ReplicaTool.objects.in_bulk([request.id for request in tool_requests])
    imported_tools, definitions = approval_queries.get_imported_tools([server]), {}
    for request in tool_requests:
        row = rows[request.id]
        base_values = {"name": request.name, "protocol": "mcp", "endpoint": SERVER_PREFIX + server}
        if tool := imported_tools.get((server, row.remote_name)):
            base_values = tool.values
            ReplicaTool.objects.filter(tool=tool, matches_approved=True).update(refusal=SUPERSEDED_REASON)
            ReplicaTool.objects.filter(tool=tool).update(tool=None)
        values = base_values | request.offered | {"digest": row.digest} | overrides
        definitions[request.name] = tool_actions.parse_definition(values)
    tool_actions.save_tools(definitions, actor)
    replica_tools = ReplicaTool.objects.filter(replica__server=server)
    replica_tools.filter(digest__in=[row.digest for row in rows.values()]).update(refusal="")
    remote_names = [row.remote_name for row in rows.values()]
    link_and_journal_tools(server, replica_tools.filter(remote_name__in=remote_names), actor)


def link_and_journal_tools(server: str, replica_tools: QuerySet[ReplicaTool], actor: str) -> None:
    for agent_id in link_approved_tools(server, replica_tools):
        journal.record_entry(Topic.ENDPOINT, agent_id, "tools_reviewed", actor)


def link_approved_tools(server: str, replica_tools: QuerySet[ReplicaTool]) -> set[str]:
    """Link each of the `replica_tools` of `server` to the tool that has its digest. Return the affected agent ids."""
    approved_tools = {
        remote_name: (tool, tool.values.get("digest"))
        for (_, remote_name), tool in approval_queries.get_imported_tools([server]).items()
    }
    changed_rows = []
    for row in replica_tools.filter(replica__server=server).select_related("replica__endpoint").defer("definition"):
        tool, digest = approved_tools.get(row.remote_name, (None, None))
        previous_state = row.name, row.tool_id, row.matches_approved
        row.matches_approved = row.digest == digest and not row.refusal
        if tool:
            row.name, row.is_preapproved = tool.name, False
            if row.matches_approved:
                row.tool = tool
        if previous_state != (row.name, row.tool_id, row.matches_approved):
            changed_rows.append(row)
    changed_fields = ["name", "tool", "matches_approved", "is_preapproved"]
    ReplicaTool.objects.bulk_update(changed_rows, changed_fields, batch_size=100)
    return {row.replica.endpoint.agent_id for row in changed_rows}
