"""Retry budget. Retries help when one endpoint fails, but amplify the load when all of them fail.

Retries are limited to RETRY_RATIO of recent calls, plus MIN_RETRIES so that a low-traffic capability can still retry.
"""

from math import exp

RETRY_RATIO = 0.2
MIN_RETRIES = 10
DECAY_SECONDS = 10
DECAY_INTERVAL_SECONDS = 0.1


class RetryBudget:
    def __init__(self) -> None:
        self._balance = 0.0  # deposits minus withdrawals, with exponential decay
        self._decayed_at = 0.0

    def record_call(self, now: float) -> None:
        """Deposit RETRY_RATIO retries for one call."""
        if now - self._decayed_at > DECAY_INTERVAL_SECONDS:
            self._decay_balance(now)
        self._balance += RETRY_RATIO

    def try_withdraw(self, now: float) -> bool:
        """Withdraw one retry. Return False if the budget is exhausted."""
        if now - self._decayed_at > DECAY_INTERVAL_SECONDS:
            self._decay_balance(now)
        if self._balance + MIN_RETRIES < 1:
            return False
        self._balance -= 1
        return True

    def _decay_balance(self, now: float) -> None:
        self._balance *= exp((self._decayed_at - now) / DECAY_SECONDS)
        self._decayed_at = now
