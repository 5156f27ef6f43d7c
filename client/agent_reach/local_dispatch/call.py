"""Dispatches one call in-process: prepares its state machine, reports its attempts, and renders its error."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from msgspec import Raw

from agent_reach.call_context import Call
from agent_reach.concurrency.sync_bridge import DeadlineExceeded, ThreadSafeQueue
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import CallRequest
from agent_reach.dispatch.machine.actions import Complete, StartAttempt
from agent_reach.dispatch.machine.failures import Failure, FailureCode
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.dispatch.outcome import Outcome
from agent_reach.errors import ReachError, build_error
from agent_reach.handlers.active_calls import CallAbortedError
from agent_reach.local_dispatch.dispatcher import local_dispatcher
from agent_reach.local_dispatch.endpoint import CHANNEL_TYPE
from agent_reach.local_dispatch.pools import LocalMember, LocalPool
from agent_reach.relay_client import UNKNOWN_OUTCOME_HINT, RelayClient
from agent_reach.transports.in_process import InProcessCall
from agent_reach.wire.heartbeat import LocalOutcome
from agent_reach.wire.types import ReachRequest

# The longest wait for a new snapshot, and the shortest interval between two requests for one.
REFRESH_TIMEOUT_SECONDS = 1.0

LOCAL_OUTCOME_BY_OUTCOME: dict[Outcome, LocalOutcome] = {
    Outcome.OK: "ok",
    Outcome.REJECTED: "rejected",
    Outcome.ERROR: "error",
    Outcome.INVALID_RESULT: "invalid_result",
}


class InProcessCallRunner:
    """A call that this process may be able to serve. If it cannot, the caller sends it to the relay.

    Then `failure` is the error of the last in-process attempt, if there was one.
    """

    __slots__ = ("_call", "_members", "_relay_client", "_request", "_started_at", "failure", "parent")

    _members: dict[str, LocalMember]  # those that the call could use when it started, by agent_id

    def __init__(self, request: ReachRequest, relay_client: RelayClient, parent: Call | None) -> None:
        self._request, self._relay_client, self.parent = request, relay_client, parent
        self._started_at = time.monotonic()
        self._call: InProcessCall | None = None
        self.failure: ReachError | None = None

    async def get_result(self, *, blocking: bool) -> Raw | None:
        """Return the encoded result, or None if the call must go to the relay."""
        driver = local_dispatcher.blocking_driver if blocking else local_dispatcher.async_driver
        for is_refreshed in (False, True):
            if is_refreshed and not await self._refresh_snapshots(blocking):
                break
            if not (machine := self._create_machine(blocking)):
                continue
            try:
                action = await driver.run(machine)
            except BaseException as error:
                self._handle_interruption(error)
                raise
            if isinstance(action, Complete):
                self._report_attempts(has_ended=True)
                return action.attempt.result
            self._handle_failure(action.failure)
        return None

    async def stream_events(self, *, blocking: bool) -> AsyncGenerator[bytes | None]:
        """Yield the encoded events, or only None if the call must go to the relay."""
        for is_refreshed in (False, True):
            if is_refreshed and not await self._refresh_snapshots(blocking):
                break
            if not (machine := self._create_machine(blocking)):
                continue
            async with aclosing(self._run_stream_machine(machine, blocking)) as events:
                async for event in events:
                    yield event
            if machine.call.state.winner:
                return
        yield None

    def build_relay_headers(self) -> dict[str, str] | None:
        """Return the headers that continue the trace, deadline and attempt count at the relay, if there are any."""
        if not (self._call and (attempts := self._call.state.attempts)):
            return None
        request = self._call.request
        span = request.parent_span or attempts[-1].span_id
        parent = Call("", "", "", None, self._call.deadline, request.hops, request.trace_id, span, request.trace_flags)
        delivered_count = sum(attempt.delivered != "no" for attempt in attempts)
        return parent.build_propagation_headers() | {"Reach-Attempts": str(delivered_count)}

    async def _run_stream_machine(self, machine: CallStateMachine, blocking: bool) -> AsyncGenerator[bytes]:
        assert self._call
        driver = local_dispatcher.blocking_driver if blocking else local_dispatcher.async_driver
        try:
            action = await driver.advance(machine, driver.start(machine))
            while isinstance(action, StartAttempt):
                attempt, member = action.attempt, self._members[action.attempt.agent_id]
                try:
                    async with aclosing(member.transport.stream_events(self._call, member, attempt)) as events:
                        async for event in events:
                            if not attempt.has_response:
                                driver.begin_stream(machine, attempt)
                            yield event
                except BaseException:
                    driver.abort_attempt(machine, attempt)
                    raise
                action = await driver.advance(machine, driver.finish_attempt(machine, attempt))
        except BaseException as error:
            self._handle_interruption(error)
            raise
        if isinstance(action, Complete):
            self._report_attempts(has_ended=True)
        else:
            self._handle_failure(action.failure)

    def _create_machine(self, blocking: bool) -> CallStateMachine | None:
        """Validate the call, and return its state machine. Return None if it may use no local endpoint."""
        request, parent, key_digest = self._request, self.parent, self._relay_client.key_digest
        if not (local_pool := self._find_pool()):
            return None
        members = self._members = {}
        for agent_id, candidate in local_pool.members.items():
            if grants := candidate.authorize_call(request, key_digest, parent):
                member = members[agent_id] = candidate
                caller_name = grants.name
                if member.endpoint.is_dormant:
                    member.endpoint.request_heartbeat()
        if not members:
            return None

        route, environment = member.route, local_dispatcher.environment
        random_hex = environment.random.getrandbits(256).to_bytes(32).hex()
        deadline = self._started_at + (request.timeout_ms or route.deadline_ms[request.priority]) / 1000
        call_request = CallRequest(
            caller_name,
            route.capability,
            request.payload,
            (parent and parent.trace_id) or random_hex[32:],
            parent.trace_flags if parent else "01",
            parent.span if parent else "",
            hops=parent.hops if parent else 0,
            priority=request.priority,
            idempotent=request.idempotent,
            session=request.session,
            prefer=request.prefer,
            require=request.require,
            stream=request.stream,
        )
        call = self._call = InProcessCall(
            call_request,
            self._started_at,
            min(deadline, parent.deadline) if parent and parent.deadline else deadline,
            request.schema_version or route.default_version,
            id=random_hex[:32],
            key_digest=key_digest,
            blocking=blocking,
        )
        if call.schema_version:
            self._validate_payload(call, call.schema_version, member)
        unix_time_offset = member.endpoint.get_relay_time() - time.monotonic()
        return CallStateMachine(
            call,
            local_pool.pool,
            environment,
            unix_time_offset,
            can_hedge=False,
            can_defer=route.is_relayed,
            get_allowed_members=self._get_allowed_members,
        )

    def _find_pool(self) -> LocalPool | None:
        """Return the capability's pool in the caller's deployment."""
        for local_pool in local_dispatcher.pools_by_capability.get(self._request.capability, ()):
            if not local_pool.relay_urls.isdisjoint(self._relay_client.urls):
                return local_pool
        return None

    def _get_allowed_members(self) -> dict[str, LocalMember]:
        """Return the members for the next attempt. During an attempt, one can close, be drained or lose its grant."""
        assert self._call
        if not self._call.state.attempts:
            return self._members
        current_members = local_pool.members if (local_pool := self._find_pool()) else {}
        return {
            agent_id: member
            for agent_id, member in self._members.items()
            if current_members.get(agent_id) is member
            and member.authorize_call(self._request, self._relay_client.key_digest, self.parent)
        }

    def _validate_payload(self, call: InProcessCall, version: str, member: LocalMember) -> None:
        schemas, request = member.schemas_by_version.get(version), call.request
        if schemas and (violation := schemas.payload.find_violation(request.payload, "payload")):
            # A load report consists of attempts, so this needs one, although no handler runs.
            attempt = Attempt(request.capability, member.host.agent_id, CHANNEL_TYPE, call.started_at, "")
            member.endpoint.report_attempt(call, attempt, "invalid_payload", is_retry=False, is_last=True)
            detail = f"{violation} (schema version {version} of {request.capability})."
            raise build_error("invalid_payload", detail, field=violation.field, trace_id=request.trace_id)

    async def _refresh_snapshots(self, blocking: bool) -> bool:
        """If no attempt has been made, wait for the snapshots that may be outdated. Return whether there were any.

        That concerns a new API key, a forked child, and an endpoint that the relay cannot call instead.
        """
        if self._call and self._call.state.attempts:
            return False
        now, requested_count = time.monotonic(), 0
        responses: ThreadSafeQueue[None] = ThreadSafeQueue()
        for endpoint in local_dispatcher.endpoints_by_capability.get(self._request.capability, ()):
            if endpoint.relay_urls.isdisjoint(self._relay_client.urls):
                continue
            is_new_caller = endpoint.add_caller(self._relay_client.key_digest)
            may_refresh = now - endpoint.refresh_requested_at > REFRESH_TIMEOUT_SECONDS
            is_due = may_refresh and (endpoint.is_dormant or not endpoint.has_relay_channel)
            if is_new_caller or is_due or endpoint.is_refresh_pending:
                endpoint.refresh_requested_at = now
                endpoint.request_heartbeat(partial(responses.put, None))
                requested_count += 1
        timeout_seconds = REFRESH_TIMEOUT_SECONDS
        if self._request.timeout_ms:  # leave half of the deadline for the call
            timeout_seconds = min(timeout_seconds, self._request.timeout_ms / 1000 / 2)
        with suppress(DeadlineExceeded):
            for _ in range(requested_count):
                await responses.get(now + timeout_seconds, blocking=blocking)
        return requested_count > 0

    def _handle_failure(self, failure: Failure) -> None:
        """Report the attempts, and raise the call's error unless the relay is to continue it."""
        continues_at_relay = failure.should_defer or failure.code is FailureCode.NO_ENDPOINT
        self._report_attempts(has_ended=not continues_at_relay)
        if failure.code is not FailureCode.NO_ENDPOINT:
            self.failure = self._build_failure_error(failure.attempt)
            if not continues_at_relay:
                raise self.failure

    def _handle_interruption(self, error: BaseException) -> None:
        """Report the attempts of a call that was cancelled or aborted. If it was aborted, raise its ReachError."""
        self._report_attempts(has_ended=True)
        if isinstance(error, CallAbortedError):
            raise build_error(error.code, str(error), "unknown", **self._get_error_fields()) from None

    def _report_attempts(self, *, has_ended: bool) -> None:
        call = self._call
        assert call
        attempts = call.state.attempts
        for attempt in attempts:
            is_last = has_ended and attempt is attempts[-1]
            outcome = LOCAL_OUTCOME_BY_OUTCOME.get(attempt.outcome, "abandoned")
            if is_last and isinstance(call.error, DeadlineExceeded):
                outcome = "timeout" if attempt.outcome is Outcome.TIMEOUT else "hurried"
            self._members[attempt.agent_id].endpoint.report_attempt(
                call, attempt, outcome, is_retry=attempt is not attempts[0], is_last=is_last
            )

    def _build_failure_error(self, attempt: Attempt | None) -> ReachError:
        """Return the error for the failed `attempt`, which is None if the deadline expired."""
        call, fields = self._call, self._get_error_fields(attempt)
        assert call
        if attempt is None or attempt.outcome not in LOCAL_OUTCOME_BY_OUTCOME:
            timeout_ms = round((call.deadline - call.started_at) * 1000)
            detail = f"{fields['agent_id']} did not respond within {timeout_ms} ms. {UNKNOWN_OUTCOME_HINT}"
            return build_error("timeout", detail, "unknown", **fields)
        if attempt.outcome is Outcome.REJECTED:
            detail = f"{attempt.agent_id} rejected the payload."
            return build_error(
                "rejected", detail, "yes", upstream_status=422, upstream_body=attempt.upstream_body, **fields
            )
        code = "invalid_result" if attempt.outcome is Outcome.INVALID_RESULT else "upstream_error"
        detail = f"{attempt.agent_id} failed: {attempt.caller_detail or attempt.reason}."
        error = build_error(code, detail, "yes", **fields)
        error.__cause__ = call.error
        return error

    def _get_error_fields(self, attempt: Attempt | None = None) -> dict[str, Any]:
        assert self._call
        attempts = self._call.state.attempts
        agent_id = (attempt or attempts[-1]).agent_id
        return {"agent_id": agent_id, "attempts": len(attempts), "trace_id": self._call.request.trace_id}
