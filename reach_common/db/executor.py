"""Runs blocking database code for the event loop, with a timeout."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from django.db import InterfaceError, OperationalError, close_old_connections, connection

from reach_common.errors import Problem

P = ParamSpec("P")
T = TypeVar("T")

DATABASE_TIMEOUT_SECONDS = 5
OUTAGE_GAP_SECONDS = 30  # failures closer together than this are logged as one outage
IDLE_IN_TRANSACTION_SQLSTATE = "25P03"

logger = logging.getLogger(__name__)


class DatabaseUnavailable(Problem):
    """The database failed or timed out. With `outcome_unknown`, the write may still commit."""

    def __init__(self, *, outcome_unknown: bool = False) -> None:
        advice = "The write may still commit, so check before retrying." if outcome_unknown else "Retry shortly."
        detail = f"The relay's database is unavailable. {advice}"
        super().__init__("unavailable", detail, delivered="unknown" if outcome_unknown else "no", retry_after_seconds=1)


def is_outage(error: Exception) -> bool:
    """Return whether `error` means that the database is unavailable.

    PostgreSQL terminates a transaction that a frozen process left idle. That is an outage too, but psycopg reports it
    in the same class as programming errors.
    """
    is_idle_timeout = getattr(error.__cause__, "sqlstate", None) == IDLE_IN_TRANSACTION_SQLSTATE
    return is_idle_timeout or isinstance(error, OperationalError | InterfaceError)


class OutageLogger:
    """Logs one warning per outage.

    A success does not end an outage, because on a full disk reads succeed between the failed writes.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._failed_at = -math.inf

    def record_failure(self, error: Exception) -> None:
        previous_failure_at, self._failed_at = self._failed_at, time.monotonic()
        if self._failed_at - previous_failure_at > OUTAGE_GAP_SECONDS:
            logger.warning("The database is unavailable (%s): %s", self._name, str(error) or "timed out")


class DatabaseExecutor:
    """A thread pool for one kind of database work, so that overload of one kind cannot delay another."""

    def __init__(self, name: str, thread_count: int = 1) -> None:
        self._thread_pool = ThreadPoolExecutor(thread_count, thread_name_prefix=name)
        self._outage_logger = OutageLogger(name)

    async def run_with_timeout(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` in a thread. Raise DatabaseUnavailable on an outage or after DATABASE_TIMEOUT_SECONDS."""
        deadline = time.monotonic() + DATABASE_TIMEOUT_SECONDS
        return await self.run_with_deadline(deadline, partial(function, *args, **kwargs))

    async def run_write(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a request's write like `run_with_timeout`, and report whether a failed write may have run.

        The thread and the timeout race for `start_lock`, so the error has `delivered="no"` only if
        `function` never runs.
        """
        start_lock = threading.Lock()

        def run_unless_abandoned() -> T:
            connection.ensure_connection()
            if not start_lock.acquire(blocking=False):
                raise DatabaseUnavailable
            return function(*args, **kwargs)

        try:
            return await self.run_with_timeout(run_unless_abandoned)
        except DatabaseUnavailable as error:
            raise DatabaseUnavailable(outcome_unknown=not start_lock.acquire(blocking=False)) from error

    async def run_with_deadline(self, deadline: float | None, function: Callable[[], T]) -> T:
        """Call `function` in a thread. Raise DatabaseUnavailable on an outage or at `deadline`.

        `deadline` is a monotonic time, capped at DATABASE_TIMEOUT_SECONDS from now; None waits indefinitely. A
        `function` that has already started may still commit.
        """

        def run_in_thread() -> T:
            try:
                return function()
            finally:
                close_old_connections()  # returns a pooled connection, and discards a broken one

        try:
            async with asyncio.timeout(deadline and min(deadline - time.monotonic(), DATABASE_TIMEOUT_SECONDS)):
                return await asyncio.get_running_loop().run_in_executor(self._thread_pool, run_in_thread)
        except Exception as error:
            if not (isinstance(error, TimeoutError) or is_outage(error)):
                raise
            self._outage_logger.record_failure(error)
            raise DatabaseUnavailable from error
