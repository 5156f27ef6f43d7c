from hypothesis import given
from hypothesis import strategies as st

from agent_reach.dispatch.retry_budget import RetryBudget


@given(st.integers(1, 500), st.integers(1, 60))
def test_retries_are_limited_to_fifth_of_calls_plus_minimum(rate, duration_seconds):
    budget, retry_count, call_count = RetryBudget(), 0, rate * duration_seconds
    for index in range(call_count):
        now = index / rate
        budget.record_call(now)
        retry_count += budget.try_withdraw(now) + budget.try_withdraw(now)
    assert 0.2 * call_count <= retry_count <= 0.2 * call_count + 10 + duration_seconds


def test_unused_budget_does_not_accumulate():
    budget = RetryBudget()
    for second in range(86_400):
        budget.record_call(second)
    assert 10 <= sum(budget.try_withdraw(86_400) for _ in range(1000)) <= 12
