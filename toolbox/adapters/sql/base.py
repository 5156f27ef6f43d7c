"""Statement execution shared by all databases. Every method blocks, except `interrupt_execution` and `close`."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw
from sqlalchemy import Dialect, bindparam, text
from sqlalchemy.sql.compiler import ExpandedState
from sqlalchemy.types import NullType

from agent_reach.wire.types import MAX_BODY_BYTES
from toolbox.adapters.sql.execution import StatementExecution
from toolbox.adapters.sql.lexer import Statement
from toolbox.adapters.sql.spec import SqlSpec
from toolbox.json_codec import encode_result

MAX_RESULT_BYTES = MAX_BODY_BYTES // 2  # total size of the returned rows


class Database:
    def __init__(self, spec: SqlSpec, statement: Statement) -> None:
        self.spec, self.statement = spec, statement

    def execute_statement(self, arguments: dict[str, Any], execution: StatementExecution) -> Raw:
        raise NotImplementedError

    def interrupt_execution(self, execution: StatementExecution) -> None:
        """Abort the running statement of `execution`, which has been marked as cancelled."""

    def close(self) -> None:
        pass

    def get_timeout_ms(self, execution: StatementExecution) -> int:
        return max(1, min(self.spec.timeout_ms, int(execution.tool_attempt.remaining_seconds * 1000)))

    def compile_statement(
        self, dialect: Dialect, values: dict[str, Any], empty_lists: frozenset[str] = frozenset()
    ) -> ExpandedState:
        """Compile the statement with untyped parameters, so that the database can read a string as a date or a UUID."""
        values = {name: value for name, value in values.items() if name not in empty_lists}
        list_names = self.statement.list_parameters.values()
        parameters = [bindparam(name, type_=NullType(), expanding=name in list_names) for name in values]
        compiled = text(self.statement.render_sql(empty_lists)).bindparams(*parameters).compile(dialect=dialect)
        return compiled.construct_expanded_state(values)

    def build_result(self, cursor: Any, rows: Iterable[tuple[Any, ...]]) -> Raw:
        """Encode `rows` as the tool's result, up to `max_rows` and `MAX_RESULT_BYTES`.

        The remaining rows of a write are read and discarded, because the statement must run to completion.
        """
        encoded_rows: list[Raw] = []
        column_names: list[str] = []
        size_bytes = row_count = 0
        for row_count, row in enumerate(rows, 1):
            if len(encoded_rows) == row_count - 1 < self.spec.max_rows:
                column_names = column_names or _deduplicate_column_names([column[0] for column in cursor.description])
                encoded_row = encode_result(dict(zip(column_names, row, strict=True)))
                if (size_bytes := size_bytes + len(encoded_row)) <= MAX_RESULT_BYTES:
                    encoded_rows.append(encoded_row)
            if len(encoded_rows) < row_count and self.spec.read_only:
                break
        write_fields = {} if self.spec.read_only else {"row_count": row_count or max(cursor.rowcount, 0)}
        return encode_result({"rows": encoded_rows, "truncated": len(encoded_rows) < row_count, **write_fields})


def _deduplicate_column_names(columns: list[str]) -> list[str]:
    """Add a numeric suffix to each repeated column name, which a join can produce."""
    names: list[str] = []
    for column in columns:
        name, suffix = column, 1
        while name in names or (suffix > 1 and name in columns):
            suffix += 1
            name = f"{column}_{suffix}"
        names.append(name)
    return names
