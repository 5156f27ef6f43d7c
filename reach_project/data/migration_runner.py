"""Applies migrations at start-up, under a lock, so that relays that start together apply each one once."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations import Migration
from django.db.migrations.executor import MigrationExecutor

MIGRATION_LOCK_ID = 0x52454143  # an arbitrary advisory lock id, the same in every release


def list_pending_migrations() -> list[Migration]:
    executor = MigrationExecutor(connection)
    return [migration for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes())]


def apply_pending_migrations() -> None:
    if not (pending_migrations := list_pending_migrations()):
        return
    if not settings.PRODUCTION:
        call_command("migrate", verbosity=0)
        return
    executor, state = MigrationExecutor(connection), None
    for migration in pending_migrations:
        # One transaction each, so that running relays wait for one migration's table locks at a time.
        with hold_migration_lock():
            if (migration.app_label, migration.name) in executor.recorder.applied_migrations():
                executor, state = MigrationExecutor(connection), None  # another process applied it
            else:
                state = executor.migrate(executor.loader.graph.leaf_nodes(), [(migration, False)], state)
    with hold_migration_lock():
        call_command("migrate", verbosity=0)  # sends post_migrate, which creates permissions and groups


@contextmanager
def hold_migration_lock() -> Iterator[None]:
    """Open a PostgreSQL transaction that holds the lock. A session-level lock would not survive transaction pooling."""
    with transaction.atomic():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK_ID])
        yield
