"""In-process calls follow the capability's policy: its balancer, retries, backoff, retry budget and sessions."""

import itertools
import time
from collections import Counter
from contextlib import ExitStack

import pytest

import agent_reach
from agent_reach import Client, current_call
from agent_reach.dispatch import retry_budget
from tests.support.client_library.client_fixtures import get_statistics
from tests.support.stubs.handlers import get_outcome_code, reach_async, register_handler

NO_BREAKER = {"circuit_breaker": {"consecutive_failures": 1000, "error_rate_threshold": 1}}
NO_BACKOFF = {"retry_backoff": {"base_ms": 0}}


def read_stream(client, *args, **options):
    (event,) = client.stream(*args, **options)
    return event


every_call_style = pytest.mark.parametrize("reach", [Client.reach, reach_async, read_stream])


@pytest.fixture
def serve_handlers(admin):
    """A function that serves each handler in-process under one new capability, and returns the capability."""

    def serve_handlers(*handlers, policy, weights=()):
        capability = admin.create_capability(policy=policy)
        for handler, weight in itertools.zip_longest(handlers, weights, fillvalue=1):
            exit_stack.enter_context(register_handler(admin, capability, handler, ["in_process"], weight=weight))
        return capability

    with ExitStack() as exit_stack:
        yield serve_handlers


class FailingHandler:
    """Fails its first `failure_count` calls, and records when each call arrived."""

    def __init__(self, failure_count=10**6):
        self.failure_count, self.arrival_times, self.call_ids = failure_count, [], set()

    def __call__(self, payload):
        self.arrival_times.append(time.monotonic())
        self.call_ids.add(current_call().id)
        if len(self.arrival_times) <= self.failure_count:
            raise RuntimeError
        return "recovered"


def test_weighted_balancer_follows_the_weights(client, serve_handlers):
    capability = serve_handlers(lambda _: "a", lambda _: "b", policy={"balancer": "weighted"}, weights=[3, 1])
    assert Counter(client.reach(capability, None) for _ in range(40)) == {"a": 30, "b": 10}


@pytest.mark.parametrize(("balancer", "expected_counts"), [("least_conn", [10]), ("weighted", [5, 5])])
def test_only_least_conn_avoids_a_busy_endpoint(
    client, serve_handlers, blocking_handler, thread_pool, balancer, expected_counts
):
    def create_handler(name):
        return lambda blocks: blocking_handler(name) if blocks else name

    capability = serve_handlers(create_handler("a"), create_handler("b"), policy={"balancer": balancer})
    blocked_call = thread_pool.submit(client.reach, capability, True)
    assert blocking_handler.started.wait(30)
    counts = Counter(client.reach(capability, False) for _ in range(10))
    blocking_handler.released.set()
    assert list(counts.values()) == expected_counts
    assert counts[blocked_call.result()] == 10 - expected_counts[0]


def test_adaptive_balancer_ejects_a_failing_endpoint(client, serve_handlers):
    failing_handler = FailingHandler()
    capability = serve_handlers(failing_handler, len, len, policy={"balancer": "adaptive"} | NO_BREAKER)
    for _ in range(300):
        get_outcome_code(client, capability, "")
    assert 0 < len(failing_handler.arrival_times) < 50  # its share is 100


@every_call_style
def test_idempotent_call_fails_over_to_another_local_endpoint(client, serve_handlers, reach):
    failing_handler = FailingHandler()
    capability = serve_handlers(failing_handler, lambda _: "healthy", policy={"retry_backoff": {"base_ms": 60_000}})
    assert reach(client, capability, None, idempotent=True) == "healthy"
    assert len(failing_handler.arrival_times) == 1


@every_call_style
def test_retry_skips_an_endpoint_that_closed_during_the_call(admin, client, reach):
    capability = admin.create_capability(policy={"balancer": "weighted", "max_attempts": 2} | NO_BACKOFF)
    closed_handle = register_handler(admin, capability, lambda _: "closed", ["in_process"])

    def close_other_endpoint_and_fail(payload):
        closed_handle.close()
        raise RuntimeError

    handle = register_handler(admin, capability, close_other_endpoint_and_fail, ["in_process"], weight=100)
    with handle, pytest.raises(agent_reach.AgentFailed) as raised:
        reach(client, capability, None, idempotent=True)
    assert raised.value.problem["agent_id"] == handle.agent_id


def test_call_is_not_retried_after_its_only_endpoint_closes(admin, client):
    capability, failing_handler = admin.create_capability(policy=NO_BACKOFF), FailingHandler()

    def close_endpoint_and_fail(payload):
        handle.close()
        failing_handler(payload)

    handle = register_handler(admin, capability, close_endpoint_and_fail, ["in_process"])
    assert get_outcome_code(client, capability, idempotent=True) == "upstream_error"
    assert len(failing_handler.arrival_times) == 1


@every_call_style
def test_retry_on_the_same_endpoint_waits_for_the_backoff(client, serve_handlers, reach):
    handler = FailingHandler(failure_count=2)
    capability = serve_handlers(handler, policy={"retry_backoff": {"base_ms": 25, "multiplier": 10}})
    assert reach(client, capability, None, idempotent=True) == "recovered"
    first_time, second_time, third_time = handler.arrival_times
    assert second_time - first_time >= 0.025
    assert third_time - second_time >= 0.25
    assert len(handler.call_ids) == 1


def test_backoff_past_the_deadline_returns_the_failure(client, serve_handlers):
    handler = FailingHandler()
    capability = serve_handlers(handler, policy={"retry_backoff": {"base_ms": 60_000}})
    assert get_outcome_code(client, capability, idempotent=True, timeout_ms=30_000) == "upstream_error"
    assert len(handler.arrival_times) == 1


@pytest.mark.parametrize(("idempotent", "expected_attempts"), [(True, 4), (False, 1)])
def test_only_idempotent_calls_are_retried_up_to_max_attempts(client, serve_handlers, idempotent, expected_attempts):
    handler = FailingHandler()
    capability = serve_handlers(handler, policy={"max_attempts": 4} | NO_BACKOFF)
    with pytest.raises(agent_reach.AgentFailed) as raised:
        client.reach(capability, None, idempotent=idempotent)
    assert len(handler.arrival_times) == expected_attempts
    assert raised.value.problem["attempts"] == expected_attempts
    assert isinstance(raised.value.__cause__, RuntimeError)


def test_retry_budget_limits_retries(client, serve_handlers, monkeypatch):
    monkeypatch.setattr(retry_budget, "DECAY_SECONDS", float("inf"))
    handler, call_count = FailingHandler(), 32
    capability = serve_handlers(handler, policy=NO_BACKOFF | NO_BREAKER)
    for _ in range(call_count):
        assert get_outcome_code(client, capability, idempotent=True) == "upstream_error"
    retry_count = len(handler.arrival_times) - call_count
    assert retry_count == retry_budget.MIN_RETRIES + int(retry_budget.RETRY_RATIO * call_count)


def test_retried_call_is_reported_as_one_call(admin, shared_deployment, client):
    capability = admin.create_capability(policy=NO_BACKOFF)
    with register_handler(admin, capability, FailingHandler(failure_count=1), ["in_process"]) as handle:
        client.reach(capability, None, idempotent=True)
    assert get_statistics(shared_deployment, admin, capability, "capability")["outcomes"] == {"ok": 1}
    assert admin.get("/api/statistics?kind=attempt")[handle.agent_id]["outcomes"] == {"ok": 1, "error": 1}


@every_call_style
def test_each_session_stays_on_one_endpoint(client, serve_handlers, reach):
    capability = serve_handlers(lambda _: "a", lambda _: "b", policy={"balancer": "weighted"})
    first_results = {reach(client, capability, None, session="first") for _ in range(4)}
    second_results = {reach(client, capability, None, session="second") for _ in range(4)}
    assert sorted([*first_results, *second_results]) == ["a", "b"]


def test_sticky_session_keeps_a_caller_on_one_endpoint(client, serve_handlers):
    capability = serve_handlers(lambda _: "a", lambda _: "b", policy={"sticky_session": True})
    assert len({client.reach(capability, None) for _ in range(6)}) == 1


def test_session_moves_when_its_endpoint_closes(admin, client, capability):
    handles = {name: register_handler(admin, capability, lambda _, name=name: name, ["in_process"]) for name in "ab"}
    handles.pop(client.reach(capability, None, session="s")).close()
    ((remaining_name, remaining_handle),) = handles.items()
    with remaining_handle:
        assert client.reach(capability, None, session="s") == remaining_name
