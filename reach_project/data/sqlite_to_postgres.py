"""Copies a data directory into an empty PostgreSQL database, in one transaction.

The target gets exactly the migrations that the source has, and each table is then copied verbatim. Django's `dumpdata`
and `loaddata` would truncate timestamps to milliseconds, and reuse the ids of deleted rows.
"""

import re
from collections.abc import Callable, Iterator
from operator import length_hint
from pathlib import Path
from typing import Any

import psycopg
from django.core.management import CommandError
from django.core.management.color import no_style
from django.db import Error, connection, transaction
from django.db.migrations.executor import MigrationExecutor

from reach_project.data.directory import DataDirectory, open_data_directory
from reach_project.data.migration_runner import MIGRATION_LOCK_ID

# libpq buffers unsent data without limit, so the size of each COPY is bounded.
MAX_BATCH_ROWS = 10_000
MAX_BATCH_BYTES = 4_000_000

Row = tuple[Any, ...]


def copy_to_postgres(path: Path, on_table_copied: Callable[[str, int], None]) -> int:
    """Copy the data directory at `path` and return the total row count.

    Call `on_table_copied(table, row_count)` after each table.
    """
    with open_data_directory(path, exclusive=True) as source:
        source.check_release()
        source.check_secret_key()
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0")
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK_ID])  # blocks a starting relay
                total_row_count = 0
                for table in _create_tables(source):
                    total_row_count += (row_count := _copy_table(source, table, cursor.cursor))
                    on_table_copied(table, row_count)
                # sqlite_sequence holds the highest id that each table has ever assigned.
                for table, last_id in source.database.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
                    for sequence in connection.introspection.get_sequences(cursor, table):
                        cursor.execute("SELECT setval(%s, %s)", [connection.ops.quote_name(sequence["name"]), last_id])
                return total_row_count
        except (Error, psycopg.Error) as error:
            raise CommandError(f"Cannot move into PostgreSQL: {error}") from None


def _create_tables(source: DataDirectory) -> list[str]:
    """Apply the migrations that `source` has to PostgreSQL, empty the tables, and return their names."""
    if existing_tables := connection.introspection.table_names():
        database_name = connection.settings_dict["NAME"]
        raise CommandError(
            f"The database {database_name} is not empty: it has the table {existing_tables[0]}. Use a new database."
        )
    # Run deferred constraint checks after each migration. Pending ones would stop the next from altering the table.
    executor = MigrationExecutor(connection, lambda *_: connection.check_constraints())
    leaf_nodes, applied_migrations = executor.loader.graph.leaf_nodes(), source.get_applied_migrations()
    plan = [
        step for step in executor.migration_plan(leaf_nodes) if (step[0].app_label, step[0].name) in applied_migrations
    ]
    executor.migrate(leaf_nodes, plan)
    tables = connection.introspection.table_names()
    if unknown_tables := set(source.list_tables()).difference(tables):
        raise CommandError(
            f"{source.path} has the unknown table {min(unknown_tables)}, which cannot be moved. Drop it first."
        )
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), tables))  # rows that migrations inserted
    return tables


def _copy_table(source: DataDirectory, table: str, cursor: psycopg.Cursor[Any]) -> int:
    """Copy `table` and return its row count.

    PostgreSQL accepts Django's SQLite encodings of timestamps, booleans and JSON.
    """
    columns, quoted_table = source.list_columns(table), connection.ops.quote_name(table)
    quoted_columns, row_count = ", ".join(map(connection.ops.quote_name, columns)), 0
    for batch in _split_into_batches(source.database.execute(f"SELECT {quoted_columns} FROM {quoted_table}")):
        try:
            with cursor.copy(f"COPY {quoted_table} ({quoted_columns}) FROM STDIN") as copy:
                for row in batch:
                    copy.write_row(row)
        except psycopg.DataError as error:
            if match := re.search(rf"COPY {table}, line (\d+), column (\w+)", error.diag.context or ""):
                row, column = batch[int(match[1]) - 1], match[2]
            elif not (column := next((name for name, value in zip(columns, row, strict=True) if _has_nul(value)), "")):
                raise
            raise CommandError(
                f"PostgreSQL cannot store {table}.{column} where {columns[0]} is {row[0]}: "
                f"{error.diag.message_primary or error}. Change or delete that row."
            ) from None
        row_count += len(batch)
    cursor.execute(f"ANALYZE {quoted_table}")  # otherwise the first queries are planned for an empty table
    return row_count


def _has_nul(value: object) -> bool:
    return isinstance(value, str) and "\0" in value


def _split_into_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, batch_bytes = [], 0
    for row in rows:
        batch.append(row)
        batch_bytes += sum(map(length_hint, row))
        if batch_bytes >= MAX_BATCH_BYTES or len(batch) == MAX_BATCH_ROWS:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch
