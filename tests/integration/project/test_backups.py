"""The cases in which a backup or a restore of the embedded deployment must fail."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from django.core.management import CommandError

from reach_project.data.backups import create_backup, restore_backup
from tests.support.deployments.deployment import deactivate_deployment
from tests.support.releases.dumps import VERSIONS, load_dump, read_tables


@pytest.fixture
def backup(tmp_path):
    """A backup whose secret key is not this process's."""
    deactivate_deployment()
    load_dump(VERSIONS[-1], tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
def empty_directory(tmp_path):
    (directory := tmp_path / "empty").mkdir()
    (directory / "relay.sqlite3").touch()
    return directory


def add_future_migration(backup):
    with closing(sqlite3.connect(backup / "relay.sqlite3")) as database, database:
        database.execute("INSERT INTO django_migrations VALUES (999, 'registry', '0999_later', '2099-01-01')")


def corrupt_table(backup):
    with closing(sqlite3.connect(backup / "relay.sqlite3")) as database:
        sql = "SELECT (rootpage - 1) * page_size FROM sqlite_master, pragma_page_size WHERE name = 'messaging_message'"
        (offset,) = database.execute(sql).fetchone()
    with (backup / "relay.sqlite3").open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 100)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a data directory or a backup"),
        (lambda backup: (backup / "secret_key").unlink(), "has no secret_key"),
        (lambda backup: (backup / "relay.sqlite3").write_text(""), "contains no relay data"),
        (lambda backup: (backup / "relay.sqlite3").write_text("some notes " * 100), "not a database"),
        (corrupt_table, "damaged|malformed"),
        (add_future_migration, "from a later release"),
    ],
)
def test_invalid_backup_is_not_restored(backup, empty_directory, damage, message, monkeypatch):
    monkeypatch.delenv("REACH_SECRET_KEY", raising=False)
    damage(backup)
    with pytest.raises(CommandError, match=message):
        restore_backup(backup, empty_directory)
    assert {path.name: path.stat().st_size for path in empty_directory.iterdir()} == {"relay.sqlite3": 0}


def test_backup_with_wrong_secret_key_is_written_and_reported(backup, tmp_path):
    with pytest.raises(CommandError, match="was written, but with the wrong secret key"):
        create_backup(backup, tmp_path / "second")
    assert read_tables(tmp_path / "second/relay.sqlite3") == read_tables(backup / "relay.sqlite3")


def test_restore_with_wrong_secret_key_fails(backup, empty_directory, monkeypatch):
    monkeypatch.setenv("REACH_SECRET_KEY", "another")
    with pytest.raises(CommandError, match="encrypted with another secret key"):
        restore_backup(backup, empty_directory)


def test_backup_does_not_replace_an_existing_directory(backup, empty_directory):
    with pytest.raises(CommandError, match="already exists"):
        create_backup(backup, empty_directory)
    assert (empty_directory / "relay.sqlite3").stat().st_size == 0


def test_backup_of_an_empty_database_leaves_no_file(empty_directory, tmp_path):
    with pytest.raises(CommandError, match="contains no relay data"):
        create_backup(empty_directory, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [empty_directory]


def test_backup_to_an_invalid_path_leaves_no_file(backup, empty_directory, tmp_path):
    with pytest.raises(CommandError, match="Not a directory"):
        create_backup(backup, empty_directory / "relay.sqlite3/below/new")
    assert sorted(tmp_path.iterdir()) == [backup, empty_directory]


def test_backup_of_a_corrupt_database_leaves_no_file(backup, tmp_path):
    corrupt_table(backup)
    with pytest.raises(CommandError, match="malformed"):
        create_backup(backup, tmp_path / "new")
    assert list(tmp_path.iterdir()) == [backup]
