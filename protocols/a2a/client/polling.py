"""Waits for an A2A task to finish, on behalf of a caller that does not use A2A."""

import asyncio
import time
from contextlib import aclosing, suppress

from agent_reach.dispatch.outcome import Outcome
from protocols.a2a import wire
from protocols.a2a.client.rpc import RPC_ERRORS, A2aRpcClient, AttemptFinished
from protocols.a2a.request_parser import A2aResponse
from protocols.a2a.wire import Operation
from routing.transports.http_client import ProtocolError

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 0.01, 2.0
INTERVAL_TO_ELAPSED_RATIO = 0.1  # bounds the latency that polling adds
POLLS_BEFORE_SUBSCRIBING = 3  # successful polls; a short task needs no subscription
MAX_FAILED_POLLS, FAILED_POLL_DELAY_SECONDS = 3, 0.25  # consecutive failures


async def wait_for_task(response: A2aResponse, client: A2aRpcClient, *, can_subscribe: bool) -> A2aResponse:
    """Poll the task in `response` until it is no longer running, and return the last response.

    With `can_subscribe`, a subscription signals when to poll, and polls in between are only a fallback.
    """
    started_at, poll_count = time.monotonic(), 0
    params = {"id": response.result.effective_task_id}
    subscription: asyncio.Task[None] | None = None
    try:
        while response.result.state in wire.RUNNING_STATES:
            if can_subscribe and poll_count == POLLS_BEFORE_SUBSCRIBING:
                subscription_client = client.create_detached_copy(MAX_INTERVAL_SECONDS)
                subscription = asyncio.create_task(_wait_for_final_event(subscription_client, params))
            elapsed_seconds = time.monotonic() - started_at
            if subscription and not subscription.done():
                await asyncio.wait([subscription], timeout=min(elapsed_seconds, MAX_INTERVAL_SECONDS))
            elif poll_count:
                interval_seconds = max(elapsed_seconds * INTERVAL_TO_ELAPSED_RATIO, MIN_INTERVAL_SECONDS)
                await asyncio.sleep(min(interval_seconds, MAX_INTERVAL_SECONDS))
            response, poll_count = await _poll_task(client, params), poll_count + 1
    finally:
        if subscription:
            subscription.cancel()
    return response


async def _poll_task(client: A2aRpcClient, params: dict[str, str | None]) -> A2aResponse:
    """Send GetTask, and retry a transient failure up to `MAX_FAILED_POLLS` times."""
    attempt, failure_count = client.attempt, 0
    while True:
        try:
            return await client.send_request(Operation.GET, params)
        except (AttemptFinished, ProtocolError):
            if attempt.outcome is Outcome.REJECTED:  # the payload was accepted earlier, so this is the agent's error
                attempt.mark_failed(Outcome.ERROR, f"polling the task failed: {attempt.reason}")
                attempt.upstream_body = None
                raise
            if (failure_count := failure_count + 1) > MAX_FAILED_POLLS:
                raise
        delay_seconds = attempt.retry_after_seconds or FAILED_POLL_DELAY_SECONDS * 2 ** (failure_count - 1)
        attempt.mark_failed(Outcome.ABANDONED, "")  # reset the outcome: the task is still running
        attempt.upstream_status = attempt.retry_after_seconds = None
        await asyncio.sleep(delay_seconds)


async def _wait_for_final_event(client: A2aRpcClient, params: dict[str, str | None]) -> None:
    """Return when the task stops running, or the subscription fails."""
    with suppress(*RPC_ERRORS):
        async with aclosing(client.iter_responses(Operation.SUBSCRIBE, params)) as responses:
            async for response in responses:
                if response.result.status and response.result.state not in wire.RUNNING_STATES:
                    return
