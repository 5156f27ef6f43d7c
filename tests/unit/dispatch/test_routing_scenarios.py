"""The routing rules for one call, as a table of scenarios against the state machine."""

from dataclasses import dataclass, field

import pytest

from agent_reach.dispatch.explanation import collect_skip_reasons
from agent_reach.dispatch.machine.failures import FailureCode
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import ChannelConfig
from agent_reach.dispatch.skip_reasons import SkipCode
from benchmarks.support.simulator import Reply
from tests.support.stubs.scripted_pool import (
    CONNECTION_REFUSED,
    DECLINED,
    GATEWAY_ERROR,
    HANG,
    REJECTION,
    SERVER_ERROR,
    SUCCESS,
    ScriptedPool,
    build_pool,
    build_throttled_reply,
    get_result,
    list_attempted_ids,
)

IDEMPOTENT = {"idempotent": True}
HTTP, MQ = ChannelConfig("http", "web"), ChannelConfig("mq", "queue")
MQ_ONLY = {"supported_channels": ("mq",), "primary_channel": "mq"}
HEALTHY, UNCHECKED, UNREACHABLE = (
    {"health": health, "has_health_check": True} for health in ("healthy", "unknown", "unreachable")
)


@dataclass
class Scenario:
    """One call. Each agent_id is one letter, and the balancer starts with the first.

    The default policy applies: 3 attempts, a base timeout of 2 s, and a backoff of 0.2 s that grows by half.
    """

    replies: dict  # by agent_id
    attempted: str  # the expected agent_id of each attempt
    result: object  # the expected winner's agent_id, or FailureCode

    endpoints: dict = field(default_factory=dict)  # further fields by agent_id
    pool: dict = field(default_factory=dict)
    request: dict = field(default_factory=dict)
    fallback_replies: dict = field(default_factory=dict)
    channels: tuple = (HTTP,)
    is_warm: bool = False  # whether the endpoints have enough samples for an attempt timeout
    earlier_call_count: int = 0

    # Further expectations, checked if they are set. Times are seconds since the start of the call.
    delivered: str | None = None
    start_times: list | None = None
    end_time: float | None = None
    outcomes: list | None = None
    skip_codes: dict | None = None
    should_defer: bool | None = None


SCENARIOS = {
    # Eligibility
    "empty_pool_has_no_endpoint": Scenario({}, "", FailureCode.NO_ENDPOINT, delivered="no", skip_codes={}),
    "unselected_endpoint_gets_default_skip_reason": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "a", "a", delivered="yes", skip_codes={"b": SkipCode.NOT_SELECTED}
    ),
    "unavailable_endpoints_are_skipped": Scenario(
        dict.fromkeys("abcd", SUCCESS), "d", "d",
        endpoints={"a": {"drained": True}, "b": {"leaving": True}, "c": {"is_token_unreadable": True}},
        skip_codes={"a": SkipCode.DRAINED, "b": SkipCode.LEAVING, "c": SkipCode.TOKEN_UNREADABLE},
    ),
    "continuation_reaches_drained_endpoint": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "b", "b", endpoints={"b": {"drained": True}},
        request={"pinned_agent_id": "b", "is_continuation": True}, skip_codes={"a": SkipCode.PINNED_ELSEWHERE},
    ),
    "pinned_call_does_not_fail_over": Scenario(
        {"a": SUCCESS, "b": CONNECTION_REFUSED}, "b", FailureCode.NO_ENDPOINT, request={"pinned_agent_id": "b"}
    ),
    "require_excludes_other_metadata": Scenario(
        {"a": SUCCESS, "b": CONNECTION_REFUSED}, "b", FailureCode.NO_ENDPOINT,
        endpoints={"a": {"metadata": {"dc": "west"}}, "b": {"metadata": {"dc": "east", "gpu": True}}},
        request={"require": {"dc": "east"}}, skip_codes={"a": SkipCode.METADATA_MISMATCH, "b": SkipCode.UNDELIVERED},
    ),
    "call_goes_only_to_endpoints_of_its_version": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "b", "b", endpoints={"b": {"versions": ["2"]}}, pool={"default_version": "1"},
        request={"schema_version": "2"}, skip_codes={"a": SkipCode.VERSION_UNSUPPORTED},
    ),
    "endpoint_without_versions_serves_default_version": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "b", "b", endpoints={"a": {"versions": ["2"]}}, pool={"default_version": "1"}
    ),
    "open_breaker_excludes_endpoint": Scenario(
        {"a": SERVER_ERROR}, "", FailureCode.NO_ENDPOINT, earlier_call_count=5, skip_codes={"a": SkipCode.BREAKER_OPEN}
    ),
    "in_process_endpoint_is_not_eligible_on_http": Scenario(
        {"a": SUCCESS}, "", FailureCode.NO_ENDPOINT, skip_codes={"a": SkipCode.IN_PROCESS_ONLY},
        endpoints={"a": {"supported_channels": ("in_process",), "primary_channel": "in_process"}},
    ),
    # Preference
    "healthy_endpoint_is_preferred": Scenario(
        dict.fromkeys("abc", SUCCESS), "c", "c", endpoints={"a": UNREACHABLE, "b": UNCHECKED, "c": HEALTHY},
        skip_codes={"a": SkipCode.HEALTH_FAILING, "b": SkipCode.HEALTH_UNCHECKED},
    ),
    "unreachable_endpoint_is_last_resort": Scenario(
        {"a": SUCCESS, "b": DECLINED, "c": DECLINED}, "cba", "a",
        endpoints={"a": UNREACHABLE, "b": UNCHECKED, "c": HEALTHY},
    ),
    "prefer_selects_matching_metadata": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "b", "b", endpoints={"b": {"metadata": {"dc": "east"}}},
        request={"prefer": {"dc": "east"}}, skip_codes={"a": SkipCode.NOT_PREFERRED},
    ),
    "prefer_fails_over_to_other_metadata": Scenario(
        {"a": SUCCESS, "b": CONNECTION_REFUSED}, "ba", "a", endpoints={"b": {"metadata": {"dc": "east"}}},
        request={"prefer": {"dc": "east"}},
    ),
    # Failover
    "failover_does_not_count_against_max_attempts": Scenario(
        {**dict.fromkeys("abc", CONNECTION_REFUSED), "d": DECLINED, "e": SUCCESS}, "abcde", "e",
        pool={"policy": {"max_attempts": 1}},
    ),
    "failover_leaves_idempotent_call_its_retries": Scenario(
        {"a": CONNECTION_REFUSED, "b": SERVER_ERROR, "c": SERVER_ERROR, "d": SUCCESS}, "abcd", "d", pool=IDEMPOTENT
    ),
    "undelivered_call_has_a_reason_for_each_endpoint": Scenario(
        {"a": CONNECTION_REFUSED, "b": DECLINED}, "ab", FailureCode.NO_ENDPOINT, delivered="no",
        skip_codes=dict.fromkeys("ab", SkipCode.UNDELIVERED),
    ),
    "undelivered_call_moves_to_next_channel": Scenario(
        {"a": SUCCESS, "b": CONNECTION_REFUSED}, "ba", "a", endpoints={"a": MQ_ONLY}, channels=(HTTP, MQ)
    ),
    "delivered_call_stays_on_its_channel": Scenario(
        {"a": SUCCESS, "b": SERVER_ERROR}, "bbb", FailureCode.ATTEMPT_FAILED, endpoints={"a": MQ_ONLY},
        channels=(HTTP, MQ), pool=IDEMPOTENT,
    ),
    "request_restricts_channels_by_name": Scenario(
        {"a": SUCCESS, "b": SUCCESS}, "b", "b", endpoints={"b": MQ_ONLY}, channels=(HTTP, MQ),
        request={"channels": ["queue"]}, skip_codes={"a": SkipCode.CHANNEL_UNSUPPORTED},
    ),
    "fastest_strategy_prefers_channel_with_lower_latency": Scenario(
        {"a": Reply(1), "b": SUCCESS}, "b", "b", endpoints={"b": MQ_ONLY}, channels=(HTTP, MQ),
        request={"strategy": "fastest"}, earlier_call_count=2,
    ),
    # Retries
    "non_idempotent_call_is_not_retried_after_error": Scenario(
        {"a": SERVER_ERROR, "b": SUCCESS}, "a", FailureCode.ATTEMPT_FAILED, delivered="yes"
    ),
    "non_idempotent_call_is_not_retried_after_unknown_delivery": Scenario(
        {"a": GATEWAY_ERROR, "b": SUCCESS}, "a", FailureCode.ATTEMPT_FAILED, delivered="unknown"
    ),
    "idempotent_capability_is_retried_elsewhere_without_backoff": Scenario(
        {"a": SERVER_ERROR, "b": SUCCESS}, "ab", "b", pool=IDEMPOTENT, start_times=[0, 0.01]
    ),
    "request_can_declare_idempotency": Scenario({"a": GATEWAY_ERROR, "b": SUCCESS}, "ab", "b", request=IDEMPOTENT),
    "request_can_deny_idempotency": Scenario(
        {"a": SERVER_ERROR, "b": SUCCESS}, "a", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        request={"idempotent": False},
    ),
    "rejection_is_not_retried": Scenario(
        {"a": REJECTION, "b": SUCCESS}, "a", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT
    ),
    "max_attempts_includes_first_attempt": Scenario(
        dict.fromkeys("abcde", SERVER_ERROR), "abc", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT
    ),
    "in_process_attempts_count_against_max_attempts": Scenario(
        dict.fromkeys("abc", SERVER_ERROR), "ab", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        request={"in_process_attempts": 1},
    ),
    "channel_retries_override_relay_wide_max_attempts": Scenario(
        dict.fromkeys("abcde", SERVER_ERROR), "abcd", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        channels=(ChannelConfig("http", "web", retries=3),),
    ),
    "capability_max_attempts_overrides_channel_retries": Scenario(
        dict.fromkeys("abcde", SERVER_ERROR), "ab", FailureCode.ATTEMPT_FAILED,
        pool={**IDEMPOTENT, "policy": {"max_attempts": 2}, "overrides": frozenset({"max_attempts"})},
        channels=(ChannelConfig("http", "web", retries=3),),
    ),
    "retry_on_same_endpoint_has_growing_backoff": Scenario(
        {"a": SERVER_ERROR}, "aaa", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT, start_times=[0, 0.21, 0.52]
    ),
    "backoff_longer_than_deadline_is_not_started": Scenario(
        {"a": SERVER_ERROR}, "a", FailureCode.ATTEMPT_FAILED, request={"deadline_seconds": 30}, end_time=0.01,
        pool={**IDEMPOTENT, "policy": {"retry_backoff": {"base_ms": 60_000}}},
    ),
    "session_is_retried_on_its_endpoint": Scenario(
        {"a": SERVER_ERROR, "b": SUCCESS}, "aaa", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        request={"session": "user"}, skip_codes={"b": SkipCode.SESSION_ELSEWHERE},
    ),
    # Deadlines
    "non_idempotent_call_runs_once_until_deadline": Scenario(
        dict.fromkeys("abc", HANG), "a", FailureCode.DEADLINE_EXCEEDED, is_warm=True,
        request={"deadline_seconds": 10}, delivered="unknown", end_time=10, outcomes=[Outcome.TIMEOUT],
    ),
    "one_deadline_covers_all_attempts": Scenario(
        {"a": Reply(0.3, Outcome.ERROR), "b": HANG}, "ab", FailureCode.DEADLINE_EXCEEDED, pool=IDEMPOTENT,
        request={"deadline_seconds": 2.5}, end_time=2.5,
    ),
    "short_deadline_is_not_endpoint_fault": Scenario(
        {"a": HANG}, "a", FailureCode.DEADLINE_EXCEEDED, is_warm=True, request={"deadline_seconds": 0.02},
        outcomes=[Outcome.ABANDONED],
    ),
    "cancellation_within_timeout_is_not_endpoint_fault": Scenario(
        {"a": HANG}, "a", FailureCode.CANCELLED, is_warm=True, request={"cancel_after_seconds": 1},
        outcomes=[Outcome.ABANDONED],
    ),
    "cancellation_after_timeout_is_endpoint_fault": Scenario(
        {"a": HANG}, "a", FailureCode.CANCELLED, is_warm=True, request={"cancel_after_seconds": 3},
        outcomes=[Outcome.TIMEOUT],
    ),
    # Retry-After
    "call_waits_for_retry_after": Scenario(
        {"a": build_throttled_reply(1)}, "a", FailureCode.ATTEMPT_FAILED, earlier_call_count=1, start_times=[1]
    ),
    "retry_after_longer_than_deadline_fails_immediately": Scenario(
        {"a": build_throttled_reply(60)}, "", FailureCode.THROTTLED, earlier_call_count=1,
        request={"deadline_seconds": 30}, delivered="no", end_time=0,
    ),
    "unchecked_endpoint_is_preferred_to_throttled_one": Scenario(
        {"a": build_throttled_reply(60), "b": SUCCESS}, "b", "b", endpoints={"b": UNCHECKED}, earlier_call_count=1,
        start_times=[0], skip_codes={"a": SkipCode.THROTTLED},
    ),
    # Hedging
    "slow_idempotent_attempt_is_hedged": Scenario(
        {"a": HANG, "b": SUCCESS}, "ab", "b", pool=IDEMPOTENT, is_warm=True, start_times=[0, 2], end_time=2.01,
        outcomes=[Outcome.TIMEOUT, Outcome.OK],
    ),
    "timeout_does_not_cancel_non_idempotent_attempt": Scenario(
        {"a": Reply(50), "b": SUCCESS}, "a", "a", is_warm=True, end_time=50
    ),
    "hedged_attempt_can_still_win": Scenario(
        {"a": Reply(50), "b": HANG}, "ab", "a", pool=IDEMPOTENT, is_warm=True, end_time=50
    ),
    "loser_is_sampled_within_grace_period": Scenario(
        {"a": Reply(3.9), "b": SUCCESS}, "ab", "b", pool=IDEMPOTENT, is_warm=True, outcomes=[Outcome.OK, Outcome.OK]
    ),
    "loser_is_cancelled_after_grace_period": Scenario(
        {"a": Reply(4.1), "b": SUCCESS}, "ab", "b", pool=IDEMPOTENT, is_warm=True,
        outcomes=[Outcome.TIMEOUT, Outcome.OK],
    ),
    "hedge_within_its_timeout_is_cancelled_when_it_loses": Scenario(
        {"a": Reply(2.1), "b": Reply(0.2)}, "ab", "a", pool=IDEMPOTENT, is_warm=True,
        outcomes=[Outcome.OK, Outcome.ABANDONED],
    ),
    "hedges_count_against_max_attempts": Scenario(
        dict.fromkeys("abcd", HANG), "abc", FailureCode.DEADLINE_EXCEEDED, pool=IDEMPOTENT, is_warm=True,
        start_times=[0, 2, 4],
    ),
    "undelivered_hedge_fails_over": Scenario(
        {"a": HANG, "b": CONNECTION_REFUSED, "c": SUCCESS}, "abc", "c", is_warm=True, start_times=[0, 2, 2],
        pool={**IDEMPOTENT, "policy": {"max_attempts": 2}},
    ),
    "rejected_hedge_ends_call": Scenario(
        {"a": HANG, "b": REJECTION}, "ab", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT, is_warm=True, end_time=2.01
    ),
    "new_endpoint_is_not_hedged": Scenario({"a": Reply(50), "b": SUCCESS}, "a", "a", pool=IDEMPOTENT),
    "session_is_not_hedged": Scenario(
        {"a": Reply(50), "b": SUCCESS}, "a", "a", pool=IDEMPOTENT, is_warm=True, request={"session": "user"}
    ),
    "blocking_caller_is_not_hedged": Scenario(
        {"a": Reply(50), "b": SUCCESS}, "a", "a", pool=IDEMPOTENT, is_warm=True,
        request={"machine_options": {"can_hedge": False}},
    ),
    "base_timeout_shrinks_to_third_of_short_deadline": Scenario(
        {"a": HANG, "b": SUCCESS}, "ab", "b", is_warm=True, request={"deadline_seconds": 3}, start_times=[0, 1],
        pool={**IDEMPOTENT, "policy": {"timeout": {"base_timeout_ms": 60_000}}},
    ),
    "priority_has_its_own_base_timeout": Scenario(
        {"a": HANG, "b": SUCCESS}, "ab", "b", is_warm=True, request={"priority": "high"}, start_times=[0, 0.5],
        pool={**IDEMPOTENT, "policy": {"priorities": {"high": {"base_timeout_ms": 500}}}},
    ),
    # Streams
    "stream_outlives_deadline_after_first_event": Scenario(
        {"a": Reply(60, first_event_seconds=1)}, "a", "a", request={"stream": True, "deadline_seconds": 5}, end_time=60
    ),
    "stream_is_not_hedged_after_first_event": Scenario(
        {"a": Reply(60, first_event_seconds=1), "b": SUCCESS}, "a", "a", pool=IDEMPOTENT, is_warm=True,
        request={"stream": True},
    ),
    "first_event_wins_hedged_stream": Scenario(
        {"a": Reply(3.5, first_event_seconds=3), "b": Reply(9, first_event_seconds=0.1)}, "ab", "b",
        pool=IDEMPOTENT, is_warm=True, request={"stream": True}, end_time=11,
    ),
    "broken_stream_is_not_retried": Scenario(
        {"a": Reply(1, Outcome.ERROR, first_event_seconds=0.1), "b": SUCCESS}, "a", FailureCode.ATTEMPT_FAILED,
        pool=IDEMPOTENT, request={"stream": True},
    ),
    # Fallback
    "fallback_serves_undelivered_call": Scenario({"a": CONNECTION_REFUSED}, "az", "z", fallback_replies={"z": SUCCESS}),
    "fallback_does_not_serve_delivered_call": Scenario(
        {"a": SERVER_ERROR}, "aaa", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT, fallback_replies={"z": SUCCESS}
    ),
    "fallback_serves_while_pool_is_throttled": Scenario(
        {"a": build_throttled_reply(60)}, "z", "z", fallback_replies={"z": SUCCESS}, earlier_call_count=1,
        start_times=[0],
    ),
    "fallback_uses_its_own_idempotency": Scenario(
        {}, "y", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT, fallback_replies={"y": SERVER_ERROR, "z": SUCCESS}
    ),
    "fallback_cycle_ends": Scenario(
        {"a": DECLINED}, "az", FailureCode.NO_ENDPOINT, fallback_replies={"z": DECLINED}
    ),
    "request_can_forbid_fallback": Scenario(
        {}, "", FailureCode.NO_ENDPOINT, fallback_replies={"z": SUCCESS}, request={"allow_fallback": False}
    ),
    # Deferring to another dispatcher
    "undelivered_call_is_deferred": Scenario(
        {"a": DECLINED}, "a", FailureCode.NO_ENDPOINT, request={"machine_options": {"can_defer": True}},
        should_defer=True,
    ),
    "idempotent_call_is_deferred_instead_of_backing_off": Scenario(
        {"a": SERVER_ERROR}, "a", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        request={"machine_options": {"can_defer": True}}, should_defer=True,
    ),
    "non_idempotent_call_is_not_deferred_after_delivery": Scenario(
        {"a": SERVER_ERROR}, "a", FailureCode.ATTEMPT_FAILED, request={"machine_options": {"can_defer": True}},
        should_defer=False,
    ),
    "call_is_not_deferred_after_max_attempts": Scenario(
        dict.fromkeys("abc", SERVER_ERROR), "abc", FailureCode.ATTEMPT_FAILED, pool=IDEMPOTENT,
        request={"machine_options": {"can_defer": True}}, should_defer=False,
    ),
}  # fmt: skip


def run_scenario(scenario):
    """Return the scenario's call, after all its attempts have ended."""
    scripted = ScriptedPool(fallback="fallback" if scenario.fallback_replies else None, **scenario.pool)
    scripted.simulator.channels = scenario.channels
    for agent_id, reply in scenario.replies.items():
        scripted.add_endpoint(agent_id, reply, **scenario.endpoints.get(agent_id, {}))
    scripted.simulator.pools[scripted.pool.name] = scripted.pool
    fallback = build_pool("fallback", fallback=scripted.pool.name)
    for agent_id, reply in scenario.fallback_replies.items():
        scripted.add_endpoint(agent_id, reply, pool=fallback)
    if scenario.is_warm:
        scripted.warm_up(stream=scenario.request.get("stream", False))
        for member in scripted.pool.members.values():
            member.credit = 0  # removes rounding errors, so that the first member wins the tie
    scripted.collect_results(scenario.earlier_call_count, **scenario.request)
    call = scripted.run_call(**scenario.request)
    scripted.advance_clock(120)
    return call


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_routing_rule(scenario):
    call = run_scenario(scenario)
    attempts = call.state.attempts

    assert list_attempted_ids(call) == list(scenario.attempted)
    assert get_result(call) == scenario.result
    if scenario.delivered is not None:
        assert call.state.delivered == scenario.delivered
    if scenario.start_times is not None:
        assert [attempt.started_at - call.started_at for attempt in attempts] == pytest.approx(scenario.start_times)
    if scenario.end_time is not None:
        assert call.ended_at - call.started_at == pytest.approx(scenario.end_time)
    if scenario.outcomes is not None:
        assert [attempt.outcome for attempt in attempts] == scenario.outcomes
    if scenario.skip_codes is not None:
        assert {agent_id: reason.code for agent_id, reason in collect_skip_reasons(call).items()} == scenario.skip_codes
    if scenario.should_defer is not None:
        assert call.terminal_actions[0].failure.should_defer is scenario.should_defer
