"""PostgreSQL settings that apply to each transaction, so that a connection pooler can sit in front of the server.

PgBouncer refuses the `options` startup parameter, and in transaction mode a session's `SET` would pass to whichever
client gets that server connection next. `SET LOCAL` ends with its transaction.
"""

import re
from collections.abc import Iterable
from typing import Any, Self

from psycopg import ClientCursor
from psycopg.pq import TransactionStatus

TRANSACTION_SETTINGS = {
    # A process that is suspended in the middle of an action must not hold the journal's lock indefinitely.
    "idle_in_transaction_session_timeout": "'15s'",
    # Minute statistics are retained for days and hourly ones for months, so the planner overestimates a day's hourly
    # rows thirtyfold. It would then JIT-compile the query, start parallel workers, or scan the whole table.
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "enable_seqscan": "off",
    # pg_restore leaves an empty search_path on a pooler's server connection.
    "search_path": "DEFAULT",
}
# Other statements have no plan, and some, such as VACUUM, cannot share a transaction with SET LOCAL.
_QUERY_PATTERN = re.compile(r"[\s(]*(SELECT|WITH|INSERT|UPDATE|DELETE|EXPLAIN|SHOW)\b", re.IGNORECASE)


def create_cursor_class(startup_options: str) -> type[ClientCursor[Any]]:
    """Return a cursor class that applies TRANSACTION_SETTINGS, except those that `startup_options` sets."""
    overridden_names = re.findall(r"(?:-c\s*|--)(\w+)=", re.sub(r"(?<=\w)-(?=\w)", "_", startup_options.lower()))
    statements = [
        f"SET LOCAL {name} = {value};" for name, value in TRANSACTION_SETTINGS.items() if name not in overridden_names
    ]
    prefix = "".join(statements)

    class TransactionSettingsCursor(ClientCursor[Any]):
        def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
            """Send the settings in the same message as a transaction's first statement, to add no round trip.

            In autocommit mode PostgreSQL runs the statements of one message in one implicit transaction.
            """
            if not (self._is_idle() and isinstance(query, str)):
                return super().execute(query, params, **options)
            if self.connection.autocommit and not _QUERY_PATTERN.match(query):
                return super().execute(query, params, **options)
            return super().execute(f"{prefix}\n{query}", params, **options).set_result(len(statements))

        def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
            """Send the settings first: executemany uses pipeline mode, which takes one statement per message."""
            if self._is_idle() and not self.connection.autocommit:
                super().execute(prefix)
            super().executemany(query, params_seq, **options)

        def _is_idle(self) -> bool:
            return self.connection.pgconn.transaction_status == TransactionStatus.IDLE

    return TransactionSettingsCursor
