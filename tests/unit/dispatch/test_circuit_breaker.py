import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.dispatch.circuit_breaker import BreakerStatus, CircuitBreaker, HealthSignal
from agent_reach.wire.policy import CircuitBreakerConfig

CONFIG = CircuitBreakerConfig()
SIGNALS = {".": HealthSignal.SUCCESS, "F": HealthSignal.FAILURE, "O": HealthSignal.OUTAGE, "-": HealthSignal.NEUTRAL}


class ScriptedBreaker:
    """A breaker on a fake clock. A script has one character of SIGNALS for each call."""

    def __init__(self):
        self.breaker, self.now = CircuitBreaker(), 1000.0

    def run_calls(self, script, caller="ann", interval=0.01):
        for character in script:
            self.now += interval
            self.end_call(self.start_call(caller), character, caller)
        return self

    def start_call(self, caller="ann"):
        assert self.allows_call(caller)
        return self.breaker.admit_attempt(self.now)

    def end_call(self, generation, character, caller="ann"):
        self.breaker.record_result(generation, SIGNALS[character], caller, CONFIG, self.now)

    def allows_call(self, caller="ann"):
        return self.breaker.allows_call(caller, self.now)

    def advance_clock(self, seconds=CONFIG.open_state_seconds):
        self.now += seconds
        return self

    @property
    def status(self):
        return self.breaker.status

    @property
    def state(self):
        return self.status.state


def run_calls(script, caller="ann"):
    return ScriptedBreaker().run_calls(script, caller)


def test_four_consecutive_failures_do_not_trip():
    assert run_calls("FFFF.FFFF").state == "closed"


def test_five_consecutive_failures_trip():
    status = run_calls(".FFOFF").status
    assert status.state == "open"
    assert status.reason == "5 consecutive failures"


@pytest.mark.parametrize(("script", "expected_state"), [("FF--FF--", "closed"), ("FF--FFF", "open")])
def test_neutral_signal_does_not_affect_consecutive_failures(script, expected_state):
    assert run_calls(script).state == expected_state


def test_error_rate_at_threshold_does_not_trip():
    assert run_calls("F.." * 6 + "..").state == "closed"


def test_error_rate_needs_min_request_count():
    assert run_calls("F." * 9 + ".").state == "closed"


def test_error_rate_above_threshold_trips():
    assert run_calls("F.." * 6 + "F.").status.reason == "35% of 20 calls in 60 s failed"


def test_error_rate_covers_whole_window():
    assert run_calls("." * 100 + "F." * 15).state == "closed"


def test_error_rate_excludes_calls_before_window():
    assert run_calls("." * 100).advance_clock(61).run_calls(".F" * 7).state == "open"


def test_error_rate_uses_last_20_calls_under_low_traffic():
    scripted = run_calls("." * 100).run_calls(".F" * 6, interval=600)
    assert scripted.state == "closed"
    assert scripted.run_calls(".F", interval=600).status.reason == "35% of the last 20 calls failed"


def test_open_breaker_refuses_calls_for_30_seconds():
    assert not run_calls("FFFFF").advance_clock(29.9).allows_call()


def test_half_open_breaker_admits_one_probe():
    scripted = run_calls("FFFFF").advance_clock()
    scripted.start_call()
    assert scripted.state == "half_open"
    assert not scripted.advance_clock(1000).allows_call()


def test_successful_probe_closes_breaker_and_resets_failures():
    assert run_calls("FFFFF").advance_clock().run_calls(".FFFF").state == "closed"


def test_failed_probe_reopens_breaker():
    scripted = run_calls("FFFFF").advance_clock().run_calls("F")
    assert scripted.status == BreakerStatus("open", "the probe call failed", scripted.status.since, scripted.now + 30)


def test_neutral_probe_allows_another():
    scripted = run_calls("FFFFF").advance_clock().run_calls("--")
    assert scripted.state == "half_open"
    assert scripted.run_calls(".").state == "closed"


def test_result_from_before_trip_does_not_close_open_breaker():
    scripted = ScriptedBreaker()
    generation = scripted.start_call()
    scripted.run_calls("FFFFF").end_call(generation, ".")
    assert scripted.state == "open"


def test_result_from_before_trip_does_not_end_probe():
    scripted = ScriptedBreaker()
    generation = scripted.start_call()
    scripted.run_calls("FFFFF").advance_clock().start_call()
    scripted.end_call(generation, ".")
    assert scripted.state == "half_open"
    assert not scripted.allows_call()


def test_failures_of_one_caller_do_not_trip_while_others_succeed():
    assert run_calls(".", "bob").run_calls("F" * 200, "ann").run_calls("." * 30 + "F", "bob").state == "closed"


def test_caller_that_fails_alone_is_diverted_for_open_state_seconds():
    scripted = run_calls(".", "bob").run_calls("FFFF", "ann")
    breaker = scripted.breaker
    assert not breaker.is_caller_diverted("ann", scripted.now)
    scripted.run_calls("F", "ann")
    assert breaker.is_caller_diverted("ann", scripted.now)
    assert not breaker.is_caller_diverted("bob", scripted.now)
    assert not breaker.is_caller_diverted("ann", scripted.advance_clock().now)


def test_caller_that_tripped_breaker_yields_probe_to_other_caller():
    scripted = run_calls("FFFFF", "ann")
    assert not scripted.advance_clock(10).allows_call("bob")
    assert not scripted.advance_clock(20).allows_call("ann")
    assert scripted.run_calls(".", "bob").run_calls("F" * 10, "ann").state == "closed"


def test_failure_of_second_caller_trips():
    assert run_calls("...", "bob").run_calls("FFFF", "ann").run_calls("F", "bob").state == "open"


def test_outage_seen_by_one_caller_trips():
    assert run_calls("...", "bob").run_calls("OOOOO", "ann").state == "open"


def test_error_rate_across_callers_trips():
    scripted = ScriptedBreaker()
    for index in range(20):
        scripted.run_calls("F" if index % 5 < 2 else ".", f"caller-{index % 3}")
    assert scripted.state == "open"


def test_earlier_status_is_not_adopted():
    scripted = run_calls("FFFFF")
    open_status = scripted.status
    scripted.breaker.adopt_status(BreakerStatus("closed", "", open_status.since - 1))
    assert scripted.status is open_status


def test_transition_follows_status_from_relay_whose_clock_is_ahead():
    scripted = run_calls("FFFFF")
    future_time = scripted.now + 500
    scripted.breaker.adopt_status(BreakerStatus("closed", "", future_time))
    assert scripted.run_calls("FFFFF").status.since > future_time


def test_own_status_with_rounded_timestamp_is_not_adopted():
    scripted = run_calls("FFFFF").advance_clock()
    scripted.start_call()
    scripted.breaker.adopt_status(scripted.status._replace(since=scripted.status.since + 5e-7))
    assert not scripted.allows_call()


steps = st.tuples(st.booleans(), st.sampled_from("FFFO.-"), st.floats(0, 20), st.integers(0, 9))


@given(st.lists(steps, min_size=40, max_size=200))
def test_breaker_has_at_most_one_probe_and_can_always_close(script):
    scripted, in_flight = ScriptedBreaker(), []
    for should_start, character, interval, index in script:
        scripted.advance_clock(interval)
        if should_start and scripted.allows_call():
            in_flight.append((scripted.start_call(), scripted.state == "half_open"))
        elif in_flight:
            generation, _ = in_flight.pop(index % len(in_flight))
            scripted.end_call(generation, character)
        assert sum(is_probe for _, is_probe in in_flight) <= 1
    for generation, _ in in_flight:
        scripted.end_call(generation, "-")
    assert scripted.advance_clock().run_calls(".").state == "closed"
