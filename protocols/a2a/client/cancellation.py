"""Cancels orphaned tasks: if no caller has received a task's id, nobody else can cancel it or read its result."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from agent_reach.dispatch.outcome import Outcome
from protocols import jsonrpc
from protocols.a2a import wire
from protocols.a2a.client.rpc import RPC_ERRORS, A2aRpcClient
from protocols.a2a.request_parser import A2aResponse
from protocols.a2a.wire import A2aResult, Operation
from routing.transports.cleanup import CleanupTasks

TASK_ID_TIMEOUT_SECONDS = 5  # for the agent's first response, after the attempt has ended
CANCEL_TIMEOUT_SECONDS = 3  # for each CancelTask request
CANCEL_DELAYS_SECONDS = 0, 0.25, 1  # before each CancelTask request

logger = logging.getLogger(__name__)


class TaskTracker:
    """Tracks the task that one message creates. `close` cancels the task unless it is terminal or was released."""

    def __init__(self, client: A2aRpcClient, cleanup_tasks: CleanupTasks) -> None:
        self._client, self._cleanup_tasks = client, cleanup_tasks
        self._task_id: str | None = None
        self._state = ""
        self._is_released = False
        self._pending_request: tuple[asyncio.Task[A2aResponse], AsyncGenerator[A2aResponse]] | None = None

    async def send_message(
        self, operation: Operation, params: dict[str, Any], request_id: jsonrpc.RequestId = 1
    ) -> AsyncGenerator[A2aResponse]:
        """Yield the agent's responses. The first has the task's id, so its request outlives a cancelled attempt."""
        responses = self._client.iter_responses(operation, params, request_id)
        first_response = asyncio.ensure_future(anext(responses))
        self._pending_request = first_response, responses
        await asyncio.wait([first_response])
        self._pending_request = None
        async with aclosing(responses):
            self.record_result(first_response.result().result)
            yield first_response.result()
            async for response in responses:
                self.record_result(response.result)
                yield response

    def record_result(self, result: A2aResult) -> None:
        self._task_id, self._state = self._task_id or result.effective_task_id, result.state or self._state

    def release_task(self) -> None:
        """Prevent cancellation, because the caller has received the task's id or result."""
        self._is_released = True

    def close(self) -> None:
        if self._pending_request:
            if self._is_released or self._client.attempt.delivered == "no":
                self._pending_request[0].cancel()
            self._client.detach_from_call(TASK_ID_TIMEOUT_SECONDS)
        if self._pending_request or self._needs_cancellation:
            self._cleanup_tasks.start(self._cancel_task())

    @property
    def _needs_cancellation(self) -> bool:
        return bool(self._task_id) and self._state not in wire.TERMINAL_STATES and not self._is_released

    async def _cancel_task(self) -> None:
        if self._pending_request:
            await self._read_late_response(*self._pending_request)
        if not self._needs_cancellation:
            return
        for delay_seconds in CANCEL_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            client = self._client.create_detached_copy(CANCEL_TIMEOUT_SECONDS)
            with suppress(TimeoutError, *RPC_ERRORS):
                async with asyncio.timeout(CANCEL_TIMEOUT_SECONDS):
                    await client.send_request(Operation.CANCEL, {"id": self._task_id})
                return
            if client.attempt.outcome is Outcome.REJECTED:  # the task is terminal, or the agent cannot cancel tasks
                return
        agent_id, request_count = self._client.attempt.agent_id, len(CANCEL_DELAYS_SECONDS)
        logger.warning("An A2A task on %s may still be running: %d CancelTask requests failed", agent_id, request_count)

    async def _read_late_response(
        self, first_response: asyncio.Task[A2aResponse], responses: AsyncGenerator[A2aResponse]
    ) -> None:
        async with aclosing(responses):
            try:
                await asyncio.wait([first_response], timeout=TASK_ID_TIMEOUT_SECONDS)
            finally:
                first_response.cancel()
                await asyncio.wait([first_response])
            if not first_response.cancelled() and first_response.exception() is None:
                self.record_result(first_response.result().result)
