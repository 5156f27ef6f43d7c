"""Routes an A2A request to the endpoint that holds its task or context, and records affinity for the response.

A caller can access a task only through an affinity record under its own API key name, and only an agent's response to
that caller creates one. A context id without such a record is caller-supplied. The agent receives an alias for it, a
hash of the id and the API key name, so callers that supply the same id stay isolated and guessing another caller's id
gives no access.
"""

from collections.abc import Awaitable, Callable

from msgspec import Raw

from agent_reach.dispatch.pool import Pool, PoolMember
from protocols import jsonrpc
from protocols.a2a import message_parts, wire
from protocols.a2a.card_cache import AgentCardCache
from protocols.a2a.models import ContextAffinity, TaskAffinity
from protocols.a2a.request_parser import A2aRequest, A2aResponse
from protocols.a2a.server.affinity_recorder import AffinityRecorder
from protocols.a2a.server.affinity_store import TaskAffinityStore
from protocols.a2a.server.non_a2a_results import EventBuffer, build_message_response
from protocols.a2a.wire import Operation
from protocols.jsonrpc import JsonRpcError
from reach_common.errors import Problem, ValidationError, prefix_error_path
from registry.replication.follower import JournalFollower
from routing.call import Call
from routing.dispatcher import Dispatcher
from routing.table import RoutingTable


class TaskRouter:
    def __init__(
        self,
        dispatcher: Dispatcher,
        table: RoutingTable,
        follower: JournalFollower,
        card_cache: AgentCardCache,
        affinity_store: TaskAffinityStore,
    ) -> None:
        self._dispatcher, self._table, self._follower = dispatcher, table, follower
        self._card_cache, self._affinity_store = card_cache, affinity_store

    async def dispatch_request(
        self, call: Call, pool: Pool, request: A2aRequest, emit_result: Callable[[Raw], Awaitable[None]] | None = None
    ) -> Raw | None:
        """Return the result, or None if it was streamed to `emit_result`. Raises `JsonRpcError` or `Problem`."""
        recorder = AffinityRecorder(self._affinity_store, call, pool.name, request.context_id)
        event_buffer = EventBuffer()
        await self._prepare_call(call, pool, request, recorder)
        if emit_result:

            async def handle_stream_event(agent_id: str, response: A2aResponse) -> None:
                recorder.has_streamed = True
                await emit_result(await recorder.record_response(agent_id, response))

            request.on_stream_event = handle_stream_event
            call.enable_streaming(event_buffer.add_events)
        try:
            attempt = await self._dispatcher.dispatch_call(call)
        except Problem as problem:
            raise _translate_problem(problem, call) from None
        finally:
            request.on_stream_event = None  # break the reference cycle through the call
        if attempt.native_response:
            return await recorder.record_response(attempt.agent_id, attempt.native_response)
        if recorder.has_streamed:
            return None
        context_id = recorder.context_alias or recorder.context_id
        response = build_message_response(event_buffer.values or [attempt.result], request.version, context_id)
        return await recorder.record_response(attempt.agent_id, response, is_non_a2a=True)

    def find_pool_member(self, primary_pool: Pool, agent_id: str) -> PoolMember | None:
        """Return the member with `agent_id` in `primary_pool` or its chain of fallbacks, or None."""
        pool: Pool | None = primary_pool
        visited_names = set()
        while pool and pool.name not in visited_names:
            if agent_id in pool.members:
                return pool.members[agent_id]
            visited_names.add(pool.name)
            pool = self._table.pools.get(pool.fallback or "")
        return None

    async def _prepare_call(self, call: Call, pool: Pool, request: A2aRequest, recorder: AffinityRecorder) -> None:
        if request.operation in wire.MESSAGE_OPERATIONS:
            with prefix_error_path("params.message"):
                call.update_request(payload=message_parts.extract_payload(request.params["message"]))
        else:
            call.update_request(is_control_request=True, idempotent=request.operation is not Operation.CANCEL)
        if request.task_id or request.context_id or request.reference_task_ids or call.request.is_control_request:
            await self._resolve_affinity(call, pool, request, recorder)
        if recorder.context_alias and request.context_id:
            request.params["message"]["contextId"] = recorder.context_alias
        call.native_request = request

    async def _resolve_affinity(self, call: Call, pool: Pool, request: A2aRequest, recorder: AffinityRecorder) -> None:
        """Check that the caller owns every task that the request names, and bind the call to the right endpoint."""
        task_ids = request.reference_task_ids
        if request.task_id or call.request.is_control_request:
            task_ids = [request.task_id or "", *task_ids]
        context_id = None if request.task_id else request.context_id
        affinities = await self._affinity_store.find_affinities(
            call.caller.name, pool.name, set(task_ids), context_id, recorder.get_store_timeout_seconds()
        )
        task_affinities = {affinity.task_id: affinity for affinity in affinities if isinstance(affinity, TaskAffinity)}
        if missing_ids := [task_id for task_id in task_ids if task_id not in task_affinities]:
            message = f"This API key has no task {missing_ids[0]} for the capability {pool.name}."
            raise JsonRpcError(wire.TASK_NOT_FOUND, message)
        has_unknown_host = any(affinity.agent_id not in self._table.hosts for affinity in affinities)
        if has_unknown_host and not self._follower.is_stale:
            await self._follower.try_sync_journal()  # the endpoint may have just registered with another relay
        if request.task_id:
            self._route_to_task(call, pool, request, task_affinities[request.task_id])
            recorder.continue_task(task_affinities[request.task_id])
            return
        context_affinity = next((affinity for affinity in affinities if isinstance(affinity, ContextAffinity)), None)
        if context_id and (context_affinity is None or context_affinity.has_context_alias):
            recorder.enable_context_alias()
        preferred_affinity = context_affinity or (task_affinities[task_ids[0]] if task_ids else None)
        member = self.find_pool_member(pool, preferred_affinity.agent_id) if preferred_affinity else None
        if member and not member.host.is_draining:
            call.update_request(pinned_agent_id=member.host.agent_id)
        elif context_id:  # concurrent messages of an unbound context must all reach the same endpoint
            call.update_request(session=f"a2a\n{context_id}")

    def _route_to_task(self, call: Call, pool: Pool, request: A2aRequest, affinity: TaskAffinity) -> None:
        if request.context_id and request.context_id != affinity.context_id:
            raise ValidationError("params.message.contextId", f"is not the context of the task {affinity.task_id}.")
        card = self._card_cache.cards.get(affinity.agent_id)
        if card is None or not self.find_pool_member(pool, affinity.agent_id):
            detail = f"The task is on {affinity.agent_id}, which no longer serves {pool.name}. Start a new task."
            raise Problem("no_endpoint", detail)
        if request.operation is Operation.SUBSCRIBE and not card.streaming:
            message = f"The task is on {affinity.agent_id}, which does not support streaming. Poll the task instead."
            raise JsonRpcError(wire.UNSUPPORTED_OPERATION, message)
        call.update_request(pinned_agent_id=affinity.agent_id, is_continuation=True)


def _translate_problem(problem: Problem, call: Call) -> Exception:
    """Return the agent's own JSON-RPC error if there is one, otherwise `problem`, with any affinity explained."""
    if problem.code == "rejected":
        for attempt in call.state.attempts:
            if isinstance(error := attempt.native_response, jsonrpc.ErrorObject):
                return JsonRpcError(error.code, error.message, error.data or None)
    if problem.code == "no_endpoint" and (agent_id := call.request.pinned_agent_id):
        reason = call.state.skip_reasons.get(agent_id, "no longer in the pool")
        problem.detail = (
            f"The task or context is on {agent_id}, which is unavailable ({reason}). Retry, or start a new context."
        )
    return problem
