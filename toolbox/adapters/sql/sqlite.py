"""Statement execution on SQLite. Each call opens a new connection, which is cheap and picks up a replaced file."""

import sqlite3
import time
from contextlib import closing
from decimal import Decimal
from typing import Any

from msgspec import Raw
from sqlalchemy.dialects import sqlite

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.types import MAX_BODY_BYTES
from toolbox.adapters.base import UpstreamError, UpstreamRejection
from toolbox.adapters.sql.base import Database
from toolbox.adapters.sql.endpoints import get_sqlite_path, is_relay_data_file
from toolbox.adapters.sql.execution import StatementExecution
from toolbox.json_codec import encode_json

DIALECT = sqlite.dialect()
PROGRESS_HANDLER_INSTRUCTIONS = 20_000
# Errors caused by an argument's value, for which SQLite has no specific error code.
DATA_ERROR_MESSAGES = (
    "malformed JSON",
    "integer overflow",
    "too many SQL variables",
    "LIKE or GLOB pattern too complex",
)


class SqliteDatabase(Database):
    def execute_statement(self, arguments: dict[str, Any], execution: StatementExecution) -> Raw:
        list_names = self.statement.list_parameters.values()
        values = {
            name: [*map(_adapt_parameter, value)] if name in list_names else _adapt_parameter(value)
            for name, value in arguments.items()
        }
        query, timeout_ms = self.compile_statement(DIALECT, values), self.get_timeout_ms(execution)
        deadline = time.monotonic() + timeout_ms / 1000
        with closing(self._open_connection(timeout_ms / 1000)) as connection:
            connection.set_progress_handler(
                lambda: execution.is_cancelled or time.monotonic() > deadline, PROGRESS_HANDLER_INSTRUCTIONS
            )
            execution.mark_sent_or_abort()
            try:
                cursor = connection.execute(query.statement, query.positional_parameters)
                result = self.build_result(cursor, cursor)
                cursor.close()
                execution.mark_sent_or_abort()
                connection.commit()
            except sqlite3.Error as error:
                raise _translate_error(error, timeout_ms) from None
        return result

    def _open_connection(self, timeout_seconds: float) -> sqlite3.Connection:
        path, read_only = get_sqlite_path(self.spec.endpoint), self.spec.read_only
        if is_relay_data_file(path):  # a symlink may have changed since the tool was defined
            raise UpstreamError("the file is in the relay's own data directory", Outcome.MISADDRESSED)
        try:
            uri = f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}"
            connection = sqlite3.connect(uri, timeout_seconds, uri=True, isolation_level=None)
        except sqlite3.Error:
            raise UpstreamError("the database file is missing or cannot be opened", Outcome.UNREACHABLE) from None
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH and VACUUM INTO access other files
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BODY_BYTES)
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("BEGIN")
        return connection


def _adapt_parameter(value: Any) -> Any:
    return encode_json(value).decode() if isinstance(value, dict | list | Decimal) else value


def _translate_error(error: sqlite3.Error, timeout_ms: int) -> Exception:
    """Return the `UpstreamRejection` or `UpstreamError` for an SQLite error."""
    code = getattr(error, "sqlite_errorname", type(error).__name__)
    if isinstance(error, sqlite3.IntegrityError | sqlite3.DataError) or str(error) in DATA_ERROR_MESSAGES:
        return UpstreamRejection({"code": code, "message": str(error)})
    if code in ("SQLITE_INTERRUPT", "SQLITE_BUSY"):
        subject = "the statement" if code == "SQLITE_INTERRUPT" else "the wait for a lock"
        return UpstreamError(f"{subject} timed out after {timeout_ms} ms", Outcome.TIMEOUT, has_response=True)
    if code == "SQLITE_READONLY":
        return UpstreamError("the statement writes, but the tool or file is read-only", has_response=True)
    # These messages quote only the statement. Others may quote an argument's value.
    message = str(error)
    is_syntax_error = message.endswith(": syntax error")
    is_safe_to_log = is_syntax_error or message.startswith(("no such table", "no such function"))
    cause = message if is_safe_to_log and "fts5" not in message else code
    return UpstreamError(f"the database returned {cause}", has_response=True)
