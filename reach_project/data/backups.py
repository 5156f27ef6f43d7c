"""Backup and restore for the embedded deployment.

A backup is a private directory with the database and the secret key.
"""

import os
import sqlite3
import tempfile
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError

from reach_project.data.directory import DATABASE_FILE_NAME, open_data_directory
from reach_project.environment import read_variable
from reach_project.files import sync_to_disk, write_private_file
from reach_project.secret_key.verification import KEY_FILE_NAME


def create_backup(data_directory: Path, backup_directory: Path) -> None:
    """Copy `data_directory` to `backup_directory`, which appears only once the copy is complete and synced to disk."""
    if os.path.lexists(backup_directory):
        raise CommandError(f"{backup_directory} already exists. Specify a new directory.")
    with open_data_directory(data_directory, exclusive=False) as source:
        source.check_has_data()
        try:
            backup_directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                prefix=f".{backup_directory.name}.partial-", dir=backup_directory.parent
            ) as temporary_name:
                temporary_directory = Path(temporary_name)
                (temporary_directory / DATABASE_FILE_NAME).touch(mode=0o600)
                # VACUUM INTO is one read transaction and blocks no writer. Unlike a page copy, it omits deleted rows.
                source.database.execute("VACUUM INTO ?", [str(temporary_directory.resolve() / DATABASE_FILE_NAME)])
                sync_to_disk(temporary_directory / DATABASE_FILE_NAME)
                write_private_file(temporary_directory / KEY_FILE_NAME, settings.SECRET_KEY)
                temporary_directory.rename(backup_directory)
            sync_to_disk(backup_directory.parent)
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", error)
            raise CommandError(f"Cannot back up {data_directory} to {backup_directory}: {cause}.") from None
    # Check the key last: a backup with the wrong secret key is better than no backup.
    with open_data_directory(backup_directory, exclusive=False) as backup:
        try:
            backup.check_secret_key()
        except CommandError as error:
            raise CommandError(f"The backup was written, but with the wrong secret key. {error}") from None


def restore_backup(backup_directory: Path, data_directory: Path) -> None:
    """Verify `backup_directory` and copy it into `data_directory`, which must have no tables."""
    with open_data_directory(data_directory, exclusive=True) as target:
        if target.list_tables():
            raise CommandError(
                f"{data_directory} already contains relay data. Move it, or set REACH_DATA_DIR to another directory."
            )
    with open_data_directory(backup_directory, exclusive=True) as source:
        source.check_release()
        if read_variable("REACH_SECRET_KEY"):
            source.check_secret_key()
        elif not source.read_secret_key():
            raise CommandError(f"{backup_directory} has no {KEY_FILE_NAME}. Add that file, or set REACH_SECRET_KEY.")
        (check_result,) = source.database.execute("PRAGMA quick_check(1)").fetchone()
        if check_result != "ok":
            raise CommandError(f"{backup_directory / DATABASE_FILE_NAME} is damaged: {check_result.splitlines()[-1]}.")
        with open_data_directory(data_directory, exclusive=True) as target:
            target.database.executescript("BEGIN EXCLUSIVE; COMMIT")  # the lock is retained after the commit
            if target.list_tables():
                raise CommandError(f"A relay has just started on {data_directory}. Stop it, and move that directory.")
            # Write the secret key first, so that the data never exists without it.
            write_private_file(
                data_directory / KEY_FILE_NAME, read_variable("REACH_SECRET_KEY") or source.read_secret_key()
            )
            source.database.backup(target.database)
