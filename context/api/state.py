"""API views for key state: the versioned values that every window includes."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct
from rest_framework.request import Request

from agent_reach.wire.types import StrictStruct
from context import access, key_state
from context.api.base import (
    OwnerPageQuery,
    OwnerQuery,
    TracedView,
    parse_context_ref,
    read_executor,
    validate_name,
    write_executor,
)
from context.models import StateVersion
from reach_common.http.pagination import Page, paginate_queryset
from registry.api.base import ApiView

IfVersion = Annotated[int, Meta(ge=0, le=2**31 - 1, description="The expected version; 0 if not set")]


class SetStateRequest(StrictStruct, frozen=True):
    value: Raw
    if_version: IfVersion | None = None


class DeleteStateQuery(OwnerQuery, frozen=True):
    if_version: IfVersion | None = None


class StateEntry(Struct):
    key: str
    value: Raw
    version: int
    author: str
    at: datetime


def _serialize_state_version(row: StateVersion) -> StateEntry:
    return StateEntry(row.key, Raw(row.text), row.version, row.author, row.at)


class ContextStateView(ApiView):
    async def get(self, request: Request, name: str, query: OwnerPageQuery) -> Page[StateEntry]:
        """List the current key state values."""
        context = await read_executor.run_with_timeout(access.get_context, parse_context_ref(name, query), self.caller)
        return await read_executor.run_with_timeout(
            paginate_queryset, key_state.get_current_values(context).order_by("key"), query, _serialize_state_version
        )


class StateValueView(TracedView):
    async def put(self, request: Request, name: str, key: str, query: OwnerQuery, body: SetStateRequest) -> StateEntry:
        """Set a key state value, which every later window includes. With `if_version`, this is a compare-and-set."""
        with self.trace_operation("lock", name, body):
            row = await write_executor.run_write(
                key_state.set_value,
                parse_context_ref(name, query),
                self.caller,
                validate_name(key, "key"),
                bytes(body.value),
                body.if_version,
                self.table.settings.quotas,
            )
        return _serialize_state_version(row)

    async def get(self, request: Request, name: str, key: str, query: OwnerQuery) -> StateEntry:
        """Get a key state value and its version."""
        context = await read_executor.run_with_timeout(access.get_context, parse_context_ref(name, query), self.caller)
        current_versions = key_state.get_current_values(context).filter(key=validate_name(key, "key"))
        row = await read_executor.run_with_timeout(current_versions.first)
        if row is None:
            raise key_state.build_not_found_error(key)
        return _serialize_state_version(row)

    async def delete(self, request: Request, name: str, key: str, query: DeleteStateQuery) -> None:
        """Remove a key state value from later windows. Its versions are retained."""
        with self.trace_operation("unlock", name, query):
            await write_executor.run_write(
                key_state.delete_value,
                parse_context_ref(name, query),
                self.caller,
                validate_name(key, "key"),
                query.if_version,
            )


class StateVersionsView(ApiView):
    async def get(self, request: Request, name: str, key: str, query: OwnerPageQuery) -> Page[StateEntry]:
        """List the versions of a key state value, newest first."""
        context = await read_executor.run_with_timeout(access.get_context, parse_context_ref(name, query), self.caller)
        versions = key_state.get_versions(context, validate_name(key, "key"))
        return await read_executor.run_with_timeout(paginate_queryset, versions, query, _serialize_state_version)
