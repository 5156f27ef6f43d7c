"""Queries for the unapproved tools of MCP servers, grouped into requests for an operator to review."""

from collections.abc import Iterable
from datetime import datetime
from hashlib import sha256
from typing import Any, Literal

from django.db.models import Exists, OuterRef, QuerySet
from msgspec import Struct
from msgspec.structs import replace

from protocols.mcp.models import ReplicaTool
from protocols.mcp.wire import SERVER_PREFIX
from registry.actions.endpoint_capabilities import load_capabilities_by_name
from registry.models import Capability
from toolbox.models import Tool

ToolRequestKind = Literal["new", "change", "clash"]


class ToolRequest(Struct):
    """One unapproved tool definition, with all the replicas that list it.

    `kind` is `clash` if a tool or capability already has its name.
    """

    id: int
    name: str
    server: str
    kind: ToolRequestKind
    replicas: list[str]
    offered: dict[str, Any]
    hints: str
    asked_at: datetime
    refusal: str


class PendingToolSummary(Struct):
    """One server's pending requests. `are_all_new` is true if none has a name that is already in use."""

    server: str
    asked_at: datetime
    names: list[str] = []
    replica_tool_ids: list[int] = []  # ascending
    are_all_new: bool = True

    @property
    def last_id(self) -> int:
        return self.replica_tool_ids[-1]

    @property
    def digest(self) -> str:
        return hash_ids(self.replica_tool_ids)


def hash_ids(replica_tool_ids: Iterable[int]) -> str:
    return sha256(repr(sorted(replica_tool_ids)).encode()).hexdigest()[:16]


def summarize_pending_tools() -> list[PendingToolSummary]:
    """Return one summary per server. The console polls this, so it uses one query and loads no definitions."""
    tool_exists = Exists(Tool.objects.filter(name=OuterRef("name")))
    capability_exists = Exists(Capability.objects.filter(name=OuterRef("name")))
    rows = ReplicaTool.filter_pending().annotate(is_taken=tool_exists | capability_exists)
    summaries: dict[str, PendingToolSummary] = {}
    columns = rows.values_list("pk", "replica__server", "name", "asked_at", "is_taken")
    for pk, server, name, asked_at, is_taken in columns:
        summary = summaries.setdefault(server, PendingToolSummary(server, asked_at))
        summary.names.append(name)
        summary.replica_tool_ids.append(pk)
        summary.are_all_new = summary.are_all_new and not is_taken
    return [replace(summary, names=sorted(set(summary.names))) for summary in summaries.values()]


def get_imported_tools(servers: Iterable[str]) -> dict[tuple[str, str], Tool]:
    """Return the tools imported from `servers`, keyed by (server, name on that server)."""
    server_urls = [SERVER_PREFIX + server for server in servers]
    imported_tools = {}
    for tool in Tool.objects.filter(endpoint__url__in=server_urls, endpoint__protocol="mcp"):
        values = tool.values
        imported_tools[values["endpoint"].removeprefix(SERVER_PREFIX), values.get("tool", tool.name)] = tool
    return imported_tools


def group_into_requests(replica_tools: QuerySet[ReplicaTool]) -> list[ToolRequest]:
    """Return one request per distinct (server, remote name, digest) in `replica_tools`, oldest first."""
    rows = list(replica_tools.select_related("replica__endpoint"))
    if not rows:
        return []
    names, imported_tools = {row.name for row in rows}, get_imported_tools({row.replica.server for row in rows})
    used_names = {
        *Tool.objects.filter(name__in=names).values_list("name", flat=True),
        *load_capabilities_by_name(names),
    }
    requests_by_key: dict[tuple[str, str, str], ToolRequest] = {}
    for row in rows:
        key = server, remote_name, _ = row.replica.server, row.remote_name, row.digest
        if key not in requests_by_key:
            kind: ToolRequestKind = "clash" if row.name in used_names else "new"
            if (server, remote_name) in imported_tools:
                kind = "change"
            requests_by_key[key] = ToolRequest(
                row.pk, row.name, server, kind, [], row.values, row.hints, row.asked_at, row.refusal
            )
            if not row.refusal:
                used_names.add(row.name)
        requests_by_key[key].replicas.append(row.replica.endpoint.agent_id)
    return list(requests_by_key.values())
