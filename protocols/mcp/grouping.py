"""Assignment of MCP endpoints to servers. The replicas of one server share the calls to its tools."""

from typing import Annotated

from agent_reach.wire.types import make_pattern_constraint
from protocols.mcp import approval_queries
from protocols.mcp.models import Replica
from protocols.mcp.wire import SERVER_PREFIX
from reach_common import validation
from toolbox import actions as tool_actions

Grouping = Replica.Grouping
# Excludes "@", so that no explicit name equals the name of a standalone server.
ServerName = Annotated[str, make_pattern_constraint("[A-Za-z0-9._-]+", "a name of letters, digits and . _ -", 100)]


def assign_server(replica: Replica, reported_name: str, actor: str) -> bool:
    """Set and save `replica.server`. Return whether this registration creates the server.

    `reported_name` is the name that the upstream reports. It never groups endpoints: staging and production report
    the same one.
    """
    endpoint, explicit_name = replica.endpoint, replica.endpoint.metadata.get("server")
    if explicit_name is not None:
        server, grouping = f"{endpoint.owner}/{explicit_name}", Grouping.EXPLICIT
        if not _is_joinable(server, explicit_name):
            validation.convert_value(explicit_name, ServerName, path="metadata.server")
    elif _should_keep_server(replica, reported_name):
        server, grouping = replica.server, Grouping(replica.grouping)
    else:
        server = f"{endpoint.owner}/{reported_name.replace('@', '')}@{endpoint.agent_id}"
        grouping = Grouping.STANDALONE

    has_tools = bool(approval_queries.get_imported_tools([server]))
    is_created = not has_tools and not Replica.objects.filter(server=server).exists()
    if replica.pk and server != replica.server:
        if _is_sole_owner(replica) and not has_tools:
            _move_tools(replica.server, server, actor)
            is_created = False
        else:
            replica.replica_tools.all().delete()
            is_created = is_created and grouping == Grouping.EXPLICIT
    replica.server, replica.grouping, replica.reported_name = server, grouping, reported_name
    replica.save()
    return is_created


def _is_joinable(server: str, explicit_name: str) -> bool:
    """Return whether `server` exists and can gain replicas. A name stored by 0.1.0 need not be a valid `ServerName`."""
    replicas = Replica.objects.filter(server=server)
    if "@" in explicit_name:  # the generated name of a standalone server is never joined
        return replicas.exclude(grouping=Grouping.STANDALONE).exists()
    return replicas.exists() or bool(approval_queries.get_imported_tools([server]))


def _should_keep_server(replica: Replica, reported_name: str) -> bool:
    if replica.grouping == Grouping.INFERRED:
        return replica.reported_name == reported_name
    return replica.pk is not None and replica.grouping == Grouping.STANDALONE


def _is_sole_owner(replica: Replica) -> bool:
    """Return whether the server's tools belong to `replica` alone, unlike the last replica of a shared server."""
    peers = Replica.objects.filter(server=replica.server).exclude(pk=replica.pk)
    return replica.grouping == Grouping.STANDALONE and not peers.exists()


def _move_tools(source_server: str, target_server: str, actor: str) -> None:
    """Rename a standalone server, so that it keeps its tools and their settings when it gets an explicit name."""
    moved_definitions = {
        tool.name: tool_actions.parse_definition(tool.values | {"endpoint": SERVER_PREFIX + target_server})
        for tool in approval_queries.get_imported_tools([source_server]).values()
        if not tool.set_by_file
    }
    tool_actions.save_tools(moved_definitions, actor)
