"""Load shedding: rejects calls that an overloaded relay could not complete before their deadline.

A call takes several event loop iterations. When loop lag is so high that the call would time out, sending it adds to
the overload: it may run without returning a result, and its connection must be reestablished. Eventually no call would
succeed.

A single slow iteration or a short burst is transient. So, as in CoDel, calls are shed only under sustained lag: a whole
window must pass with no fast iteration, and the lag is capped at the previous window's maximum.
"""

LOOP_ITERATIONS_PER_CALL = 8
TARGET_LAG_SECONDS = 0.005
WINDOW_SECONDS, MIN_LAGGED_CALLS = 0.25, 20


class LoadShedder:
    def __init__(self) -> None:
        self._window_started_at = self._last_call_at = 0.0
        self._lagged_call_count = 0  # consecutive calls with at least TARGET_LAG_SECONDS of lag
        self._max_lag = self._previous_max_lag = 0.0  # seconds, in this window and the previous one

    def estimate_delay_seconds(self, lag_seconds: float, now: float) -> float:
        """Record one loop iteration's `lag_seconds`. Return the delay that sustained lag would add to a call, or 0."""
        was_idle, self._last_call_at = now - self._last_call_at > WINDOW_SECONDS + 2 * lag_seconds, now
        if lag_seconds < TARGET_LAG_SECONDS or was_idle:
            self._window_started_at, self._lagged_call_count, self._max_lag, self._previous_max_lag = now, 0, 0, 0
            return 0
        if now - self._window_started_at > WINDOW_SECONDS:
            self._window_started_at, self._max_lag, self._previous_max_lag = now, 0, self._max_lag
        self._lagged_call_count, self._max_lag = self._lagged_call_count + 1, max(self._max_lag, lag_seconds)
        return (
            LOOP_ITERATIONS_PER_CALL * min(lag_seconds, self._previous_max_lag)
            if self._lagged_call_count >= MIN_LAGGED_CALLS
            else 0
        )
