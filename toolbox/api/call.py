"""POST /api/tools/NAME/call."""

from msgspec import Raw, field
from rest_framework.request import Request

from agent_reach.wire.types import Milliseconds, Priority, ReachResponse, StrictStruct
from reach_common.http.asgi import ApiResponse
from reach_common.services import Inject
from routing.api.base import CallView, execute_call
from toolbox.cache import PreparedToolRequest, ToolCache


class ToolCallRequest(StrictStruct, frozen=True):
    """A call to a tool. If `explain` is true, the response's `fields` describes each field of the result."""

    arguments: Raw = field(default_factory=lambda: Raw(b"{}"))
    timeout_ms: Milliseconds | None = None
    priority: Priority = "normal"
    idempotent: bool | None = None
    explain: bool = False


class ToolCallView(CallView):
    tool_cache = Inject(ToolCache)

    async def post(self, request: Request, name: str, body: ToolCallRequest) -> ReachResponse | ApiResponse:
        """Validate the arguments, call the tool, and return the result after its output filter."""
        tool = self.tool_cache.get_tool(name, self.caller.grants.tools)
        call = self.build_call(
            tool.pool.name,
            body.arguments,
            timeout_ms=body.timeout_ms,
            priority=body.priority,
            idempotent=body.idempotent,
        )

        async def call_tool() -> ReachResponse:
            response = await execute_call(self.dispatcher, call)
            prepared: PreparedToolRequest = call.prepared_request
            response.fields = prepared.tool.definition.field_descriptions if body.explain else None
            return response

        return await self.run_with_idempotency(call, call_tool)
