"""Statement execution on PostgreSQL, with one connection pool per tool."""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import psycopg
from msgspec import Raw
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.json import set_json_loads
from psycopg.types.numeric import Int4
from psycopg.types.string import TextLoader
from sqlalchemy import Engine, create_engine

from agent_reach.dispatch.outcome import Outcome
from reach_common.db.postgres_connection import TimeoutConnection
from reach_common.http import ssrf
from toolbox.adapters import resolver
from toolbox.adapters.background import Threads
from toolbox.adapters.base import UpstreamError, UpstreamRejection
from toolbox.adapters.sql.base import Database
from toolbox.adapters.sql.execution import POOL_SIZE, StatementExecution
from toolbox.adapters.sql.lexer import Statement
from toolbox.adapters.sql.spec import SqlSpec
from toolbox.json_codec import encode_json
from toolbox.models import Credential

TRANSACTION_SETTINGS_SQL = """
    SELECT set_config('statement_timeout', %s, true), set_config('IntervalStyle', 'iso_8601', true),
        set_config('DateStyle', 'ISO', true), set_config('standard_conforming_strings', 'on', true)
"""
TABLE_EXISTS_SQL = "SELECT 1 FROM pg_catalog.pg_class WHERE relname = %s"
REJECTION_SQLSTATES = ("22", "23", "44", "P0001")  # data, constraint, view check option, RAISE EXCEPTION
RESPONSE_MARGIN_SECONDS = 5  # added to `statement_timeout`, which a hung server does not enforce
CONNECTION_OPTIONS: dict[str, Any] = {
    "application_name": "Agent-Reach",
    "client_encoding": "UTF8",
    "connect_timeout": 3,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
    "passfile": f"{os.devnull}/none",  # a tool must not use the relay's own .pgpass
    "prepare_threshold": None,
}


class TimestampLoader(Loader):
    """Loads a timestamp as an ISO 8601 string, because `datetime` cannot represent `infinity`."""

    def load(self, data: Buffer) -> str:
        return re.sub(r"(:\d\d(\.\d+)?[-+]\d\d)$", r"\1:00", bytes(data).decode().replace(" ", "T", 1))


class PostgresDatabase(Database):
    def __init__(self, spec: SqlSpec, statement: Statement) -> None:
        super().__init__(spec, statement)
        self._lock = threading.Lock()
        self._engine_key: object = None
        self._engine: Engine | None = None
        self._cleanup_threads = Threads(POOL_SIZE)  # statements may occupy all the adapter's threads

    def execute_statement(self, arguments: dict[str, Any], execution: StatementExecution) -> Raw:
        engine = self._get_engine(execution)
        values = {name: _adapt_parameter(value) for name, value in arguments.items()}
        empty_lists = frozenset(name for name in self.statement.list_parameters.values() if not values[name])
        query = self.compile_statement(engine.dialect, values, empty_lists)
        with closing(engine.raw_connection()) as pooled_connection:  # the pool rolls back uncommitted work
            connection: Any = pooled_connection.driver_connection
            timeout_ms = self.get_timeout_ms(execution)
            try:
                connection.read_only = self.spec.read_only
                cursor = connection.execute(TRANSACTION_SETTINGS_SQL, [str(timeout_ms)])
                execution.connection = connection
                execution.mark_sent_or_abort()
                if self.statement.returns_rows:  # stream, because execute() would buffer every row in memory
                    with closing(cursor.stream(query.statement, query.parameters)) as rows:
                        result = self.build_result(cursor, rows)
                else:
                    cursor.execute(query.statement, query.parameters)
                    result = self.build_result(cursor, cursor if cursor.description else ())
                if not self.spec.read_only:
                    execution.mark_sent_or_abort()
                    connection.commit()
                return result
            except psycopg.Error as error:
                raise _translate_error(error, timeout_ms) from None
            finally:
                execution.connection = None
                if execution.is_cancelled or connection.broken:  # a late cancel must not hit the next statement
                    pooled_connection.invalidate()

    def interrupt_execution(self, execution: StatementExecution) -> None:
        self._cleanup_threads.submit(_cancel_statement, execution)

    def close(self) -> None:
        if self._engine:
            self._cleanup_threads.submit(self._engine.dispose)
        self._cleanup_threads.shutdown(wait=False)

    def _get_engine(self, execution: StatementExecution) -> Engine:
        """Return the engine. A change of login or denied networks replaces it, and so closes its connections."""
        credential, denied_networks = execution.tool_attempt.credential, execution.tool_attempt.denied_networks
        login = (credential.spec.username, credential.secret) if credential else (None, "")
        with self._lock:
            if self._engine is None or self._engine_key != (login, denied_networks):
                if self._engine:
                    self._cleanup_threads.submit(self._engine.dispose)
                self._engine_key = login, denied_networks
                self._engine = create_engine(
                    "postgresql+psycopg://",
                    creator=partial(self._open_connection, *login, denied_networks),
                    pool_size=POOL_SIZE,
                    pool_pre_ping=True,  # detect a dead connection before the attempt is marked as sent
                    use_native_hstore=False,
                )
            return self._engine

    def _open_connection(
        self, user: str | None, password: str, denied_networks: Sequence[ssrf.Network]
    ) -> psycopg.Connection[Any]:
        parts = urlsplit(self.spec.endpoint)
        addresses = resolver.resolve_allowed_addresses(host := parts.hostname or "", denied_networks)
        try:
            connection = TimeoutConnection.connect(
                host=",".join([host] * len(addresses)),
                hostaddr=",".join(addresses),
                port=parts.port or 5432,
                dbname=unquote(parts.path[1:]),
                user=user or unquote(parts.username or "") or None,
                password=password,
                sslmode=dict(parse_qsl(parts.query)).get("sslmode", "prefer"),
                **CONNECTION_OPTIONS,
            )
            with ExitStack() as cleanup_on_error:
                connection.response_timeout_seconds = self.spec.timeout_ms / 1000 + RESPONSE_MARGIN_SECONDS
                cleanup_on_error.callback(connection.close)
                if connection.execute(TABLE_EXISTS_SQL, [Credential._meta.db_table]).fetchone():
                    raise UpstreamError("the database contains a relay's own data", Outcome.MISADDRESSED)
                connection.rollback()
                cleanup_on_error.pop_all()
        except psycopg.Error as error:
            if re.search("FATAL|password", str(error)):
                reason = "the server refused the login; check the user, password, database name and connection limit"
                raise UpstreamError(reason, Outcome.MISADDRESSED) from None
            raise UpstreamError("could not connect to the database", Outcome.UNREACHABLE) from None
        for name in ("interval", "date", "time", "timetz"):  # Python's types lack months and 24:00
            connection.adapters.register_loader(name, TextLoader)
        for name in ("timestamp", "timestamptz"):
            connection.adapters.register_loader(name, TimestampLoader)
        set_json_loads(Raw, connection)
        return connection


def _adapt_parameter(value: Any) -> Any:
    """Convert `value` for binding, giving a number the type that it would have as an SQL literal.

    psycopg would bind 200 as a smallint, whose square overflows, and a float would be rounded to 15 digits for a
    numeric column.
    """
    if isinstance(value, list):
        has_fraction = any(isinstance(item, float | Decimal) for item in value)  # array elements share one type
        return [
            (Decimal(item) if has_fraction else item) if type(item) is int else _adapt_parameter(item) for item in value
        ]
    if type(value) is int and -(2**31) <= value < 2**31:
        return Int4(value)
    if isinstance(value, float):
        return Decimal(repr(value).removesuffix(".0"))
    return encode_json(value).decode() if isinstance(value, dict) else value


def _cancel_statement(execution: StatementExecution) -> None:
    """Send cancel requests repeatedly, because the server ignores one that arrives before the statement."""
    for delay_seconds in (0.05, 0.2, 1, 0):
        if (connection := execution.connection) is None:
            return
        with suppress(psycopg.Error):
            connection.cancel_safe(timeout=2)
        time.sleep(delay_seconds)


def _translate_error(error: psycopg.Error, timeout_ms: int) -> Exception:
    """Return the `UpstreamRejection` or `UpstreamError` for a psycopg error."""
    sqlstate = error.sqlstate or ""
    if sqlstate.startswith(REJECTION_SQLSTATES) or isinstance(error, psycopg.DataError):
        # Omit DETAIL, which can show an entire row, including columns that the statement does not return.
        return UpstreamRejection({"code": sqlstate, "message": error.diag.message_primary or str(error)})
    if sqlstate == "57014":  # query_canceled
        return UpstreamError(
            f"the statement was cancelled (timeout: {timeout_ms} ms)", Outcome.TIMEOUT, has_response=True
        )
    if sqlstate == "25006":  # read_only_sql_transaction
        return UpstreamError("the statement writes, but the tool or database is read-only", has_response=True)
    if not sqlstate:
        return UpstreamError(f"the database connection failed ({type(error).__name__})")
    return UpstreamError(
        f"the database returned SQLSTATE {sqlstate} ({type(error).__name__})",
        has_response=not sqlstate.startswith(("08", "57")),
    )
