"""`python -m tests.support.releases.create_dump` writes the dump and the notes of the version in pyproject.toml.

Never regenerate those of a version that has been released.
"""

import json
import re
import socket
import sqlite3
import sys
import tempfile
import time
import tomllib
from contextlib import closing
from pathlib import Path

from tests.support.deployments.relay_process import ProcessDeployment
from tests.support.environment import REPOSITORY_ROOT
from tests.support.releases.dumps import DUMP_DIRECTORY, THIRD_PARTY_TABLE_PREFIXES, read_tables
from tests.support.releases.seed import FixtureAgents, seed_deployment


def create_dump(directory, agents):
    """Return the SQL and the notes of a newly seeded deployment in `directory`."""
    with closing(ProcessDeployment(directory)) as deployment:
        _, notes = seed_deployment(deployment, agents)
        result = deployment.run_manage("backup", "backup")
        assert result.returncode == 0, result.stderr
    database_path = directory / "backup/relay.sqlite3"
    for table, rows in read_tables(database_path).items():
        assert rows or table.startswith(THIRD_PARTY_TABLE_PREFIXES), f"seed.py leaves no row in {table}."
    with closing(sqlite3.connect(database_path)) as database:
        database.execute("UPDATE registry_relayinstance SET name = 'relay.invalid:9000'")
        sql = "\n".join(database.iterdump()) + "\n"
    for placeholder, address in agents.addresses.items():
        sql = re.sub(rf"{re.escape(address)}\b", placeholder, sql)
    for local_value in (directory, REPOSITORY_ROOT, sys.prefix, "127.0.0.1:", f"{socket.gethostname()}:"):
        assert str(local_value) not in sql, f"The dump contains {local_value}."
    return sql, notes | {"secret_key": (directory / "backup/secret_key").read_text(), "made_at": int(time.time())}


def main():
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    with tempfile.TemporaryDirectory() as directory, closing(FixtureAgents()) as agents:
        sql, notes = create_dump(Path(directory).resolve(), agents)
    (DUMP_DIRECTORY / f"{version}.sql").write_bytes(sql.encode())
    (DUMP_DIRECTORY / f"{version}.json").write_text(json.dumps(notes, indent=1) + "\n")
    print(f"Wrote {version}.sql and {version}.json")


if __name__ == "__main__":
    main()
