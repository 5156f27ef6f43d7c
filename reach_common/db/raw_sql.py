"""Executes SQL statements, in batches that stay below the databases' limits on bound parameters."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from django.db import connection

INSERT_BATCH_SIZE = 500
IN_LIST_BATCH_SIZE = 1000

Row = tuple[Any, ...]


def execute_sql(sql: str, *params: Any) -> list[Row]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchall() if cursor.description else []


def execute_many(sql: str, rows: Sequence[Row]) -> None:
    if rows:
        with connection.cursor() as cursor:
            cursor.executemany(sql, rows)


def execute_in_batches(sql: str, in_values: Collection[Any], *params: Any) -> list[Row]:
    """Execute `sql` for each batch of `in_values` and return all rows.

    `{}` in `sql` is replaced by the batch, and must come after the placeholders for `params`.
    """
    values, rows = list(in_values), []
    for start in range(0, len(values), IN_LIST_BATCH_SIZE):
        batch = values[start : start + IN_LIST_BATCH_SIZE]
        if connection.vendor != "sqlite" and isinstance(batch[0], int):  # inlined: psycopg binds in Python
            rows += execute_sql(sql.format(", ".join(f"{value:d}" for value in batch)), *params)
        else:
            rows += execute_sql(sql.format(", ".join(["%s"] * len(batch))), *params, *batch)
    return rows


def insert_rows(table_name: str, columns: Sequence[str], rows: Sequence[Row], suffix_sql: str = "") -> list[Row]:
    """Insert `rows`, and return the rows of the RETURNING clause in `suffix_sql`, if it has one."""
    column_list = ", ".join(columns)
    row_placeholder = f"({', '.join(['%s'] * len(columns))})"
    returned_rows = []
    for start in range(0, len(rows), INSERT_BATCH_SIZE):
        batch = rows[start : start + INSERT_BATCH_SIZE]
        if connection.vendor == "sqlite":
            source_sql = f"VALUES {', '.join([row_placeholder] * len(batch))}"
            params = [value for row in batch for value in row]
        else:  # one JSON parameter, because psycopg binds each parameter in Python
            source_sql = f"SELECT {column_list} FROM json_populate_recordset(NULL::{table_name}, %s)"
            params = [msgspec.json.encode([dict(zip(columns, row, strict=True)) for row in batch]).decode()]
        returned_rows += execute_sql(f"INSERT INTO {table_name} ({column_list}) {source_sql} {suffix_sql}", *params)
    return returned_rows


def set_lock_timeout() -> None:
    if connection.vendor != "sqlite":
        execute_sql("SET LOCAL lock_timeout = '1s'")
