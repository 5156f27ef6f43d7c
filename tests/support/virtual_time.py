"""An event loop that skips ahead to its next timer instead of sleeping."""

import asyncio
import selectors
import time
from functools import wraps
from unittest.mock import patch


class _TimeSkippingSelector(selectors.SelectSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "Deadlock: every task is blocked, and no timer is set."
        self.now += timeout
        return []

    def advance(self, seconds):
        self.now += seconds


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _TimeSkippingSelector()
        super().__init__(self.clock)

    def simulate_stall(self, seconds):
        """Let `seconds` pass without running any callback, as blocking code would."""
        self.clock.advance(seconds)


def run_in_virtual_time(coroutine):
    """Run `coroutine`, which must do no I/O, with `time.monotonic` on a virtual clock. Fail on a callback's error."""
    errors = []
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        loop = runner.get_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context))
        with patch.object(time, "monotonic", lambda: loop.clock.now):
            result = runner.run(coroutine)
    assert errors == []
    return result


def virtual_time(test):
    """Decorate an async test, so that it runs in virtual time."""

    @wraps(test)
    def run_test(*args, **kwargs):
        run_in_virtual_time(test(*args, **kwargs))

    return run_test
