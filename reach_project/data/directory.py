"""Access to a data directory or a backup, which has the same layout.

It uses plain SQL, because the schema may be from an earlier release than Django's models.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError
from django.db.migrations.loader import MigrationLoader

from reach_project.secret_key.verification import KEY_FILE_NAME, match_secret_key, read_legacy_encrypted_values

DATABASE_FILE_NAME = "relay.sqlite3"
EXCLUSIVE_LOCK_TIMEOUT_SECONDS = 1


class DataDirectory:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path, self.database = path, database

    def list_tables(self) -> list[str]:
        sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY name"
        return [name for (name,) in self.database.execute(sql)]

    def list_columns(self, table: str) -> list[str]:
        return [name for (name,) in self.database.execute("SELECT name FROM pragma_table_info(?)", [table])]

    def get_applied_migrations(self) -> set[tuple[str, str]]:
        return set(self.database.execute("SELECT app, name FROM django_migrations"))

    def read_secret_key(self) -> str:
        """Return the content of the key file, or an empty string if there is no such file."""
        key_file = self.path / KEY_FILE_NAME
        return key_file.read_text().strip() if key_file.exists() else ""

    def check_has_data(self) -> None:
        if not {"django_migrations", "registry_settings"} <= set(self.list_tables()):
            raise CommandError(f"{self.path} contains no relay data.")

    def check_release(self) -> None:
        """Raise CommandError if the database is empty or has a migration from a later release."""
        self.check_has_data()
        known_migrations = MigrationLoader(None).disk_migrations
        if unknown_migrations := self.get_applied_migrations().difference(
            known_migrations, *(migration.replaces for migration in known_migrations.values())
        ):
            app, name = min(unknown_migrations)
            raise CommandError(f"{self.path} is from a later release, with the migration {app}.{name}. Upgrade first.")

    def check_secret_key(self) -> None:
        """Raise CommandError unless this process has the secret key that the data is encrypted with.

        The database takes precedence over the key file, because REACH_SECRET_KEY overrides that file.
        """
        cursor, key_file = self.database.cursor(), self.path / KEY_FILE_NAME
        is_match = match_secret_key(cursor, self.list_tables())
        file_differs = self.read_secret_key() not in ("", settings.SECRET_KEY)
        if is_match or (is_match is None and not file_differs):
            return
        if file_differs and not read_legacy_encrypted_values(cursor, self.list_tables()):
            raise CommandError(f"REACH_SECRET_KEY differs from the secret key in {key_file}. Set it to that value.")
        key_description = f"the value in {key_file}" if file_differs else "the secret key that the relay uses"
        raise CommandError(
            f"The tokens and credentials in {self.path} were encrypted with another secret key. "
            f"Set REACH_SECRET_KEY to {key_description}."
        )


@contextmanager
def open_data_directory(path: Path, *, exclusive: bool) -> Iterator[DataDirectory]:
    """Open the database in `path`.

    With `exclusive`, fail if a relay is running on it, and lock relays out until exit. In WAL mode every open
    connection holds a lock, so even a suspended relay is detected.
    """
    try:
        if not (path / DATABASE_FILE_NAME).is_file():
            raise CommandError(f"{path} is not a data directory or a backup: it has no {DATABASE_FILE_NAME}.")
        with closing(
            sqlite3.connect(path / DATABASE_FILE_NAME, timeout=EXCLUSIVE_LOCK_TIMEOUT_SECONDS if exclusive else 60)
        ) as database:
            if exclusive:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
            directory = DataDirectory(path, database)
            directory.list_tables()  # the first read acquires the lock
            yield directory
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise CommandError(f"A relay or another program is running on {path}. Stop it first.") from None
        raise CommandError(f"Cannot use {path / DATABASE_FILE_NAME}: {error}.") from None
    except OSError as error:
        raise CommandError(f"Cannot use {error.filename or path}: {error.strerror}.") from None
