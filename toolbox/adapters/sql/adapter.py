"""The SQL adapter: runs one stored statement, with the tool's arguments as bound parameters."""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from agent_reach.dispatch.outcome import Outcome
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from toolbox.adapters.background import Once, Threads
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError
from toolbox.adapters.sql import endpoints, lexer
from toolbox.adapters.sql.execution import POOL_SIZE, StatementExecution
from toolbox.adapters.sql.spec import SqlSpec
from toolbox.error_messages import ArgumentError, describe_value

if TYPE_CHECKING:
    from toolbox.adapters.sql.base import Database

MAX_LIST_ITEMS = 10_000


class SqlAdapter(Adapter[SqlSpec, dict[str, Any]]):
    Spec = SqlSpec
    credential_types = ("basic",)

    def __init__(self, spec: SqlSpec, input_schema: dict[str, Any]) -> None:
        super().__init__(spec, input_schema)
        self._is_sqlite = spec.endpoint.startswith(endpoints.SQLITE_URL_PREFIX)
        self._threads = Threads(POOL_SIZE)
        self._database: Once[Database] = Once(
            "loading the database driver", lambda _: self._threads.run(self._create_database)
        )

    def validate_spec(self) -> None:
        for name in self._statement.parameter_names:
            if name not in self.input_schema.get("properties", {}):
                raise ValidationError("statement", f"uses :{name}, which is not declared in input_schema.")
        if self._is_sqlite and self.spec.auth:
            raise ValidationError("auth", "does not apply to SQLite.")

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        if self._is_sqlite:
            endpoints.validate_sqlite_endpoint(self.spec.endpoint)
        else:
            endpoints.validate_postgres_endpoint(self.spec.endpoint, denied_networks)

    def prepare_request(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = {name: arguments.get(name) for name in self._statement.parameter_names}
        for name in self._statement.list_parameters.values():
            value = parameters[name]
            items = [] if value is None else _wrap_in_list(value)
            if len(items) > MAX_LIST_ITEMS or any(isinstance(item, list | dict) for item in items):
                raise ArgumentError(name, f"expected up to {MAX_LIST_ITEMS:,} scalars, got {describe_value(items)}.")
            parameters[name] = items
        for name, value in parameters.items():
            for item in _wrap_in_list(value):
                if self._is_sqlite and isinstance(item, int) and not -(2**63) <= item < 2**63:
                    raise ArgumentError(name, f"expected a 64-bit integer, got {describe_value(item)}.")
                if not self._is_sqlite and isinstance(item, str) and "\0" in item:
                    raise ArgumentError(name, "contains a NUL character, which PostgreSQL does not accept.")
        return parameters | {name: _convert_to_float(parameters[name]) for name in self._float_parameters}

    async def send(self, prepared: dict[str, Any], tool_attempt: ToolAttempt) -> Raw:
        database, execution = await self._database.get(tool_attempt), StatementExecution(tool_attempt)
        try:
            return await self._threads.run(database.execute_statement, prepared, execution)
        except asyncio.CancelledError:
            execution.mark_cancelled()
            database.interrupt_execution(execution)
            raise
        except UpstreamError as failure:
            if failure.outcome is Outcome.TIMEOUT:
                await tool_attempt.wait_for_imminent_deadline()
            raise

    async def close(self) -> None:
        if database := self._database.value:
            database.close()
        self._threads.close()

    @cached_property
    def _statement(self) -> lexer.Statement:
        return lexer.parse_statement(self.spec.statement, "sqlite" if self._is_sqlite else "postgresql")

    @cached_property
    def _float_parameters(self) -> list[str]:
        """The parameters of type `number`. They are bound as floats, because with integers 3.0 / 2 would be 1."""
        declared_arguments = self.input_schema.get("properties", {})
        declared_types = {
            name: schema.get("type") for name, schema in declared_arguments.items() if isinstance(schema, dict)
        }
        return [
            name
            for name in self._statement.parameter_names
            if declared_types.get(name) in ("number", ["number", "null"], ["null", "number"])
        ]

    def _create_database(self) -> "Database":
        if self._is_sqlite:
            from toolbox.adapters.sql.sqlite import SqliteDatabase

            return SqliteDatabase(self.spec, self._statement)
        from toolbox.adapters.sql.postgres import PostgresDatabase

        return PostgresDatabase(self.spec, self._statement)


def _wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _convert_to_float(value: Any) -> Any:
    return float(value) if type(value) is int and abs(value) < 2**53 else value
