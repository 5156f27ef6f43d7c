"""A client-side timeout for PostgreSQL.

The kernel of a frozen server still acknowledges packets, so neither TCP keep-alives nor `statement_timeout` end a wait.
"""

from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import _WaitTimeout

T = TypeVar("T")


class TimeoutConnection(psycopg.Connection[Any]):
    # Set by relays and workers. Management commands leave it None, since a migration or a restore has no time limit.
    response_timeout_seconds: float | None = None

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(gen, *args, **{"timeout": self.response_timeout_seconds, **kwargs})
        except _WaitTimeout:
            if "timeout" in kwargs:  # `notifies()` passes its own, and handles the exception
                raise
            self.pgconn.finish()  # not `close()`, which may return the connection to its pool
            raise psycopg.OperationalError(f"no response within {self.response_timeout_seconds:g} s") from None
