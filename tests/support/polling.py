"""Waiting for a condition, and running calls concurrently."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INITIAL_INTERVAL_SECONDS = 0.005
MAX_INTERVAL_SECONDS = 0.05


def wait_until(condition: Callable[[], T], timeout: float = 30) -> T:
    """Poll `condition` until it returns a true value, and return that value."""
    deadline, interval = time.monotonic() + timeout, INITIAL_INTERVAL_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition still returns {result!r} after timeout={timeout} s."
        time.sleep(interval)
        interval = min(1.4 * interval, MAX_INTERVAL_SECONDS)
    return result


def run_concurrently(call_count: int, function: Callable[[int], T]) -> list[T]:
    """Call `function(index)` in `call_count` threads, and return the results in index order."""
    with ThreadPoolExecutor(call_count) as executor:
        return list(executor.map(function, range(call_count)))
