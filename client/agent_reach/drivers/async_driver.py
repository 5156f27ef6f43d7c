"""The driver for callers on an event loop.

An attempt is awaited inline, with no task or timer, unless it may be hedged. Such an attempt needs its own task from
the start: if it loses, it keeps running after the call has returned, and a running coroutine cannot change tasks.
"""

import asyncio
import time
from functools import cached_property, partial

from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.machine.actions import Action, Complete, Fail, PreparatoryAction, StartAttempt, TerminalAction
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.drivers.base import DeadlineTimer, Driver


class AsyncDriver(Driver):
    @cached_property
    def background_tasks(self) -> BackgroundTasks:
        """The tasks that have lost to a winning attempt, and may outlive their call."""
        return BackgroundTasks()

    async def close(self) -> None:
        await self.background_tasks.cancel_all()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(max(seconds, 0.001))  # uvloop rounds a shorter delay to zero

    async def _run_with_hedging(
        self, machine: CallStateMachine, action: StartAttempt, deadline_timer: DeadlineTimer | None
    ) -> TerminalAction:
        return await _HedgedCall(self, machine, deadline_timer).run(action)

    def report_attempt_timeout(self, machine: CallStateMachine, attempt: Attempt) -> Action | None:
        with self._lock:
            return machine.handle_attempt_timeout(attempt, time.monotonic())


class _HedgedCall:
    """Performs each action of one call in a task of its own."""

    def __init__(self, driver: AsyncDriver, machine: CallStateMachine, deadline_timer: DeadlineTimer | None) -> None:
        self._driver, self._machine, self._deadline_timer = driver, machine, deadline_timer
        self._loop = asyncio.get_running_loop()
        self._completion: asyncio.Future[TerminalAction] = self._loop.create_future()
        self._attempt_tasks: dict[Attempt, asyncio.Task[None]] = {}  # the attempts that have not been reported yet
        self._timers: dict[Attempt, asyncio.TimerHandle] = {}  # for the hedge, or for the end of the grace period
        self._preparation_task: asyncio.Task[None] | None = None
        self._has_released_losers = False

    async def run(self, action: StartAttempt) -> TerminalAction:
        self._perform_action(action)
        try:
            return await self._completion
        except BaseException:
            self._driver.abort_call(self._machine, self._deadline_timer)
            raise
        finally:
            await self._cancel_remaining_tasks()

    async def _cancel_remaining_tasks(self) -> None:
        """Cancel all but the released losers, and wait until they are reported, so that the call's state is final."""
        winner = self._machine.call.state.winner
        tasks = [
            task for attempt, task in self._attempt_tasks.items() if attempt is winner or not self._has_released_losers
        ]
        if self._preparation_task:
            tasks.append(self._preparation_task)
        if tasks:
            for task in tasks:
                self._driver.background_tasks.add(task).cancel()
            await asyncio.wait(tasks)

    def _perform_action(self, action: Action | None) -> None:
        if isinstance(action, StartAttempt):
            attempt = action.attempt
            task = self._attempt_tasks[attempt] = self._loop.create_task(self._run_attempt(action))
            task.add_done_callback(partial(self._report_if_cancelled, attempt))
            if action.hedge_at is not None:
                delay_seconds = action.hedge_at - time.monotonic()
                self._timers[attempt] = self._loop.call_later(delay_seconds, self._handle_attempt_timeout, attempt)
        elif isinstance(action, (Complete, Fail)):
            if isinstance(action, Complete):
                self._release_losers()
            if not self._completion.done():
                self._completion.set_result(action)
        elif action:
            self._preparation_task = self._loop.create_task(self._run_preparation(action))

    async def _run_preparation(self, action: PreparatoryAction) -> None:
        try:
            next_action = await self._driver.perform_preparation(self._machine, action)
        except Exception as error:
            self._fail_with_exception(error)
        else:
            self._preparation_task = None
            self._perform_action(next_action)

    async def _run_attempt(self, action: StartAttempt) -> None:
        call, attempt, member = self._machine.call, action.attempt, action.member
        if call.request.stream:
            attempt.begin_stream = partial(self._begin_stream, attempt)
        try:
            await member.transports[attempt.channel].send(call, member, attempt)
        except Exception as error:
            self._handle_attempt_exception(attempt, error)
        self._report_attempt(attempt)

    def _report_if_cancelled(self, attempt: Attempt, _: asyncio.Task[None]) -> None:
        """Report a cancelled attempt. Its task cannot, because it may have been cancelled before it started."""
        if attempt in self._attempt_tasks:
            self._report_attempt(attempt)

    def _report_attempt(self, attempt: Attempt) -> None:
        del self._attempt_tasks[attempt]
        self._cancel_timer(attempt)
        self._abort_if_cancelled()
        try:
            self._perform_action(self._driver.finish_attempt(self._machine, attempt))
        except Exception as error:
            self._handle_attempt_exception(attempt, error)

    def _handle_attempt_timeout(self, attempt: Attempt) -> None:
        self._abort_if_cancelled()
        self._perform_action(self._driver.report_attempt_timeout(self._machine, attempt))

    def _begin_stream(self, attempt: Attempt) -> bool:
        self._abort_if_cancelled()
        has_won = self._driver.begin_stream(self._machine, attempt, self._deadline_timer)
        if has_won:
            self._release_losers()
        return has_won

    def _abort_if_cancelled(self) -> None:
        """Tell the state machine of a cancellation that `run` will only see in the next event loop iteration."""
        if self._completion.cancelled():
            self._driver.abort_call(self._machine, self._deadline_timer)

    def _release_losers(self) -> None:
        """Move everything but the winner to the background, and cancel it when the state machine says."""
        if self._has_released_losers:
            return
        self._has_released_losers = True
        if self._preparation_task:
            self._driver.background_tasks.add(self._preparation_task).cancel()
            self._preparation_task = None
        for attempt, task in self._attempt_tasks.items():
            self._cancel_timer(attempt)
            if attempt is not self._machine.call.state.winner:
                self._driver.background_tasks.add(task)
                now = time.monotonic()
                if (delay_seconds := self._machine.get_cancellation_time(attempt, now) - now) > 0:
                    self._timers[attempt] = self._loop.call_later(delay_seconds, task.cancel)
                else:
                    task.cancel()

    def _cancel_timer(self, attempt: Attempt) -> None:
        if timer := self._timers.pop(attempt, None):
            timer.cancel()

    def _handle_attempt_exception(self, attempt: Attempt, error: Exception) -> None:
        if self._machine.call.state.winner in (None, attempt):  # a loser cannot affect the call
            self._fail_with_exception(error)

    def _fail_with_exception(self, error: Exception) -> None:
        self._driver.abort_call(self._machine, self._deadline_timer)
        if not self._completion.done():
            self._completion.set_exception(error)
