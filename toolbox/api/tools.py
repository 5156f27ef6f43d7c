"""API views that list, search and manage tools."""

import asyncio
from typing import Annotated, Any

from msgspec import Meta, Struct
from rest_framework.request import Request

from reach_common.http.pagination import Page, PageQuery
from reach_common.services import Inject
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin, IsAdminOrReadOnly
from toolbox import actions, listing, search
from toolbox.cache import ToolCache
from toolbox.definition import ToolDefinition
from toolbox.models import Tool
from toolbox.specs import ToolValues


class ToolsQuery(PageQuery, frozen=True):
    q: Annotated[str, Meta(max_length=500)] = ""
    format: listing.ListingFormat = "reach"


class ToolResponse(Struct):
    definition: ToolValues
    set_by_file: bool
    undescribed_fields: list[str]


def serialize_tool(tool: Tool) -> ToolResponse:
    return ToolResponse(tool.values, tool.set_by_file, ToolDefinition(tool.values).undescribed_fields)


class ToolsView(ApiView):
    permission_classes = [IsAdminOrReadOnly]
    tool_cache = Inject(ToolCache)

    async def get(self, request: Request, query: ToolsQuery) -> Page[dict[str, Any]]:
        """List the tools that this API key may use. With `q`, list those that match its keywords, best match first."""

        def build_page() -> Page[dict[str, Any]]:
            tools = self.tool_cache.get_available_tools(self.caller.grants.tools)
            definitions = [tools[name].definition for name in sorted(tools)]
            if query.q.strip():
                term_counts = {definition: definition.search_term_counts for definition in definitions}
                definitions = search.rank_matches(term_counts, query.q)
            page = definitions[query.offset : query.offset + query.limit]
            return Page(len(definitions), [listing.describe_tool(definition, query.format) for definition in page])

        return await asyncio.to_thread(build_page)

    def post(self, request: Request, body: ToolValues) -> ToolResponse:
        """Create a tool, or replace its entire definition."""
        return serialize_tool(actions.define_tool(body, self.caller.actor))


class ToolView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request, name: str) -> ToolResponse:
        """Return a tool's definition."""
        return serialize_tool(actions.get_tool(name))

    def patch(self, request: Request, name: str, body: ToolValues) -> ToolResponse:
        """Update the given keys of a tool's definition. A null value removes the key."""
        return serialize_tool(actions.update_tool(name, body, self.caller.actor))

    def delete(self, request: Request, name: str) -> None:
        """Delete a tool. Calls already in flight run to completion."""
        actions.delete_tools([name], self.caller.actor)
