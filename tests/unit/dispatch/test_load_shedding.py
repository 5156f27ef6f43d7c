import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach_common.errors import Problem
from routing.limits.load_shedding import LoadShedder
from tests.support.stubs.scripted_dispatcher import ScriptedDispatcher
from tests.support.virtual_time import virtual_time

LONG_TIMEOUT_MS = 3_600_000


def estimate_delays(lags, calls_per_iteration, idle_seconds=0):
    """Return the largest estimated delay in each event loop iteration, which takes the corresponding lag."""
    load_shedder, now, delays = LoadShedder(), 1000, []
    for lag in lags:
        now += lag + idle_seconds
        delays.append(max([load_shedder.estimate_delay_seconds(lag, now) for _ in range(calls_per_iteration)]))
    return delays


stall_lists = st.lists(st.floats(0.005, 60), min_size=1)


@given(stall_lists, st.integers(1, 100))
def test_stalls_between_fast_iterations_add_no_delay(stalls, call_count):
    assert max(estimate_delays([lag for stall in stalls for lag in (0.001, stall)], call_count)) == 0


@given(stall_lists, st.integers(1, 100))
def test_bursts_between_idle_periods_add_no_delay(stalls, call_count):
    assert max(estimate_delays(stalls, call_count, idle_seconds=61)) == 0


@given(st.floats(0.01, 60))
def test_single_stall_is_capped_at_sustained_lag(stall):
    assert max(estimate_delays([0.01] * 100 + [stall] + [0.01] * 100, 20)) == 0.08


def test_sustained_lag_counts_until_one_iteration_is_fast():
    assert estimate_delays([0.125] * 5 + [0.004, 0.125], 30) == [0, 0, 0, 1, 1, 0, 0]


def test_few_lagged_calls_are_not_overload():
    assert estimate_delays([0.125] * 21, 1) == [0] * 20 + [1]


@pytest.mark.parametrize(("timeout_ms", "expected_code"), [(50, "overloaded"), (LONG_TIMEOUT_MS, "no_endpoint")])
@virtual_time
async def test_overloaded_relay_sheds_only_calls_that_cannot_finish(timeout_ms, expected_code):
    relay, loop = ScriptedDispatcher(), asyncio.get_running_loop()
    relay.add_pool()
    for call_timeout_ms in [LONG_TIMEOUT_MS] * 40 + [timeout_ms]:
        loop.call_soon(loop.simulate_stall, 0.02)
        problem = await relay.run_call(timeout_ms=call_timeout_ms)
    assert problem.code == expected_code
    assert problem.delivered == "no"


@virtual_time
async def test_idle_relay_does_not_shed_call_with_expired_deadline():
    relay = ScriptedDispatcher()
    relay.add_pool()
    call = relay.create_call(timeout_ms=1)
    call.started_at -= 1
    with pytest.raises(Problem) as raised:
        await relay.dispatcher.dispatch_call(call)
    assert raised.value.code == "no_endpoint"
