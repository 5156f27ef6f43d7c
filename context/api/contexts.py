"""API views that list, configure, share and delete contexts."""

from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from rest_framework.request import Request

from agent_reach.wire.types import Name, StrictStruct
from context import access, actions
from context.api.base import OwnerQuery, parse_context_ref, read_executor, write_executor
from context.models import Context
from context.window.retention_rules import RetentionRules
from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from reach_common.services import Inject
from registry.api.base import ApiView
from routing.table import RoutingTable


class ContextSharing(StrictStruct, frozen=True):
    keys: Annotated[list[Name], Meta(max_length=500)]


class ContextEntry(Struct):
    id: str
    owner: str
    length: int
    tokens: int
    created_at: datetime
    used_at: datetime


class ContextResponse(ContextEntry):
    shared_with: list[str]
    rules: RetentionRules


def _serialize_context(context: Context) -> ContextEntry:
    return ContextEntry(
        str(context), context.owner, context.length, context.tokens, context.created_at, context.used_at
    )


class ContextsView(ApiView):
    async def get(self, request: Request, query: PageQuery) -> Page[ContextEntry]:
        """List the contexts that this API key owns. An admin API key lists all contexts, but cannot read them."""
        contexts = Context.objects.filter(name__isnull=False).order_by("name", "owner")
        if not self.caller.is_admin:
            contexts = contexts.filter(owner=self.caller.name)
        return await read_executor.run_with_timeout(paginate_queryset, contexts, query, _serialize_context)


class ContextView(ApiView):
    async def get(self, request: Request, name: str, query: OwnerQuery) -> ContextResponse:
        """Get a context's metadata, rules and recipients."""
        context = await read_executor.run_with_timeout(access.get_context, parse_context_ref(name, query), self.caller)
        rules = msgspec.convert(context.rules, RetentionRules)
        return ContextResponse(
            **msgspec.structs.asdict(_serialize_context(context)), shared_with=context.shared_with, rules=rules
        )

    async def delete(self, request: Request, name: str, query: OwnerQuery) -> None:
        """Delete a context and its history. Requires the owner's API key or an admin API key."""
        await write_executor.run_write(actions.delete_context, parse_context_ref(name, query), self.caller)


class ContextRulesView(ApiView):
    table = Inject(RoutingTable)

    async def put(self, request: Request, name: str, query: OwnerQuery, body: RetentionRules) -> RetentionRules:
        """Replace the `keep` and `drop_first` rules. They apply to the whole history."""
        ref, limits = parse_context_ref(name, query), self.table.settings.quotas
        await write_executor.run_write(actions.set_rules, ref, self.caller, body, limits)
        return body


class ContextSharingView(ApiView):
    table = Inject(RoutingTable)

    async def put(self, request: Request, name: str, query: OwnerQuery, body: ContextSharing) -> ContextSharing:
        """Replace the names of the other API keys that may read, append and set key state."""
        ref, limits = parse_context_ref(name, query), self.table.settings.quotas
        recipient_names = await write_executor.run_write(actions.share_context, ref, self.caller, body.keys, limits)
        return ContextSharing(recipient_names)
