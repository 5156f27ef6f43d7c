"""Invariants of the state machine, over seeded random workloads."""

from collections import Counter
from functools import cache
from math import inf
from random import Random

import pytest

from agent_reach.dispatch.machine.actions import Complete, Fail
from agent_reach.dispatch.machine.failures import FailureCode
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import ChannelConfig
from benchmarks.support.simulator import Reply
from tests.support.stubs.scripted_pool import BREAKER_DISABLED, ScriptedPool, build_pool

SEEDS = range(40)
CALL_COUNT = 80
FAILURES = [
    (Outcome.ERROR, "yes"),
    (Outcome.ERROR, "unknown"),
    (Outcome.ERROR, "no"),
    (Outcome.UNREACHABLE, "no"),
    (Outcome.REJECTED, "yes"),
    (Outcome.THROTTLED, "yes"),
    (Outcome.INVALID_RESULT, "yes"),
]


def generate_reply(random, call):
    seconds = random.choice([0, 0.01, 0.01, 0.2, 0.5, 3, inf])
    outcome, delivered = (Outcome.OK, "yes") if random.random() < 0.6 else random.choice(FAILURES)
    has_events = call.request.stream and delivered == "yes" and seconds < inf
    first_event_seconds = seconds * random.random() if has_events else None
    return Reply(seconds, outcome, delivered, random.choice([None, 0.5, 5]), first_event_seconds)


def generate_pool(random):
    policy = {
        "balancer": random.choice(["adaptive", "weighted", "least_conn"]),
        "max_attempts": random.randint(1, 4),
        "timeout": {"base_timeout_ms": 300, "dynamic_enabled": False},
        **random.choice([BREAKER_DISABLED, {"circuit_breaker": {"open_state_seconds": 1}}]),
    }
    scripted = ScriptedPool(policy=policy, idempotent=random.random() < 0.5, fallback="fallback")
    scripted.simulator.channels = [ChannelConfig("http", "http"), ChannelConfig("mq", "mq")]
    scripted.simulator.admission.max_queue_length = random.choice([2, inf])
    fallback = build_pool("fallback", policy)
    for index in range(random.choice([2, 3, 3, 4, 6, 24])):
        scripted.add_endpoint(
            str(index),
            lambda call, _: generate_reply(random, call),
            pool=fallback if index == 0 else None,
            max_concurrency=random.choice([None, 1, 3]),
            supported_channels=random.choice([("http",), ("http",), ("mq",), ("http", "mq")]),
        )
    if len(scripted.pool.members) < 10:
        scripted.warm_up()
        scripted.warm_up(stream=True)
    return scripted


@cache
def run_workload(seed):
    """Return the pool and its calls, after every call and attempt has ended."""
    random = Random(seed)
    scripted, calls = generate_pool(random), []
    scripted.simulator.ended_attempts.clear()
    for _ in range(CALL_COUNT):
        scripted.advance_clock(random.expovariate(4))
        if random.random() < 0.1:
            scripted.update_endpoint(random.choice(list(scripted.replies)), drained=random.random() < 0.3)
        call = scripted.start_call(
            deadline_seconds=random.choice([0.1, 1, 4]),
            cancel_after_seconds=random.choice([None, None, None, random.random()]),
            idempotent=random.choice([None, True, False]),
            session=random.choice([None, None, None, "user"]),
            stream=random.random() < 0.3,
        )
        calls.append(call)
    scripted.clock.run_while(lambda: True)
    return scripted, calls


def list_delivered_attempts(call):
    return [attempt for attempt in call.state.attempts if attempt.delivered != "no"]


@pytest.fixture(scope="module")
def calls():
    return [call for seed in SEEDS for call in run_workload(seed)[1]]


def test_workloads_reach_every_result(calls):
    actions = [call.terminal_actions[0] for call in calls]
    assert {action.failure.code for action in actions if isinstance(action, Fail)} == set(FailureCode)
    assert sum(isinstance(action, Complete) for action in actions) > 500


def test_workloads_include_hedges(calls):
    def is_hedged(attempts):
        return (
            len(attempts) > 1 and attempts[1].started_at < attempts[0].started_at + attempts[0].latency_seconds - 1e-6
        )

    assert sum(is_hedged(call.state.attempts) for call in calls) > 50


def test_each_call_has_one_terminal_action(calls):
    assert {len(call.terminal_actions) for call in calls} == {1}


def test_call_that_may_have_run_is_resent_only_if_idempotent(calls):
    for call in calls:
        if not call.state.is_idempotent:
            assert [attempt.delivered for attempt in call.state.attempts[:-1] if attempt.delivered != "no"] == []


def test_delivered_attempts_do_not_exceed_max_attempts(calls):
    for call in calls:
        assert len(list_delivered_attempts(call)) <= call.state.pool.policy.max_attempts


def test_delivered_attempts_share_one_pool_and_channel(calls):
    for call in calls:
        assert len({(attempt.capability, attempt.channel) for attempt in list_delivered_attempts(call)}) <= 1


def test_no_attempt_starts_after_call_has_ended(calls):
    for call in calls:
        assert all(attempt.started_at <= min(call.ended_at, call.deadline) for attempt in call.state.attempts)


def test_only_started_stream_outlives_deadline(calls):
    for call in calls:
        assert call.ended_at <= call.deadline or (call.request.stream and call.state.winner)


def test_completed_call_returns_successful_winner(calls):
    for call in calls:
        if isinstance(action := call.terminal_actions[0], Complete):
            assert action.attempt is call.state.winner
            assert action.attempt.outcome is Outcome.OK


def test_error_that_promises_no_delivery_is_accurate(calls):
    undelivered_codes = {FailureCode.NO_ENDPOINT, FailureCode.THROTTLED, FailureCode.QUEUE_TIMEOUT, FailureCode.REFUSED}
    for call in calls:
        if isinstance(action := call.terminal_actions[0], Fail) and action.failure.code in undelivered_codes:
            assert call.state.delivered == "no"


@pytest.mark.parametrize("seed", SEEDS)
def test_permits_and_in_flight_counts_are_returned(seed):
    scripted, calls = run_workload(seed)
    simulator = scripted.simulator
    assert set(simulator.admission.acquired_counts.values()) <= {0}
    assert {host.in_flight for host in simulator.hosts.values()} == {0}
    assert {member.in_flight for pool in simulator.pools.values() for member in pool.members.values()} == {0}
    assert Counter(simulator.ended_attempts) == Counter(attempt for call in calls for attempt in call.state.attempts)
