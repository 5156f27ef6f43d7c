"""The event loop of all in-process relays, and the capture of what they log."""

import asyncio
import logging
import threading
from concurrent import futures

from reach_common.event_loop import DnsIsolatingEventLoop
from reach_common.log_formatter import RedactingFormatter
from tests.support.background_loop import BackgroundLoop

LOOP_THREAD_NAME = "relay-loop"
EXECUTOR_DRAIN_SECONDS = 2

_thread_state = threading.local()


class RelayEventLoop(DnsIsolatingEventLoop):
    """Tracks executor jobs, which continue after the task that awaits them is cancelled."""

    def __init__(self):
        super().__init__()
        self._default_thread_pool = futures.ThreadPoolExecutor(32, thread_name_prefix="relay-default")
        self._running_jobs = set()

    def run_in_executor(self, executor, function, *args):
        def run_job():
            _thread_state.is_relay_thread = True
            return function(*args)

        job = (executor or self._default_thread_pool).submit(run_job)
        self._running_jobs.add(job)
        job.add_done_callback(self._running_jobs.discard)
        return asyncio.wrap_future(job, loop=self)

    def wait_for_executor_jobs(self):
        """Call this from another thread."""
        futures.wait(self._running_jobs.copy(), EXECUTOR_DRAIN_SECONDS)


class RelayLogHandler(logging.Handler):
    """Collects the records of relays, and not those of stub agents or client libraries in the same process."""

    def __init__(self):
        super().__init__()
        self.setFormatter(RedactingFormatter("%(levelname)s %(name)s: %(message)s"))
        self.messages, self.tracebacks = [], []

    def emit(self, record):
        if record.threadName == LOOP_THREAD_NAME or getattr(_thread_state, "is_relay_thread", False):
            self.messages.append(self.format(record))
            if "Traceback" in self.messages[-1]:
                self.tracebacks.append(self.messages[-1])


# One loop for the whole run, because the timer wheel is bound to the first loop that uses it.
relay_loop = BackgroundLoop(LOOP_THREAD_NAME, RelayEventLoop)
