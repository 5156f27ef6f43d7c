"""Routing rules that take a sequence of calls to observe."""

from collections import Counter

import pytest

from agent_reach.dispatch.explanation import collect_skip_reasons
from agent_reach.dispatch.machine.failures import FailureCode
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.skip_reasons import SkipCode
from benchmarks.support.simulator import Reply
from tests.support.stubs.scripted_pool import (
    BREAKER_DISABLED,
    CONNECTION_REFUSED,
    HANG,
    REJECTION,
    SERVER_ERROR,
    SUCCESS,
    ScriptedPool,
    get_result,
    list_attempted_ids,
)

WEIGHTED = {"balancer": "weighted"}


def count_results_per_round(results, round_size):
    return [Counter(results[start : start + round_size]) for start in range(0, len(results), round_size)]


def count_attempts(calls, agent_id):
    return sum(list_attempted_ids(call).count(agent_id) for call in calls)


class TestLoadBalancing:
    @pytest.mark.parametrize("balancer", ["adaptive", "weighted", "least_conn"])
    def test_equal_endpoints_get_one_call_in_every_round(self, balancer):
        results = ScriptedPool("abc", policy={"balancer": balancer}).collect_results(90)
        assert count_results_per_round(results, 3) == [{"a": 1, "b": 1, "c": 1}] * 30

    @pytest.mark.parametrize("balancer", ["adaptive", "weighted"])
    def test_calls_follow_weights_in_every_round(self, balancer):
        scripted = ScriptedPool(policy={"balancer": balancer})
        for agent_id, weight in {"a": 1, "b": 2, "c": 2}.items():
            scripted.add_endpoint(agent_id, weight=weight)
        assert count_results_per_round(scripted.collect_results(100), 5) == [{"a": 1, "b": 2, "c": 2}] * 20

    @pytest.mark.parametrize("fault", [SERVER_ERROR, Reply(0.7), HANG], ids=["failing", "slow", "hung"])
    def test_outlier_is_ejected_within_four_calls(self, fault):
        scripted = ScriptedPool("abc")
        scripted.collect_results(90)
        scripted.replies["a"] = fault
        calls = [scripted.run_call(deadline_seconds=1.05) for _ in range(90)]
        assert 1 <= count_attempts(calls, "a") <= 4
        assert collect_skip_reasons(calls[-1])["a"].code is SkipCode.EJECTED

    def test_endpoint_that_joins_active_pool_has_slow_start(self):
        scripted = ScriptedPool("a", policy=WEIGHTED)
        scripted.run_call()
        scripted.add_endpoint("b")
        first_round, *_, last_round = count_results_per_round(scripted.collect_results(300), 50)
        assert 1 <= first_round["b"] <= 12
        assert last_round["b"] == 25

    def test_prefer_is_overridden_when_preferred_endpoints_fail(self):
        scripted = ScriptedPool()
        for agent_id, zone in {"a": "east", "b": "east", "c": "west"}.items():
            scripted.add_endpoint(agent_id, metadata={"dc": zone})
        assert set(scripted.collect_results(6, prefer={"dc": "east"})) == {"a", "b"}
        scripted.replies.update(a=CONNECTION_REFUSED, b=SERVER_ERROR)
        result_counts = Counter(scripted.collect_results(30, prefer={"dc": "east"}))
        assert result_counts.keys() == {"c", FailureCode.ATTEMPT_FAILED}
        assert result_counts[FailureCode.ATTEMPT_FAILED] <= 5

    def test_allowed_members_restrict_selection(self):
        scripted = ScriptedPool("abc")
        allowed_members = {agent_id: scripted.pool.members[agent_id] for agent_id in "bc"}
        machine_options = {"get_allowed_members": lambda: allowed_members}
        assert scripted.collect_results(4, machine_options=machine_options) == list("bcbc")


class TestLargePool:
    @pytest.fixture
    def scripted(self):
        scripted = ScriptedPool()
        for index in range(24):
            scripted.add_endpoint(str(index), metadata={"index": index}, max_concurrency=5 if index % 2 else None)
        return scripted

    @pytest.mark.parametrize("option", ["require", "prefer"])
    def test_metadata_selects_one_endpoint(self, scripted, option):
        assert scripted.collect_results(6, **{option: {"index": 7}}) == ["7"] * 6

    def test_every_endpoint_gets_calls(self, scripted):
        assert set(scripted.collect_results(120)) == scripted.pool.members.keys()

    def test_pinned_call_reaches_its_endpoint(self, scripted):
        assert scripted.collect_results(3, pinned_agent_id="7") == ["7"] * 3

    def test_session_moves_once_when_its_endpoint_is_drained(self, scripted):
        (first_id,) = set(scripted.collect_results(6, session="user"))
        scripted.update_endpoint(first_id, drained=True)
        (second_id,) = set(scripted.collect_results(6, session="user"))
        assert second_id in scripted.pool.members.keys() - {first_id}

    def test_drained_endpoint_gets_no_calls(self, scripted):
        scripted.update_endpoint("7", drained=True)
        assert set(scripted.collect_results(120)) == scripted.pool.members.keys() - {"7"}

    def test_default_skip_reasons_cover_only_the_subset(self, scripted):
        assert len(collect_skip_reasons(scripted.run_call())) == 7


class TestCircuitBreaker:
    @pytest.fixture
    def tripped(self):
        """A pool whose only endpoint has an open breaker, and one earlier call that succeeds after 40 s."""
        scripted = ScriptedPool()
        scripted.add_endpoint("a", Reply(40))
        scripted.early_call = scripted.start_call()
        scripted.replies["a"] = SERVER_ERROR
        scripted.collect_results(5)
        return scripted

    def test_each_transition_is_reported(self, tripped):
        tripped.replies["a"] = SUCCESS
        tripped.advance_clock(30)
        assert get_result(tripped.run_call()) == "a"
        assert [status.state for _, status in tripped.simulator.breaker_transitions] == ["open", "half_open", "closed"]

    def test_success_from_before_trip_does_not_close_breaker(self, tripped):
        tripped.wait_for_calls(tripped.early_call)
        assert get_result(tripped.early_call) == "a"
        assert tripped.get_breaker_status("a").state == "open"

    def test_only_one_probe_is_in_flight(self, tripped):
        tripped.replies["a"] = SUCCESS
        tripped.advance_clock(30)
        calls = [tripped.start_call() for _ in range(4)]
        tripped.wait_for_calls(*calls)
        assert [get_result(call) for call in calls] == ["a", *[FailureCode.NO_ENDPOINT] * 3]
        assert tripped.get_breaker_status("a").state == "closed"

    @pytest.mark.parametrize("reply", [HANG, REJECTION], ids=["cancelled", "rejected"])
    def test_inconclusive_probe_allows_another(self, tripped, reply):
        tripped.replies["a"] = reply
        tripped.advance_clock(30)
        tripped.run_call(cancel_after_seconds=0.1)
        assert tripped.get_breaker_status("a").state == "half_open"
        tripped.replies["a"] = SUCCESS
        assert get_result(tripped.run_call()) == "a"

    def test_first_event_of_streamed_probe_closes_breaker(self, tripped):
        tripped.replies["a"] = Reply(100, first_event_seconds=1)
        tripped.advance_clock(30)
        tripped.start_call(stream=True)
        tripped.advance_clock(2)
        assert tripped.get_breaker_status("a").state == "closed"

    def test_control_request_bypasses_open_breaker(self, tripped):
        tripped.replies["a"] = SUCCESS
        assert get_result(tripped.run_call(is_control_request=True)) == "a"
        assert tripped.get_breaker_status("a").state == "open"

    def test_error_rate_trips_breaker_at_twentieth_call(self):
        scripted = ScriptedPool("a")
        for reply in [SERVER_ERROR, SUCCESS] * 10:
            assert scripted.get_breaker_status("a").state == "closed"
            scripted.replies["a"] = reply
            scripted.run_call()
        assert scripted.get_breaker_status("a").state == "open"

    @pytest.mark.parametrize(
        ("options", "expected_state"),
        [
            ({"deadline_seconds": 1.5}, "open"),
            ({"deadline_seconds": 0.02}, "closed"),
            ({"cancel_after_seconds": 2.5}, "open"),
            ({"cancel_after_seconds": 1.5}, "closed"),
        ],
        ids=str,
    )
    def test_hang_trips_breaker_only_after_abnormal_wait(self, options, expected_state):
        scripted = ScriptedPool()
        scripted.add_endpoint("a", HANG)
        scripted.warm_up()
        scripted.wait_for_calls(*[scripted.start_call(**options) for _ in range(5)])
        assert scripted.get_breaker_status("a").state == expected_state

    def test_lost_hedges_trip_breaker_of_hung_endpoint(self):
        scripted = ScriptedPool("ab", idempotent=True, policy=WEIGHTED)
        scripted.warm_up()
        scripted.replies["a"] = HANG
        assert scripted.collect_results(13) == ["b"] * 13
        assert scripted.get_breaker_status("a").state == "open"

    def test_failures_of_leaving_endpoint_do_not_trip_breaker(self):
        scripted = ScriptedPool()
        scripted.add_endpoint("a", SERVER_ERROR)
        calls = [scripted.start_call() for _ in range(5)]
        scripted.update_endpoint("a", leaving=True)
        scripted.wait_for_calls(*calls)
        assert scripted.get_breaker_status("a").state == "closed"

    def test_failures_of_one_caller_do_not_trip_breaker(self):
        scripted = ScriptedPool()
        scripted.add_endpoint("a", lambda call, _: SERVER_ERROR if call.request.caller_name == "faulty" else SUCCESS)
        scripted.run_call()
        assert scripted.collect_results(30, caller_name="faulty") == [FailureCode.ATTEMPT_FAILED] * 30
        assert get_result(scripted.run_call()) == "a"

    def test_caller_that_fails_alone_is_diverted(self):
        scripted = ScriptedPool("ab", policy=WEIGHTED)
        scripted.collect_results(2, caller_name="other")
        scripted.replies["a"] = SERVER_ERROR
        assert scripted.collect_results(40).count(FailureCode.ATTEMPT_FAILED) == 5
        assert collect_skip_reasons(scripted.run_call())["a"].code is SkipCode.CALLER_DIVERTED


class TestRetries:
    @pytest.fixture
    def failing(self):
        scripted = ScriptedPool(idempotent=True, policy=BREAKER_DISABLED)
        for agent_id in "abc":
            scripted.add_endpoint(agent_id, SERVER_ERROR)
        scripted.calls = [scripted.start_call(priority="low") for _ in range(100)]
        scripted.wait_for_calls(*scripted.calls)
        return scripted

    def test_retry_budget_limits_retries_during_outage(self, failing):
        assert 120 <= sum(len(call.state.attempts) for call in failing.calls) <= 130
        assert failing.calls[-1].state.is_retry_budget_exhausted

    def test_each_priority_has_its_own_retry_budget(self, failing):
        assert len(failing.run_call(priority="high").state.attempts) == 3

    def test_attempt_timeout_grows_when_endpoint_slows_down(self):
        scripted = ScriptedPool("ab", idempotent=True, policy=WEIGHTED)
        scripted.warm_up()
        scripted.replies["a"] = Reply(2.6)
        attempted_ids = ["".join(list_attempted_ids(scripted.run_call())) for _ in range(32)]
        assert "ab" in attempted_ids
        assert sorted(attempted_ids[-4:]) == ["a", "a", "b", "b"]
        assert scripted.get_breaker_status("a").state == "closed"

    def test_rejection_is_reported_instead_of_later_attempt(self):
        scripted = ScriptedPool("ab", idempotent=True)
        scripted.warm_up()
        scripted.replies.update(
            dict.fromkeys("ab", lambda call, _: HANG if call.state.attempts[1:] else Reply(3, Outcome.REJECTED))
        )
        call = scripted.run_call()
        assert len(call.state.attempts) == 2
        assert call.terminal_actions[0].failure.attempt is call.state.attempts[0]


class TestSessions:
    @staticmethod
    def list_session_endpoints(scripted):
        return [get_result(scripted.run_call(session=f"user {index}")) for index in range(20)]

    def test_new_sessions_are_balanced(self):
        agent_ids = self.list_session_endpoints(ScriptedPool("abc", policy=WEIGHTED))
        assert sorted(Counter(agent_ids).values()) == [6, 7, 7]

    def test_sessions_stay_when_endpoint_joins(self):
        scripted = ScriptedPool("abc")
        agent_ids = self.list_session_endpoints(scripted)
        scripted.add_endpoint("d")
        assert self.list_session_endpoints(scripted) == agent_ids

    def test_session_leaves_endpoint_that_fails_health_checks(self):
        scripted = ScriptedPool("ab")
        scripted.run_call(session="user")
        scripted.update_endpoint("a", health="unreachable")
        assert get_result(scripted.run_call(session="user")) == "b"
        scripted.update_endpoint("a", health="healthy")
        assert scripted.collect_results(2, session="user") == ["b", "b"]

    def test_sticky_session_pins_each_caller(self):
        scripted = ScriptedPool("ab", policy={"sticky_session": True})
        assert scripted.collect_results(6, caller_name="first") == ["a"] * 6
        assert scripted.collect_results(6, caller_name="second") == ["b"] * 6

    def test_session_waits_for_endpoint_at_its_limit(self):
        scripted = ScriptedPool()
        for agent_id in "ab":
            scripted.add_endpoint(agent_id, Reply(1), max_concurrency=1)
        calls = [scripted.start_call(session="user") for _ in range(2)]
        scripted.wait_for_calls(*calls)
        assert [get_result(call) for call in calls] == ["a", "a"]
        assert [call.ended_at for call in calls] == [1, 2]


class TestAdmission:
    @pytest.fixture
    def saturated(self):
        """A pool whose only endpoint has its only permit in use for 1 s."""
        scripted = ScriptedPool(idempotent=True)
        scripted.add_endpoint("a", Reply(1), max_concurrency=1)
        scripted.start_call()
        return scripted

    def test_call_overflows_to_endpoint_with_capacity(self, saturated):
        saturated.add_endpoint("b")
        call = saturated.run_call()
        assert get_result(call) == "b"
        assert collect_skip_reasons(call)["a"].code is SkipCode.AT_LIMIT

    def test_queued_call_skips_endpoint_drained_during_wait(self, saturated):
        call = saturated.start_call()
        saturated.advance_clock(0.9)
        saturated.update_endpoint("a", drained=True)
        saturated.wait_for_calls(call)
        assert get_result(call) is FailureCode.NO_ENDPOINT
        assert saturated.simulator.admission.acquired_counts["a"] == 0

    def test_queued_call_fails_if_too_little_deadline_remains(self, saturated):
        assert get_result(saturated.run_call(deadline_seconds=2)) is FailureCode.QUEUE_TIMEOUT

    def test_refusal_fails_first_attempt(self, saturated):
        saturated.simulator.admission.max_queue_length = 0
        assert get_result(saturated.run_call()) is FailureCode.REFUSED

    def test_refused_retry_reports_failed_attempt(self, saturated):
        saturated.simulator.admission.max_queue_length = 0
        saturated.add_endpoint("b", SERVER_ERROR)
        call = saturated.run_call()
        assert get_result(call) is FailureCode.ATTEMPT_FAILED
        assert list_attempted_ids(call) == ["b"]


def test_unapproved_endpoint_has_skip_reason():
    scripted = ScriptedPool("a")
    scripted.remove_endpoint("a")
    scripted.simulator.hosts["a"].pending_tags = [scripted.pool.name]
    assert collect_skip_reasons(scripted.run_call())["a"].code is SkipCode.PENDING_APPROVAL
