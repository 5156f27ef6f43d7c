"""The transport for A2A agents. An inbound A2A request is forwarded, and any other payload is sent as a message."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import NO_RESULT, Outcome
from agent_reach.dispatch.pool import PoolMember
from agent_reach.wire.sse import encode_event
from protocols import jsonrpc
from protocols.a2a import message_parts, wire
from protocols.a2a.card_cache import AgentCardCache
from protocols.a2a.card_parser import ParsedAgentCard
from protocols.a2a.client.cancellation import TaskTracker
from protocols.a2a.client.polling import wait_for_task
from protocols.a2a.client.rpc import A2aRpcClient, AttemptFinished
from protocols.a2a.compat import translation
from protocols.a2a.request_parser import A2aRequest, A2aResponse
from protocols.a2a.wire import Operation
from protocols.transport_errors import TRANSPORT_ERRORS, classify_transport_error
from routing.call import Call
from routing.transports.agent_protocol import MAX_ERROR_BYTES
from routing.transports.connector import UpstreamConnector


class A2aTransport:
    def __init__(self, card_cache: AgentCardCache, connector: UpstreamConnector) -> None:
        self._card_cache, self._connector = card_cache, connector

    async def send(self, call: Call, member: PoolMember, attempt: Attempt) -> None:
        card = self._card_cache.cards.get(attempt.agent_id)
        if card is None:
            attempt.reason = "no agent card is loaded, because the registration is changing"
            return
        request = call.native_request if isinstance(call.native_request, A2aRequest) else None
        version = card.select_version(request.version if request else "1.0")
        client = A2aRpcClient(self._connector, call, member, attempt, version, card.interfaces[version])
        tracker = TaskTracker(client, self._connector.cleanup_tasks)
        try:
            if request:
                await _forward_request(request, client, tracker, card, attempt)
            else:
                await _send_payload(call, client, tracker, card, member.tag, attempt)
            # The result of a losing hedged attempt is discarded, so the caller never receives its task's id.
            if attempt.outcome is Outcome.OK and call.state.winner in (None, attempt):
                tracker.release_task()
        except AttemptFinished:
            pass
        except TRANSPORT_ERRORS as error:
            attempt.mark_failed(*classify_transport_error(error))
        finally:
            tracker.close()


async def _forward_request(
    request: A2aRequest, client: A2aRpcClient, tracker: TaskTracker, card: ParsedAgentCard, attempt: Attempt
) -> None:
    """Forward an inbound A2A request, translating it and its responses if the agent uses the other version."""
    operation = Operation.SEND if request.operation is Operation.STREAM and not card.streaming else request.operation
    needs_translation = client.version != request.version
    params = request.params
    if needs_translation:
        params = await translation.translate_params(params, operation, client.version)
    # A 0.3 agent reads historyLength=0 as unlimited.
    include_history = not (needs_translation and request.version == "1.0" and request.is_history_excluded)
    if request.extensions:
        client.headers["A2A-Extensions" if client.version == "1.0" else "X-A2A-Extensions"] = request.extensions

    async def translate_response(response: A2aResponse) -> A2aResponse:
        if not needs_translation:
            return response
        result = await translation.translate_result(response.raw_result, operation, request.version, include_history)
        return response._replace(raw_result=result)

    if operation in wire.MESSAGE_OPERATIONS and not request.task_id:
        responses = tracker.send_message(operation, params, request.id)
    elif operation is Operation.SUBSCRIBE and needs_translation and client.version == "0.3":
        responses = _subscribe_v03(client, params, attempt)
    else:
        responses = client.iter_responses(operation, params, request.id)
    async with aclosing(responses):
        if operation in wire.STREAMING_OPERATIONS:
            assert request.on_stream_event
            async for response in responses:
                translated_response = await translate_response(response)
                client.begin_stream()
                await request.on_stream_event(attempt.agent_id, translated_response)
                if response.result.effective_task_id:
                    tracker.release_task()
        else:
            attempt.native_response = await translate_response(await anext(responses))
    attempt.outcome = Outcome.OK


async def _subscribe_v03(client: A2aRpcClient, params: dict[str, Any], attempt: Attempt) -> AsyncGenerator[A2aResponse]:
    """Subscribe to a task on a 0.3 agent. Yield a snapshot first, which 1.0 requires and 0.3 does not."""
    initial_snapshot = await client.send_request(Operation.GET, params)
    if initial_snapshot.result.state in wire.TERMINAL_STATES:
        attempt.native_response = jsonrpc.ErrorObject(wire.UNSUPPORTED_OPERATION, "The task is in a terminal state.")
        attempt.mark_failed(Outcome.REJECTED, "the task is in a terminal state")
        raise AttemptFinished
    yield initial_snapshot
    try:
        async with aclosing(client.iter_responses(Operation.SUBSCRIBE, params)) as responses:
            async for response in responses:
                if response.raw_result != initial_snapshot.raw_result:
                    yield response
    except AttemptFinished:
        if attempt.outcome is not Outcome.REJECTED:
            raise
        # The task may have ended between the two requests.
        final_snapshot = await client.send_request(Operation.GET, params)
        if final_snapshot.result.state in wire.RUNNING_STATES:
            raise
        attempt.native_response, attempt.reason = None, ""
        if final_snapshot.raw_result != initial_snapshot.raw_result:
            yield final_snapshot


async def _send_payload(
    call: Call, client: A2aRpcClient, tracker: TaskTracker, card: ParsedAgentCard, tag: str, attempt: Attempt
) -> None:
    """Send `call.payload` as a message, follow the task until it stops running, and record the outcome in `attempt`."""
    modes = card.resolve_skill(tag).input_modes
    accepts_data = not modes or any("json" in mode or mode in ("data", "*/*") for mode in modes)
    params = {"message": message_parts.build_message([call.payload], "user", client.version, accepts_data=accepts_data)}
    if call.event_sink and card.streaming:
        if client.version == "0.3":
            params["configuration"] = {"blocking": True}
        last_response = await _stream_results(client, tracker, params, call.event_sink)
    else:
        # A blocking request would reveal the task's id only at its end, which is too late to cancel it.
        params["configuration"] = {"returnImmediately": True} if client.version == "1.0" else {"blocking": False}
        async with aclosing(tracker.send_message(Operation.SEND, params)) as responses:
            first_response = await anext(responses)
        last_response = await wait_for_task(first_response, client, can_subscribe=card.streaming)
        tracker.record_result(last_response.result)
        attempt.result = (
            message_parts.extract_result(last_response.result)
            or message_parts.extract_last_agent_message(last_response.result)
            or NO_RESULT
        )
    _record_task_outcome(last_response, attempt)


async def _stream_results(
    client: A2aRpcClient, tracker: TaskTracker, params: dict[str, Any], sink: Callable[[bytes], Awaitable[None]]
) -> A2aResponse:
    """Send each result to `sink` as an SSE event. Return the last response that has a status, or else the first."""
    last_response, last_message, has_results, has_artifact_updates = None, None, False, False
    async with aclosing(tracker.send_message(Operation.STREAM, params)) as responses:
        async for response in responses:
            client.begin_stream()
            update = response.result
            last_response = response if update.status or last_response is None else last_response
            last_message = message_parts.extract_last_agent_message(update) or last_message
            has_artifact_updates |= bool(update.artifact)
            is_final_snapshot = update.is_task and has_artifact_updates  # its artifacts were already streamed
            if not is_final_snapshot and (result := message_parts.extract_result(update)):
                has_results = True
                await sink(encode_event(bytes(result)))
    assert last_response
    if last_message and not has_results and last_response.result.state == wire.COMPLETED:
        await sink(encode_event(bytes(last_message)))
    return last_response


def _record_task_outcome(last_response: A2aResponse, attempt: Attempt) -> None:
    state = last_response.result.state
    if state in ("", wire.COMPLETED):
        attempt.outcome = Outcome.OK
    elif state in (wire.REJECTED, wire.INPUT_REQUIRED, wire.AUTH_REQUIRED):
        attempt.mark_failed(Outcome.REJECTED, f"the task stopped in state {wire.V03_STATE_NAMES[state]}")
        status_message = last_response.result.status.message if last_response.result.status else None
        message = status_message if status_message and len(status_message) <= MAX_ERROR_BYTES else None
        attempt.upstream_body = {"state": state, "message": message}
    else:
        attempt.mark_failed(Outcome.ERROR, f"the task stopped in state {wire.V03_STATE_NAMES[state]}")
