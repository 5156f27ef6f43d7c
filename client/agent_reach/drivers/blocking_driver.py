"""The driver for callers that have no event loop."""

import time

from agent_reach.dispatch.machine.actions import StartAttempt, TerminalAction
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.drivers.base import DeadlineTimer, Driver


class BlockingDriver(Driver):
    """Blocks the calling thread instead of suspending, so `sync_bridge.run_blocking` can run its coroutines.

    Its transports and collaborators must not suspend either. Its state machines need `can_hedge=False`.
    """

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def _run_with_hedging(
        self, machine: CallStateMachine, action: StartAttempt, deadline_timer: DeadlineTimer | None
    ) -> TerminalAction:
        self.abort_attempt(machine, action.attempt)
        raise ValueError("BlockingDriver requires a CallStateMachine with can_hedge=False.")
