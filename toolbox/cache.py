"""A relay's in-memory cache of tools. Each tool is a pool in the routing table."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.dispatch.pool import ChannelConfig, Pool, PoolMember, Transport
from agent_reach.wire import policy
from reach_common.errors import Problem, find_similar_names
from registry import config
from registry.auth.grants import is_granted
from registry.journal import Topic
from registry.models import TOOL_PREFIX, Policy
from registry.replication.follower import ChangedSubjects
from routing.call import Call
from routing.table import RoutingTable
from toolbox.argument_validation import parse_arguments
from toolbox.definition import ToolDefinition
from toolbox.models import Tool

TOOL_CHANNEL = ChannelConfig("tool", "tools")
REPLICA_CHANNEL = ChannelConfig("http", "tools")
CLOSE_DELAY_SECONDS = 1  # after the last deadline, for the attempts that it cancels to end


class ToolRoute:
    """A tool's definition and its pool. It is also the pool's request validator."""

    member: PoolMember  # the tool's own endpoint; for an MCP tool, the server's replicas replace it in the pool

    def __init__(self, definition: ToolDefinition, default_policy: dict[str, Any], transport: Transport) -> None:
        spec = definition.spec
        overrides = config.flatten_mapping(spec.policy) | definition.adapter.fixed_policy
        policy_values = default_policy | overrides | {"sticky_session": False}  # tool calls have no session
        self.definition = definition
        self.transport = transport  # of every member of `pool`
        self.channel = REPLICA_CHANNEL if definition.adapter.server_name else TOOL_CHANNEL
        self.pool = Pool(
            TOOL_PREFIX + spec.name,
            idempotent=definition.idempotent,
            policy=msgspec.convert(config.unflatten_mapping(policy_values), policy.Policy, strict=False),
            overrides=frozenset(overrides),
            fallback=spec.fallback and TOOL_PREFIX + spec.fallback,
            validator=self,
        )

    def check_grant(self, call: Call) -> None:
        if not is_granted(call.caller.grants.tools, name := self.definition.spec.name):
            detail = f"This API key has no grant for the tool {name}. Ask an operator to add it to its `tools`."
            raise Problem("forbidden", detail)

    def validate_request(self, call: Call) -> None:
        """Validate the call's arguments, and store the adapter's request in `call.prepared_request`."""
        definition = self.definition
        definition.in_use_until = max(definition.in_use_until, call.deadline)
        arguments = parse_arguments(call.payload, definition.input_validator)
        call.prepared_request = PreparedToolRequest(self, definition.adapter.prepare_request(arguments))


class PreparedToolRequest(NamedTuple):
    """The tool that a call was validated against, and the request that its adapter built."""

    tool: ToolRoute
    request: Any


class ToolCache:
    """Tools by name, kept current by the journal follower."""

    def __init__(self, table: RoutingTable, transport: Transport) -> None:
        self._table, self._transport = table, transport
        self._retired_definitions: set[ToolDefinition] = set()  # replaced or deleted, and not closed yet
        self._close_tasks = BackgroundTasks()
        self.tools: dict[str, ToolRoute] = {}

    def get_tool(self, name: str, grant_patterns: tuple[str, ...]) -> ToolRoute:
        """Return the tool named `name`, or raise a `not_found` problem.

        The problem suggests only names that match `grant_patterns`.
        """
        if tool := self.tools.get(name):
            return tool
        granted_names = (tool_name for tool_name in self.tools if is_granted(grant_patterns, tool_name))
        suggestions = find_similar_names(name[:100], granted_names)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "GET /api/tools lists the available tools."
        raise Problem("not_found", f"Tool {name[:100]} does not exist. {hint}", suggestions=suggestions)

    def get_available_tools(self, grant_patterns: tuple[str, ...]) -> dict[str, ToolRoute]:
        """Return the tools that match `grant_patterns`, except those that their MCP server no longer provides."""
        tools = self.tools.copy()  # this can run in a thread, while the event loop changes the cache
        return {name: tool for name, tool in tools.items() if tool.pool.members and is_granted(grant_patterns, name)}

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        """Read the changed rows, or all rows if given None. Return a function that applies them on the event loop."""
        names = None if changed_subjects is None else changed_subjects[Topic.TOOL]
        if names is not None and not names:
            return lambda: None
        default_policy = Policy.load_relay_wide().effective_values
        rows = Tool.objects.all() if names is None else Tool.objects.filter(name__in=names)
        tools = {row.name: ToolRoute(self._load_definition(row), default_policy, self._transport) for row in rows}

        def apply_changes() -> None:
            for name in {*(self.tools if names is None else names), *tools}:
                self._replace_tool(name, tools.get(name))

        return apply_changes

    async def close(self) -> None:
        """Close every adapter. Call it when no call is in flight."""
        definitions = [*self._retired_definitions, *(tool.definition for tool in self.tools.values())]
        self.tools.clear()  # or the relay's last journal sync could retire a tool, and close its adapter again
        await self._close_tasks.cancel_all()
        await asyncio.gather(*(definition.adapter.close() for definition in definitions))

    def _load_definition(self, row: Tool) -> ToolDefinition:
        """Return the definition of `row`. An unchanged one is reused, so that its adapter keeps its connections."""
        cached = self.tools.get(row.name)
        if cached and cached.definition.encode_values() == row.definition:
            return cached.definition
        return ToolDefinition(row.values)

    def _replace_tool(self, name: str, tool: ToolRoute | None) -> None:
        """Install `tool` in the cache and the routing table, or remove `name` from both if `tool` is None."""
        agent_id, old_tool = TOOL_PREFIX + name, self.tools.pop(name, None)
        self._table.pools.pop(agent_id, None)
        if old_tool and not (tool and tool.definition is old_tool.definition):
            self._retired_definitions.add(old_tool.definition)
            self._close_tasks.start(self._close_when_idle(old_tool.definition))
        host = self._table.hosts.get(agent_id)
        if tool is None or host is None:  # a tool that is newer than the routing table is installed by the next poll
            return
        if old_tool and old_tool.member.host is host:
            tool.member, tool.pool.retry_budgets = old_tool.member, old_tool.pool.retry_budgets
        else:
            tool.member = PoolMember(host, {TOOL_CHANNEL.type: tool.transport})
        tool.pool.members[agent_id] = tool.member
        self.tools[name], self._table.pools[agent_id] = tool, tool.pool

    async def _close_when_idle(self, definition: ToolDefinition) -> None:
        """Close the adapter after the last deadline of its calls, which may be running, queued or retrying."""
        await asyncio.sleep(max(0, definition.in_use_until - time.monotonic()) + CLOSE_DELAY_SECONDS)
        await definition.adapter.close()
        self._retired_definitions.discard(definition)
