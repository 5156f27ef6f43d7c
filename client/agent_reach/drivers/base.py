"""What both drivers share: performing a call's actions one after another."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.interfaces import Admission, AffinityStore, RefusalError
from agent_reach.dispatch.machine.actions import (
    AcquirePermit,
    Action,
    Complete,
    Fail,
    PreparatoryAction,
    ReadAffinity,
    StartAttempt,
    TerminalAction,
    Wait,
)
from agent_reach.dispatch.machine.state_machine import CallStateMachine


class DeadlineTimer(Protocol):
    """Cancels the task that runs a call when the call's deadline expires."""

    has_expired: bool

    def cancel_timer(self) -> None: ...


class Driver(ABC):
    """Runs the state machines of many calls.

    `run` performs a whole call. A caller that pulls a stream's events itself uses `start`, `advance`, `begin_stream`,
    `finish_attempt` and `abort_attempt` instead, with `can_hedge=False`.
    """

    def __init__(
        self,
        *,
        admission: Admission[Any] | None = None,
        affinity_store: AffinityStore[Any] | None = None,
        inspect_attempt: Callable[[Any, Attempt], None] | None = None,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        """Store the collaborators. `admission` and `affinity_store` are required if calls have limits or sessions.

        `inspect_attempt` receives the call and each attempt that has ended, before the state machine does. It may
        change the attempt, for example to fail an invalid result. `lock` is held during each event, and is required if
        several threads share pools.
        """
        self._admission, self._affinity_store = admission, affinity_store
        self._inspect_attempt = inspect_attempt
        self._lock = lock or threading.RLock()  # cheaper than a nullcontext, which is written in Python

    async def run(self, machine: CallStateMachine, deadline_timer: DeadlineTimer | None = None) -> TerminalAction:
        """Perform the call. Without a `deadline_timer`, each transport must return by the call's deadline."""
        action = self.start(machine)
        while True:
            if type(action) is not StartAttempt:  # a failing `isinstance` is several times slower
                if type(action) is Complete:
                    return action
                action = await self.advance(machine, action, deadline_timer)
                if not isinstance(action, StartAttempt):
                    return action
            if action.hedge_at is not None:
                return await self._run_with_hedging(machine, action, deadline_timer)
            call, attempt, member = machine.call, action.attempt, action.member
            if call.request.stream:
                attempt.begin_stream = partial(self.begin_stream, machine, attempt, deadline_timer)
            try:
                await member.transports[attempt.channel].send(call, member, attempt)
            except BaseException:
                self.abort_attempt(machine, attempt, deadline_timer)
                raise
            action = self.finish_attempt(machine, attempt)

    def start(self, machine: CallStateMachine) -> Action | None:
        with self._lock:
            return machine.start(time.monotonic())

    async def advance(
        self, machine: CallStateMachine, action: Action | None, deadline_timer: DeadlineTimer | None = None
    ) -> StartAttempt | TerminalAction:
        """Perform `action` and its successors until an attempt starts or the call ends. Return that action."""
        while not isinstance(action, (StartAttempt, Complete, Fail)):
            assert action, "with no attempt in flight, every event has an action"
            try:
                action = await self.perform_preparation(machine, action)
            except BaseException:
                self.abort_call(machine, deadline_timer)
                raise
        return action

    async def perform_preparation(self, machine: CallStateMachine, action: PreparatoryAction) -> Action | None:
        """Perform `action`, and return the state machine's response to its result."""
        call = machine.call
        handle_result: Callable[[float], Action | None]
        try:
            if isinstance(action, Wait):
                # An event loop's timer can fire slightly early.
                while (delay_seconds := action.until - time.monotonic()) > 0:
                    await self._sleep(delay_seconds)
                handle_result = machine.handle_timer
            elif isinstance(action, AcquirePermit):
                assert self._admission
                handle_result = partial(
                    machine.handle_permit, await self._admission.acquire_permit(call, action.request)
                )
            else:
                assert self._affinity_store
                agent_id = await (
                    self._affinity_store.get_agent_id(call, action.pool)
                    if isinstance(action, ReadAffinity)
                    else self._affinity_store.assign_agent_id(
                        call, action.pool, action.expected_agent_id, action.agent_id
                    )
                )
                handle_result = partial(machine.handle_affinity, agent_id)
        except RefusalError as refusal:
            handle_result = partial(machine.handle_refusal, refusal.error)
        with self._lock:
            return handle_result(time.monotonic())

    def begin_stream(
        self, machine: CallStateMachine, attempt: Attempt, deadline_timer: DeadlineTimer | None = None
    ) -> bool:
        """Report the first event of `attempt`, and return whether its events go to the caller.

        The deadline ends with the winner's first event. From then on, only the transport's idle timeout applies.
        """
        with self._lock:
            if deadline_timer and deadline_timer.has_expired:
                machine.handle_deadline()
            has_won = machine.handle_stream_start(attempt, time.monotonic())
        if has_won and deadline_timer:
            deadline_timer.cancel_timer()
        return has_won

    def finish_attempt(self, machine: CallStateMachine, attempt: Attempt) -> Action | None:
        """Report that the transport of `attempt` has returned, and return the next action."""
        attempt.begin_stream = None  # breaks a reference cycle
        if self._inspect_attempt:
            try:
                self._inspect_attempt(machine.call, attempt)
            except BaseException:
                with self._lock:
                    machine.cancel()
                    machine.handle_attempt_result(attempt, time.monotonic())
                raise
        with self._lock:
            return machine.handle_attempt_result(attempt, time.monotonic())

    def abort_attempt(
        self, machine: CallStateMachine, attempt: Attempt, deadline_timer: DeadlineTimer | None = None
    ) -> None:
        """End the call, because the transport of `attempt` was cancelled or raised an exception."""
        self.abort_call(machine, deadline_timer)
        self.finish_attempt(machine, attempt)

    def abort_call(self, machine: CallStateMachine, deadline_timer: DeadlineTimer | None = None) -> None:
        with self._lock:
            if deadline_timer and deadline_timer.has_expired:
                machine.handle_deadline()
            else:
                machine.cancel()

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _run_with_hedging(
        self, machine: CallStateMachine, action: StartAttempt, deadline_timer: DeadlineTimer | None
    ) -> TerminalAction:
        """Perform the rest of the call, starting with an attempt that may be hedged."""
