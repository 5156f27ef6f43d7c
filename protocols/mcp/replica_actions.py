"""Stores MCP replicas and the tools that they list, at registration and after each health check."""

from collections.abc import Collection, Iterable

import msgspec

from agent_reach.wire.types import Registration, RegistrationStatus
from protocols.mcp import actions, approval_queries, grouping
from protocols.mcp.client.discovery import DiscoveredTool
from protocols.mcp.models import Replica, ReplicaTool
from protocols.mcp.quotas import enforce_quotas
from reach_common.errors import Problem
from registry import journal
from registry.actions.endpoints import register_endpoint
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.models import ApiKey, Endpoint

MAX_JOURNALED_TOOL_NAMES = 50


@journal.write_transaction()
def register_replica(
    registration: Registration,
    caller: Caller,
    reported_name: str,
    discovered_tools: dict[str, DiscoveredTool],
    fingerprint: str,
    reviewed_digests: Collection[str] | None = None,
) -> RegistrationStatus:
    """Register an MCP endpoint and store its tools.

    New tools whose digests are in `reviewed_digests` are approved: an operator saw them in a preview. With no
    preview (None), an admin API key approves the tools that the server lists when it is created, and no later ones.
    """
    status = register_endpoint(registration, caller)
    endpoint = Endpoint.objects.get(agent_id=registration.agent_id)
    replica = Replica.objects.filter(endpoint=endpoint).first() or Replica(endpoint=endpoint)
    can_preapprove = caller.is_admin and reviewed_digests is None
    with enforce_quotas(caller):
        previous_server = replica.server
        is_created = grouping.assign_server(replica, reported_name, caller.actor)
        added_rows = _store_tool_list(
            replica, discovered_tools, fingerprint, caller.actor, preapprove=is_created and can_preapprove
        )
        if previous_server not in ("", replica.server):  # its tools may have moved to a server with other replicas
            actions.link_and_journal_tools(replica.server, ReplicaTool.objects.all(), caller.actor)
        if can_preapprove:
            reviewed_digests = [row.digest for row in added_rows if row.is_preapproved]
        reviewed_rows = ReplicaTool.filter_pending().filter(replica=replica, digest__in=reviewed_digests or ())
        actions.approve_new_requests(reviewed_rows, caller.actor)
    unapproved_rows = ReplicaTool.filter_unapproved().filter(replica=replica)
    for name, rejection_reason in unapproved_rows.values_list("name", "refusal"):
        if rejection_reason:
            status.rejected_capabilities[name] = rejection_reason
        elif name not in status.pending_capabilities:
            status.pending_capabilities.append(name)
    return status


@journal.write_transaction()
def update_tool_list(probed_endpoint: Endpoint, discovered_tools: dict[str, DiscoveredTool], fingerprint: str) -> None:
    """Store the tools that a health check read, unless the endpoint has registered again since. Approves nothing."""
    replicas = Replica.objects.filter(endpoint=probed_endpoint, endpoint__registered_at=probed_endpoint.registered_at)
    replica = replicas.first()
    if not replica or replica.endpoint.metadata != probed_endpoint.metadata:
        return
    if not ApiKey.objects.filter(name=probed_endpoint.owner, revoked_at=None).exists():
        return
    role = ApiKey.objects.filter(pk=replica.endpoint.key_id).values_list("role", flat=True).first()
    previous_error = replica.quota_error
    try:
        with enforce_quotas(Caller(probed_endpoint.owner, role or ApiKey.Role.AGENT, Grants())):
            _store_tool_list(replica, discovered_tools, fingerprint, journal.RELAY_ACTOR)
    except Problem as problem:
        # The empty fingerprint makes every later health check retry. Tools that are no longer listed are deleted now.
        Replica.objects.filter(pk=replica.pk).update(quota_error=problem.detail, fingerprint="")
        deleted_count, _ = replica.replica_tools.exclude(remote_name__in=discovered_tools).delete()
        if deleted_count or not previous_error:
            agent_id = probed_endpoint.agent_id
            journal.record_listing_change(agent_id, "tool_list_refused", journal.RELAY_ACTOR, problem.detail)


def _store_tool_list(
    replica: Replica,
    discovered_tools: dict[str, DiscoveredTool],
    fingerprint: str,
    actor: str,
    *,
    preapprove: bool = False,
) -> list[ReplicaTool]:
    """Make the replica's `ReplicaTool` rows match `discovered_tools`, and return the added rows."""
    replica.fingerprint, replica.quota_error = fingerprint, ""
    replica.save()
    imported_tools = approval_queries.get_imported_tools([replica.server])
    rejected_rows = ReplicaTool.objects.filter(replica__server=replica.server).exclude(refusal="")
    rejection_reasons = {
        (remote_name, digest): reason
        for remote_name, digest, reason in rejected_rows.values_list("remote_name", "digest", "refusal")
    }
    removed_rows = {row.remote_name: row for row in replica.replica_tools.defer("definition")}
    added_rows = []
    for remote_name, tool in discovered_tools.items():
        previous_row = removed_rows.get(remote_name)
        unchanged_row = previous_row if previous_row and previous_row.digest == tool.digest else None
        if unchanged_row and (unchanged_row.name == tool.name or (replica.server, remote_name) in imported_tools):
            del removed_rows[remote_name]
            continue
        rejection_reason = tool.validation_error or rejection_reasons.get((remote_name, tool.digest), "")
        new_row = ReplicaTool(
            replica=replica,
            remote_name=remote_name,
            name=tool.name,
            definition=msgspec.json.encode(tool.values).decode(),
            digest=tool.digest,
            hints=tool.hints,
            refusal=rejection_reason,
            tool_id=previous_row.tool_id if previous_row and not rejection_reason else None,
            is_preapproved=preapprove or bool(unchanged_row and unchanged_row.is_preapproved),
        )
        added_rows.append(new_row)
    ReplicaTool.objects.filter(pk__in=[row.pk for row in removed_rows.values()]).delete()
    ReplicaTool.objects.bulk_create(added_rows)
    if actions.link_approved_tools(replica.server, replica.replica_tools.all()) or removed_rows or added_rows:
        changes = {"tools": [_list_journaled_names(removed_rows.values()), _list_journaled_names(added_rows)]}
        journal.record_listing_change(replica.endpoint.agent_id, "tools_listed", actor, changes=changes)
    return added_rows


def _list_journaled_names(rows: Iterable[ReplicaTool]) -> list[str]:
    return sorted(row.name for row in rows)[:MAX_JOURNALED_TOOL_NAMES]
