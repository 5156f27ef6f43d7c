"""Keeps the pool of each imported tool in sync with the replicas that serve it."""

from collections import defaultdict
from collections.abc import Callable

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.pool import PoolMember
from protocols.mcp.models import ReplicaTool
from registry.journal import Topic
from registry.models import TOOL_PREFIX
from registry.replication.follower import ChangedSubjects
from routing.table import RoutingTable
from toolbox.cache import ToolCache


class ToolPoolSync:
    def __init__(self, table: RoutingTable, tool_cache: ToolCache) -> None:
        self._table, self._tool_cache = table, tool_cache
        self._tools_by_agent_id: dict[str, list[tuple[str, str]]] = {}  # values are (server, tool name)
        self._members: dict[tuple[str, str], PoolMember] = {}  # reused, to keep their runtime statistics
        self._breaker_statuses: dict[str, BreakerStatus] = {}

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        is_full_reload = changed_subjects is None or bool(changed_subjects[Topic.TOOL] or changed_subjects[Topic.KEY])
        agent_ids = set() if changed_subjects is None else changed_subjects[Topic.ENDPOINT]
        if not (is_full_reload or agent_ids):
            return lambda: None
        rows = ReplicaTool.filter_active().exclude(tool=None)
        rows = rows if is_full_reload else rows.filter(replica__endpoint__agent_id__in=agent_ids)
        loaded_tools: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for agent_id, server, name in rows.values_list("replica__endpoint__agent_id", "replica__server", "tool__name"):
            loaded_tools[agent_id].append((server, name))

        def apply_changes() -> None:
            affects_pools = any(
                agent_id in self._tools_by_agent_id or agent_id.startswith(TOOL_PREFIX) for agent_id in agent_ids
            )
            if not (is_full_reload or loaded_tools or affects_pools):
                return
            for agent_id in list(self._tools_by_agent_id) if is_full_reload else agent_ids:
                self._tools_by_agent_id.pop(agent_id, None)
            self._tools_by_agent_id.update(loaded_tools)
            self._rebuild_pools()

        return apply_changes

    def _rebuild_pools(self) -> None:
        members_by_tool = self._rebuild_members()
        for name, tool in self._tool_cache.tools.items():
            if not (server := tool.definition.adapter.server_name):
                continue
            if tool.member.host.unavailable_reason:  # callers are then told that the tool itself is drained
                tool.pool.members = {tool.member.host.agent_id: tool.member}
            else:
                tool.pool.members = members_by_tool[server, name]

    def _rebuild_members(self) -> defaultdict[tuple[str, str], dict[str, PoolMember]]:
        """Return the members of each (server, tool name), by agent_id."""
        members_by_tool: defaultdict[tuple[str, str], dict[str, PoolMember]] = defaultdict(dict)
        members, breaker_statuses = {}, {}
        for agent_id, served_tools in self._tools_by_agent_id.items():
            host = self._table.hosts.get(agent_id)
            if host is None:  # the routing table lags these rows until the next poll
                continue
            status = breaker_statuses[agent_id] = host.endpoint.breaker_statuses["http"]
            has_breaker_closed = status.state == "closed" and status != self._breaker_statuses.get(agent_id, status)
            for server, name in served_tools:
                tool = self._tool_cache.tools.get(name)
                if tool is None:  # so does the tool cache, and a change to a tool causes a full reload
                    continue
                member = self._members.get((agent_id, name))
                if member is None or member.host is not host:
                    member = PoolMember(host, {"http": tool.transport}, needs_slow_start=tool.pool.has_served_calls)
                if has_breaker_closed:
                    member.outlier_detector.reset_score()
                member.weight = host.endpoint.weight
                members[agent_id, name] = members_by_tool[server, name][agent_id] = member
        self._members, self._breaker_statuses = members, breaker_statuses
        return members_by_tool
