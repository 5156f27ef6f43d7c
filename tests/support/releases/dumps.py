"""Loads the dump of a release. VERSION.sql is a backup as text, and VERSION.json has the notes that go with it.

The notes are what the relay's users would have kept: API keys, ids and responses. None of their secrets is real.
"""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from django.core.management import call_command

DUMP_DIRECTORY = Path(__file__).parent
VERSIONS = sorted(path.stem for path in DUMP_DIRECTORY.glob("*.sql"))
THIRD_PARTY_TABLE_PREFIXES = ("auth_", "axes_", "django_", "sqlite_")


def load_dump(version, data_directory, addresses=None):
    """Create `data_directory` from a dump, as if it had been written within the last hour. Return the notes.

    `addresses` maps the placeholder hosts in the dump to "host:port". `version` may also be an absolute path stem.
    """
    sql = (DUMP_DIRECTORY / f"{version}.sql").read_bytes().decode()
    notes = json.loads((DUMP_DIRECTORY / f"{version}.json").read_text())
    for placeholder, address in (addresses or {}).items():
        sql = sql.replace(placeholder, address)
    data_directory.mkdir(parents=True)
    (data_directory / "secret_key").write_text(notes["secret_key"])
    with closing(sqlite3.connect(data_directory / "relay.sqlite3")) as database, database:
        database.executescript(sql)
        _shift_timestamps(database, int(time.time() - notes["made_at"]) // 3600 * 3600)
    return notes


def load_release(empty_deployment, version="0.1.0", addresses=None):
    """Fill `empty_deployment` with the unmigrated data of a release, and return the notes."""
    empty_deployment.deactivate()
    empty_deployment.environment.pop("REACH_ADMIN_PASSWORD", None)
    shutil.rmtree(empty_deployment.data_directory, ignore_errors=True)  # activating a deployment creates it
    notes = load_dump(version, empty_deployment.data_directory, addresses)
    if empty_deployment.is_production:
        empty_deployment.environment["REACH_SECRET_KEY"] = notes["secret_key"]
        empty_deployment.run_in_thread(call_command, "move_from", empty_deployment.data_directory, verbosity=0)
    return notes


def read_tables(sqlite_path):
    """Return the rows of each table, as dicts."""
    with closing(sqlite3.connect(sqlite_path)) as database:
        database.row_factory = sqlite3.Row
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {table: list(map(dict, database.execute(f"SELECT * FROM {table}"))) for table in tables}


def _shift_timestamps(database, seconds):
    list_columns = "SELECT t.name, c.name, lower(c.type) FROM sqlite_master t, pragma_table_info(t.name) c"
    for table, column, column_type in database.execute(list_columns).fetchall():
        if column_type == "datetime":
            shifted = f"""datetime(substr("{column}", 1, 19), '{seconds} seconds') || substr("{column}", 20)"""
            database.execute(f'UPDATE {table} SET "{column}" = {shifted}')
        elif column_type == "real":  # only a Unix time exceeds 1e9
            database.execute(f'UPDATE {table} SET "{column}" = "{column}" + {seconds} WHERE "{column}" > 1e9')
