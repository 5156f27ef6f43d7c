"""The admin API for reviewing the tools that MCP servers list."""

from rest_framework.request import Request

from protocols.mcp import actions, approval_queries
from protocols.mcp.models import ReplicaTool
from reach_common.http.pagination import Page, PageQuery
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin
from toolbox.api.tools import ToolResponse, serialize_tool


class ToolRequestsView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request, query: PageQuery) -> Page[approval_queries.ToolRequest]:
        """List the unapproved tools of MCP servers. A request with a `refusal` was rejected or is invalid."""
        tool_requests = approval_queries.group_into_requests(ReplicaTool.filter_unapproved())
        return Page(len(tool_requests), tool_requests[query.offset : query.offset + query.limit])


class ApproveToolView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, name: str, body: actions.ToolApproval) -> ToolResponse:
        """Approve a new or changed tool of an MCP server."""
        return serialize_tool(actions.approve_tool(name, body, self.caller.actor))


class RejectToolView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, name: str, body: actions.ToolRejection) -> None:
        """Reject a new or changed tool of an MCP server."""
        actions.reject_tool(name, body, self.caller.actor)
