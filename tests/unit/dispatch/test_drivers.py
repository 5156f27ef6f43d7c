import asyncio
import threading
import time
from random import Random
from unittest.mock import Mock

import pytest
from msgspec import Raw

from agent_reach.concurrency.sync_bridge import run_blocking
from agent_reach.dispatch.call import BaseCall, CallRequest
from agent_reach.dispatch.machine.actions import Complete, StartAttempt
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.failures import FailureCode
from agent_reach.dispatch.machine.state_machine import CallStateMachine
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import ChannelConfig, EndpointInfo, Host, PoolMember
from agent_reach.drivers.blocking_driver import BlockingDriver
from benchmarks.support.simulator import Reply
from reach_common.errors import Problem
from routing.dispatcher import RETRY_BUDGET_WARNING
from tests.support.stubs.scripted_dispatcher import ScriptedDispatcher
from tests.support.stubs.scripted_pool import HANG, REJECTION, SERVER_ERROR, SUCCESS, build_pool
from tests.support.virtual_time import virtual_time


async def create_warm_relay(first_reply, second_reply, *, stream=False, **endpoint_fields):
    """Return a dispatcher whose idempotent pool hedges after 2 s, and its transports in the order of selection."""
    relay = ScriptedDispatcher()
    pool = relay.add_pool(idempotent=True, policy={"balancer": "weighted"})
    first, second = (relay.add_endpoint(agent_id, **endpoint_fields) for agent_id in "ab")
    for _ in range(50):
        await relay.run_call(stream=stream)
    for member in pool.members.values():
        member.credit = 0
    first.reply, second.reply = first_reply, second_reply
    return relay, first, second


def assert_resources_are_returned(relay):
    assert {host.in_flight for host in relay.table.hosts.values()} == {0}
    assert relay.count_held_permits() == 0
    assert asyncio.all_tasks() == {asyncio.current_task()}


class TestAsyncDriver:
    @virtual_time
    async def test_attempt_that_cannot_be_hedged_runs_in_callers_task(self):
        relay, first, _ = await create_warm_relay(SUCCESS, SUCCESS)
        await relay.run_call(idempotent=False)
        assert first.tasks[-1] is asyncio.current_task()

    @virtual_time
    async def test_retry_waits_for_backoff(self):
        relay = ScriptedDispatcher()
        transport = relay.add_endpoint("a", SERVER_ERROR)
        await relay.run_call(idempotent=True)
        offsets = [start_time - transport.start_times[0] for start_time in transport.start_times]
        assert offsets == pytest.approx([0, 0.21, 0.52], abs=0.003)

    @virtual_time
    async def test_hedge_starts_at_attempt_timeout(self):
        relay, first, second = await create_warm_relay(HANG, SUCCESS)
        assert (await relay.run_call()).agent_id == "b"
        assert second.start_times[-1] - first.start_times[-1] == pytest.approx(2)

    @virtual_time
    async def test_loser_outlives_call_until_twice_its_timeout(self):
        relay, first, _ = await create_warm_relay(HANG, SUCCESS, max_concurrency=1)
        await relay.run_call()
        await asyncio.sleep(1.9)
        assert first.in_flight_count == 1
        await asyncio.sleep(0.2)
        assert_resources_are_returned(relay)

    @virtual_time
    async def test_close_cancels_losers(self):
        relay, *_ = await create_warm_relay(HANG, SUCCESS, max_concurrency=1)
        await relay.run_call()
        await relay.dispatcher.close()
        assert_resources_are_returned(relay)

    @virtual_time
    async def test_deadline_cancels_all_attempts(self):
        relay, *_ = await create_warm_relay(HANG, HANG, max_concurrency=1)
        problem = await relay.run_call(timeout_ms=10_000)
        assert problem.code == "timeout"
        assert problem.extensions["attempts"] == 2
        assert [call.args[1].outcome for call in relay.recorder.record_attempt.mock_calls[-2:]] == [Outcome.TIMEOUT] * 2
        assert_resources_are_returned(relay)

    @virtual_time
    async def test_timeout_logs_that_retry_budget_denied_hedge(self):
        relay, *_ = await create_warm_relay(HANG, SUCCESS)
        relay.table.pools["primary"].retry_budgets["normal"] = Mock(try_withdraw=lambda now: False)
        assert (await relay.run_call(timeout_ms=10_000)).code == "timeout"
        call, _ = relay.recorder.record_call_failure.call_args.args
        assert call.logged_warnings == [RETRY_BUDGET_WARNING]

    @virtual_time
    async def test_rejection_cancels_other_attempts(self):
        relay, *_ = await create_warm_relay(HANG, REJECTION)
        assert (await relay.run_call()).code == "rejected"
        assert_resources_are_returned(relay)

    @pytest.mark.parametrize("idempotent", [False, True])
    @pytest.mark.parametrize("iteration_count", range(1, 6))
    @virtual_time
    async def test_cancellation_in_any_loop_iteration_returns_resources(self, idempotent, iteration_count):
        relay, *_ = await create_warm_relay(HANG, HANG, max_concurrency=1)
        task = asyncio.create_task(relay.run_call(idempotent=idempotent))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert_resources_are_returned(relay)

    @virtual_time
    async def test_winner_removes_queued_hedge_from_queue(self):
        relay, *_ = await create_warm_relay(Reply(3), Reply(4), max_concurrency=1)
        blocker = relay.start_calls(1, pinned_agent_id="b")
        call = relay.start_calls(1, pinned_agent_id=None)
        await asyncio.sleep(2.5)
        assert relay.limiters.count_backlog() == {"b": 1}
        assert (await call)[0].agent_id == "a"
        await asyncio.sleep(0.1)
        assert relay.limiters.count_backlog() == {}
        await blocker
        assert_resources_are_returned(relay)

    @pytest.mark.parametrize("idempotent", [False, True])
    @virtual_time
    async def test_transport_exception_propagates_after_accounting(self, idempotent):
        relay, first, _ = await create_warm_relay(SUCCESS, SUCCESS, max_concurrency=1)
        first.error = ZeroDivisionError()
        with pytest.raises(ZeroDivisionError):
            await relay.run_call(idempotent=idempotent)
        assert_resources_are_returned(relay)

    @virtual_time
    async def test_problem_from_retry_reports_earlier_delivery(self):
        relay, _, second = await create_warm_relay(SERVER_ERROR, SUCCESS)
        second.error = Problem("rejected", "Nothing was sent.")
        assert (await relay.run_call()).delivered == "yes"

    @virtual_time
    async def test_exception_of_loser_does_not_affect_stream(self):
        relay, first, _ = await create_warm_relay(Reply(3), Reply(9, first_event_seconds=0.1), stream=True)
        first.error = ZeroDivisionError()
        assert (await relay.run_call(stream=True)).agent_id == "b"

    @pytest.mark.parametrize("idempotent", [False, True])
    @virtual_time
    async def test_first_event_cancels_deadline(self, idempotent):
        relay, *_ = await create_warm_relay(Reply(60, first_event_seconds=0.1), SUCCESS, stream=True)
        assert (await relay.run_call(stream=True, timeout_ms=5000, idempotent=idempotent)).agent_id == "a"


class ImmediateTransport:
    """Ends each attempt with the next of `outcomes`, without suspending."""

    def __init__(self, *outcomes):
        self._outcomes = iter(outcomes)

    async def send(self, call, member, attempt):
        attempt.mark_sent()
        attempt.outcome = next(self._outcomes)


def create_machine(transport, *, deadline_seconds=60, observer=None, **request_fields):
    pool = build_pool("primary")
    pool.members["a"] = PoolMember(Host(EndpointInfo("a")), {"http": transport})
    routes = Mock(get_channels=lambda pool: [ChannelConfig("http", "http")])
    now = time.monotonic()
    call = BaseCall(CallRequest("caller", pool.name, Raw(), "", **request_fields), now, now + deadline_seconds)
    return CallStateMachine(call, pool, DispatchEnvironment(routes, observer or Mock(), Random(0)), 0, can_hedge=False)


class TestBlockingDriver:
    def test_backoff_blocks_thread_without_event_loop(self, monkeypatch):
        delays = []
        monkeypatch.setattr(time, "sleep", delays.append)
        monkeypatch.setattr(time, "monotonic", lambda: sum(delays))
        machine = create_machine(ImmediateTransport(Outcome.ERROR, Outcome.ERROR, Outcome.OK), idempotent=True)
        assert isinstance(run_blocking(BlockingDriver().run(machine)), Complete)
        assert delays == pytest.approx([0.2, 0.3])

    def test_attempt_abandoned_at_deadline_fails_call(self):
        machine = create_machine(ImmediateTransport(Outcome.ABANDONED), deadline_seconds=0, idempotent=True)
        assert run_blocking(BlockingDriver().run(machine)).failure.code is FailureCode.DEADLINE_EXCEEDED

    def test_lock_is_held_during_events_but_not_during_send(self):
        lock, lock_states = threading.Lock(), {}

        class LockCheckingTransport(ImmediateTransport):
            async def send(self, call, member, attempt):
                lock_states["send"] = lock.locked()
                await super().send(call, member, attempt)

        observer = Mock(record_attempt=lambda call, attempt: lock_states.update(event=lock.locked()))
        run_blocking(
            BlockingDriver(lock=lock).run(create_machine(LockCheckingTransport(Outcome.OK), observer=observer))
        )
        assert lock_states == {"send": False, "event": True}

    def test_inspection_can_fail_successful_attempt(self):
        driver = BlockingDriver(inspect_attempt=lambda call, attempt: attempt.mark_failed(Outcome.INVALID_RESULT, ""))
        machine = create_machine(ImmediateTransport(Outcome.OK))
        assert run_blocking(driver.run(machine)).failure.attempt.outcome is Outcome.INVALID_RESULT

    def test_inspection_error_still_ends_attempt(self):
        driver = BlockingDriver(inspect_attempt=Mock(side_effect=ZeroDivisionError))
        machine = create_machine(ImmediateTransport(Outcome.OK))
        with pytest.raises(ZeroDivisionError):
            run_blocking(driver.run(machine))
        assert machine.call.state.pool.members["a"].host.in_flight == 0

    def test_caller_can_perform_streamed_attempt_itself(self):
        driver, machine = BlockingDriver(), create_machine(None, stream=True)
        action = run_blocking(driver.advance(machine, driver.start(machine)))
        assert isinstance(action, StartAttempt)
        assert driver.begin_stream(machine, action.attempt)
        action.attempt.outcome = Outcome.OK
        assert driver.finish_attempt(machine, action.attempt) == Complete(action.attempt)
