"""The relay's pipeline for every call: validate, shed load, apply the API key's limit, dispatch and record."""

import asyncio
import time
from functools import partial

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.machine.actions import Fail, TerminalAction
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.dispatch.pool import Pool
from agent_reach.drivers.async_driver import AsyncDriver
from reach_common.errors import Problem
from registry.auth.revocation import AccessEnforcer
from routing.call import Call
from routing.limits.limiter import LimitScope
from routing.limits.load_shedding import LoadShedder
from routing.limits.registry import LimiterRegistry
from routing.observability.recorder import Recorder
from routing.pipeline import errors
from routing.pipeline.deadline_timer import DeadlineTimer
from routing.validation import CallValidator

RETRY_BUDGET_WARNING = "The retry budget was exhausted."


class Dispatcher:
    def __init__(
        self,
        *,
        validator: CallValidator,
        load_shedder: LoadShedder,
        access_enforcer: AccessEnforcer,
        limiters: LimiterRegistry,
        environment: DispatchEnvironment,
        driver: AsyncDriver,
        recorder: Recorder,
    ) -> None:
        self._validator = validator
        self._load_shedder = load_shedder
        self._access_enforcer = access_enforcer
        self._limiters = limiters
        self._environment = environment
        self._driver = driver
        self._recorder = recorder

    async def dispatch_call(self, call: Call) -> Attempt:
        """Return the attempt that produced the result, or all the events of a stream. Raise a Problem if none did."""
        recorder = self._recorder
        if recorder.trace_exporter:
            recorder.trace_exporter.set_sampling_flag(call)
        try:
            # Yield, so that calls that arrived together pass each stage together and its code stays in the CPU cache.
            # With the matching yield before the response, this raises throughput by 10%.
            yielded_at = time.monotonic()
            await asyncio.sleep(0)
            now = time.monotonic()
            delay_seconds = self._load_shedder.estimate_delay_seconds(now - yielded_at, now)
            pool = self._validator.validate_call(call)
            if delay_seconds and delay_seconds > call.deadline - now:
                raise errors.build_load_shedding_problem(delay_seconds)
            try:
                with (
                    self._access_enforcer.create_guard(call.caller, partial(self._validator.recheck_access, call)),
                    DeadlineTimer(call.deadline) as timer,
                ):
                    if call.caller.max_concurrency or call.caller.rate_per_second:
                        result = await self._run_with_api_key_limit(call, pool, timer)
                    else:
                        result = await self._driver.run(self._create_state_machine(call, pool), timer)
            except TimeoutError:
                raise errors.build_timeout_problem(call) from None
            finally:
                if call.state.is_retry_budget_exhausted:
                    call.logged_warnings.append(RETRY_BUDGET_WARNING)
            if isinstance(result, Fail):
                raise errors.build_failure_error(call, result.failure)
        except Problem as problem:
            if problem.delivered == "no":  # a transport that raises knows only of its own attempt
                problem.delivered = call.state.delivered
            recorder.record_call_failure(call, problem)
            raise
        except asyncio.CancelledError:
            recorder.record_abandoned_call(call, call.state.delivered)
            raise
        recorder.record_call_success(call, result.attempt)
        return result.attempt

    async def close(self) -> None:
        """Cancel the attempts that lost to a hedge and are still running."""
        await self._driver.close()

    def _create_state_machine(self, call: Call, pool: Pool) -> CallStateMachine:
        return CallStateMachine(call, pool, self._environment, time.time() - time.monotonic())

    async def _run_with_api_key_limit(self, call: Call, pool: Pool, timer: DeadlineTimer) -> TerminalAction:
        caller, limiters = call.caller, self._limiters
        limiter = limiters.get_limiter_for_call(
            call, LimitScope.API_KEY, str(caller.key_id), caller.max_concurrency, caller.rate_per_second
        )
        assert limiter
        await limiters.acquire_permit([limiter], call, [], lambda: True)
        limiters.commit_permit(limiter)
        try:
            return await self._driver.run(self._create_state_machine(call, pool), timer)
        finally:
            limiters.release_permit(limiter, refund=call.queued_seconds > 0 and not call.state.attempts)
