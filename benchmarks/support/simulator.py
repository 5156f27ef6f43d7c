"""A discrete-event driver for `CallStateMachine`, with scripted endpoints and a fake clock."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from math import inf
from random import Random
from typing import Any, NamedTuple

from msgspec import Raw

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall, CallRequest
from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.interfaces import PermitRequest
from agent_reach.dispatch.machine.actions import (
    AcquirePermit,
    Action,
    AssignAffinity,
    Complete,
    Fail,
    ReadAffinity,
    StartAttempt,
    TerminalAction,
    Wait,
)
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import Channel, ChannelConfig, EndpointInfo, Host, Pool, PoolMember
from agent_reach.wire.types import Delivered

UNIX_TIME_OFFSET = 1_000_000.0
QUEUE_RECHECK_SECONDS = 0.5


class Reply(NamedTuple):
    """What an endpoint does with one attempt."""

    seconds: float = 0.0
    outcome: Outcome = Outcome.OK
    delivered: Delivered = "yes"
    retry_after_seconds: float | None = None
    first_event_seconds: float | None = None  # for a stream


class SimulatedCall(BaseCall, eq=False, kw_only=True):
    terminal_actions: list[TerminalAction] = []
    ended_at: float = inf


Behavior = Callable[[SimulatedCall, Attempt], Reply]


class FakeClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._sequence_numbers = count()

    def call_at(self, time: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._sequence_numbers), callback))

    def run_until(self, time: float) -> None:
        while self._events and self._events[0][0] <= time:
            self._run_next_event()
        self.now = max(self.now, time)

    def run_while(self, condition: Callable[[], bool]) -> None:
        """Run events until `condition` is false or none is left."""
        while self._events and condition():
            self._run_next_event()

    def _run_next_event(self) -> None:
        self.now, _, callback = heapq.heappop(self._events)
        callback()


class _Waiter(NamedTuple):
    call: SimulatedCall
    request: PermitRequest
    queued_at: float
    on_result: Callable[["SimulatedPermit | None"], None]


class SimulatedAdmission:
    """Enforces each endpoint's `max_concurrency`, with one FIFO queue."""

    def __init__(self, clock: FakeClock) -> None:
        self._clock = clock
        self.acquired_counts: Counter[str] = Counter()  # by agent_id
        self.max_queue_length = inf
        self._waiters: dict[int, _Waiter] = {}
        self._waiter_ids = count()

    def has_capacity(self, call: SimulatedCall, member: PoolMember, now: float) -> bool:
        return self.acquired_counts[member.host.agent_id] < (member.host.endpoint.max_concurrency or inf)

    def request_permit(
        self, call: SimulatedCall, request: PermitRequest, on_result: Callable[["SimulatedPermit | None"], None]
    ) -> bool:
        """Pass a permit or None to `on_result`, now or later. Return False instead if the queue is full."""
        permit = self._try_acquire(call, request)
        if permit or not request.may_queue:
            on_result(permit)
        elif len(self._waiters) >= self.max_queue_length:
            return False
        else:
            waiter_id = next(self._waiter_ids)
            self._waiters[waiter_id] = _Waiter(call, request, self._clock.now, on_result)
            self._recheck_waiter(waiter_id, request.snapshot_members(self._clock.now))
        return True

    def return_permit(self, member: PoolMember) -> None:
        self.acquired_counts[member.host.agent_id] -= 1
        self._clock.call_at(self._clock.now, self._admit_waiters)

    def _try_acquire(self, call: SimulatedCall, request: PermitRequest) -> "SimulatedPermit | None":
        for member in request.members:
            if self.has_capacity(call, member, self._clock.now):
                self.acquired_counts[member.host.agent_id] += 1
                return SimulatedPermit(self, member)
        return None

    def _admit_waiters(self) -> None:
        for waiter_id, waiter in list(self._waiters.items()):
            if permit := self._try_acquire(waiter.call, waiter.request):
                self._end_wait(waiter_id, permit)

    def _recheck_waiter(self, waiter_id: int, initial_snapshot: object) -> None:
        if not (waiter := self._waiters.get(waiter_id)):
            return
        now = self._clock.now
        if waiter.call.terminal_actions or waiter.request.snapshot_members(now) != initial_snapshot:
            self._end_wait(waiter_id, None)
        else:
            self._clock.call_at(now + QUEUE_RECHECK_SECONDS, partial(self._recheck_waiter, waiter_id, initial_snapshot))

    def _end_wait(self, waiter_id: int, permit: "SimulatedPermit | None") -> None:
        waiter = self._waiters.pop(waiter_id)
        waiter.call.queued_seconds += self._clock.now - waiter.queued_at
        waiter.on_result(permit)


class SimulatedPermit:
    """Raises RuntimeError if its methods are called out of order."""

    def __init__(self, admission: SimulatedAdmission, member: PoolMember) -> None:
        self._admission, self.member = admission, member
        self._state = "acquired"

    def commit(self) -> None:
        self._change_state("acquired", "committed")

    def release(self) -> None:
        self._change_state("committed", "returned")
        self._admission.return_permit(self.member)

    def rollback(self) -> None:
        self._change_state("acquired", "returned")
        self._admission.return_permit(self.member)

    def _change_state(self, expected_state: str, new_state: str) -> None:
        if self._state != expected_state:
            raise RuntimeError(f"A permit that is {self._state} cannot become {new_state}.")
        self._state = new_state


class Simulator:
    """One dispatcher and its endpoints. It is also the `RouteSource` and the `Observer` of its state machines."""

    def __init__(self, behavior: Behavior) -> None:
        self.behavior = behavior
        self.clock = FakeClock()
        self.pools: dict[str, Pool] = {}
        self.hosts: dict[str, Host] = {}
        self.channels: Sequence[Channel] = [ChannelConfig("http", "http")]
        self.agent_ids_by_session: dict[tuple[str, str, str | None], str] = {}
        self.breaker_transitions: list[tuple[str, BreakerStatus]] = []
        self.ended_attempts: list[Attempt] = []
        self.admission = SimulatedAdmission(self.clock)
        self.environment = DispatchEnvironment(self, self, Random(0), self.admission)

    def add_endpoint(self, pool: Pool, endpoint: EndpointInfo) -> PoolMember:
        self.pools[pool.name] = pool
        host = self.hosts[endpoint.agent_id] = Host(endpoint)
        member = PoolMember(host, {}, needs_slow_start=pool.has_served_calls)
        pool.members[host.agent_id] = host.members[pool.name] = member
        self.environment.subsets.clear()
        return member

    def start_call(
        self,
        pool: Pool,
        deadline_seconds: float,
        *,
        caller_name: str = "caller",
        cancel_after_seconds: float | None = None,
        machine_options: dict[str, Any] | None = None,
        **request_fields: Any,
    ) -> SimulatedCall:
        now, request = self.clock.now, CallRequest(caller_name, pool.name, Raw(), "", **request_fields)
        call = SimulatedCall(request, now, now + deadline_seconds, request.schema_version or pool.default_version)
        machine = CallStateMachine(call, pool, self.environment, UNIX_TIME_OFFSET, **(machine_options or {}))
        driver = _SimulatedDriver(self, call, machine)
        self.clock.call_at(call.deadline, driver.handle_deadline)
        if cancel_after_seconds is not None:
            self.clock.call_at(now + cancel_after_seconds, lambda: driver.perform_action(machine.cancel()))
        driver.perform_action(machine.start(now))
        return call

    def get_channels(self, pool: Pool) -> Sequence[Channel]:
        return self.channels

    def get_pool(self, name: str) -> Pool | None:
        return self.pools.get(name)

    def validate_for_fallback(self, call: SimulatedCall, pool: Pool) -> str | None:
        call.schema_version = pool.default_version
        return None

    def get_unapproved_agent_ids(self, pool: Pool) -> Iterable[str]:
        return [agent_id for agent_id, host in self.hosts.items() if pool.name in host.pending_tags]

    def record_attempt(self, call: SimulatedCall, attempt: Attempt) -> None:
        self.ended_attempts.append(attempt)

    def record_breaker_transition(self, host: Host, channel_type: str, status: BreakerStatus) -> None:
        self.breaker_transitions.append((host.agent_id, status))


class _SimulatedDriver:
    """Performs the actions of one call by scheduling events on the simulator's clock."""

    def __init__(self, simulator: Simulator, call: SimulatedCall, machine: CallStateMachine) -> None:
        self._simulator, self._clock, self._call, self._machine = simulator, simulator.clock, call, machine
        self._attempts_in_flight: list[Attempt] = []

    def perform_action(self, action: Action | None) -> None:
        clock, call, machine = self._clock, self._call, self._machine
        match action:
            case StartAttempt():
                self._start_attempt(action)
            case Complete() | Fail():
                call.terminal_actions.append(action)
                call.ended_at = clock.now
                for attempt in self._attempts_in_flight.copy():
                    if isinstance(action, Complete):
                        self._schedule_cancellation(attempt)
                    else:
                        self._end_attempt(attempt, None)
            case Wait(until):
                clock.call_at(until, lambda: self.perform_action(machine.handle_timer(clock.now)))
            case AcquirePermit(request):
                if not self._simulator.admission.request_permit(call, request, self._handle_permit):
                    self.perform_action(machine.handle_refusal(OverflowError("The queue is full."), clock.now))
            case ReadAffinity() | AssignAffinity():
                sessions = self._simulator.agent_ids_by_session
                session_key = call.request.caller_name, action.pool.name, call.request.session
                if isinstance(action, AssignAffinity) and sessions.get(session_key) == action.expected_agent_id:
                    sessions[session_key] = action.agent_id
                self.perform_action(machine.handle_affinity(sessions.get(session_key), clock.now))

    def handle_deadline(self) -> None:
        if not self._call.state.winner:  # a stream has no deadline after its first event
            self.perform_action(self._machine.handle_deadline())

    def _handle_permit(self, permit: SimulatedPermit | None) -> None:
        self.perform_action(self._machine.handle_permit(permit, self._clock.now))

    def _start_attempt(self, action: StartAttempt) -> None:
        clock, attempt = self._clock, action.attempt
        self._attempts_in_flight.append(attempt)
        reply = self._simulator.behavior(self._call, attempt)
        if reply.delivered != "no":
            attempt.mark_sent()
        if reply.first_event_seconds is not None:
            clock.call_at(clock.now + reply.first_event_seconds, partial(self._begin_stream, attempt))
        if reply.seconds < inf:
            clock.call_at(clock.now + reply.seconds, partial(self._end_attempt, attempt, reply))
        if action.hedge_at is not None:
            clock.call_at(action.hedge_at, partial(self._handle_attempt_timeout, attempt))

    def _handle_attempt_timeout(self, attempt: Attempt) -> None:
        if attempt in self._attempts_in_flight:
            self.perform_action(self._machine.handle_attempt_timeout(attempt, self._clock.now))

    def _begin_stream(self, attempt: Attempt) -> None:
        if attempt not in self._attempts_in_flight:
            return
        attempt.mark_acknowledged()
        if not self._machine.handle_stream_start(attempt, self._clock.now):
            self._end_attempt(attempt, None)
            return
        for other_attempt in self._attempts_in_flight:
            if other_attempt is not attempt:
                self._schedule_cancellation(other_attempt)

    def _schedule_cancellation(self, attempt: Attempt) -> None:
        cancel_at = self._machine.get_cancellation_time(attempt, self._clock.now)
        self._clock.call_at(cancel_at, partial(self._end_attempt, attempt, None))

    def _end_attempt(self, attempt: Attempt, reply: Reply | None) -> None:
        """End `attempt` with `reply`, or cancel it if `reply` is None."""
        if attempt not in self._attempts_in_flight:
            return
        self._attempts_in_flight.remove(attempt)
        if reply:
            attempt.outcome = reply.outcome
            if reply.delivered == "yes":
                attempt.mark_acknowledged()
            if reply.outcome is Outcome.THROTTLED:
                attempt.upstream_status, attempt.retry_after_seconds = 429, reply.retry_after_seconds
        self.perform_action(self._machine.handle_attempt_result(attempt, self._clock.now))
