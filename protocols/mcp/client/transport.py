"""The transport for a tool that an MCP server registered as a capability. Imported tools use `ToolTransport`."""

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.pool import PoolMember
from protocols.mcp.client import tool_adapter
from protocols.mcp.client.http_clients import CallHttpClient
from routing.call import Call
from toolbox.adapters.base import AdapterContext, ToolAttempt
from toolbox.transport import record_adapter_outcome


class McpCapabilityTransport:
    def __init__(self, adapter_context: AdapterContext) -> None:
        self._adapter_context = adapter_context

    async def send(self, call: Call, member: PoolMember, attempt: Attempt) -> None:
        tool_attempt = ToolAttempt(call, attempt, member.host, None, self._adapter_context)
        client = CallHttpClient.for_replica(tool_attempt)
        invocation = tool_adapter.ToolInvocation(call.payload)
        with record_adapter_outcome(tool_attempt):
            attempt.result = await tool_adapter.call_tool(client, member.tag, invocation, {})
