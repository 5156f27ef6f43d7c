"""Temporary PostgreSQL and Redis servers on loopback."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from tests.support.deployments.pgbouncer import PgBouncer
from tests.support.deployments.processes import Process
from tests.support.environment import SECRET_KEY
from tests.support.polling import wait_until
from tests.support.ports import is_listening, reserve_port

REDIS_DATABASE_COUNT = 4096


def find_postgres_program(name: str) -> Path | str:
    debian_paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))  # Debian keeps them off the PATH
    program = debian_paths[-1] if debian_paths else shutil.which(name)
    assert program, f"{name} is not installed"
    return program


def get_database_name(database_url: str) -> str:
    return database_url.rpartition("/")[2]


class DatabaseServers:
    def __init__(self, *, fsync: bool = True, pool_mode: str | None = None) -> None:
        """With `pool_mode`, each DATABASE_URL points at a PgBouncer in that mode.

        Tests pass `fsync=False`, because a busy disk can delay a commit beyond the relay's database timeout.
        """
        self._fsync = fsync
        self.directory = Path(tempfile.mkdtemp(prefix="reach-databases-"))
        self.postgres_port, self.redis_port = reserve_port(), reserve_port()
        self._database_counter = itertools.count()
        self._process_options: dict[str, Any] = {
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
            "cwd": self.directory,
        }
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.directory, "postgres")
            self._process_options["user"] = "postgres"
        options = ["-U", "reach", "-A", "trust", "-E", "UTF8", "--no-sync", "postgres"]
        subprocess.run([find_postgres_program("initdb"), *options], check=True, **self._process_options)
        self.start_redis()
        self.start_postgres()
        self._poolers: list[PgBouncer] = []
        # Each test has its own database and so its own pool, which would hold its server connections for 10 minutes.
        self._url_port = self.start_pgbouncer(pool_mode, server_idle_timeout=5) if pool_mode else self.postgres_port

    def start_pgbouncer(self, pool_mode: str, **settings: object) -> int:
        """Return the port of a new PgBouncer in front of this PostgreSQL server."""
        pooler = PgBouncer(self.directory, self.postgres_port, pool_mode, self._process_options, **settings)
        self._poolers.append(pooler)
        return pooler.port

    def get_url(self, database_url: str, port: int | None = None) -> str:
        """Return the URL of the same database on `port`, by default PostgreSQL's own."""
        return f"postgres://reach@127.0.0.1:{port or self.postgres_port}/{get_database_name(database_url)}"

    def start_postgres(self) -> None:
        options = ["-D", "postgres", "-h", "127.0.0.1", "-p", str(self.postgres_port), "-k", str(self.directory)]
        options += ["-N", "300", "-c", f"fsync={self._fsync}"]
        self.postgres = subprocess.Popen([find_postgres_program("postgres"), *options], **self._process_options)
        wait_until(self._is_postgres_ready, timeout=60)

    def start_redis(self) -> None:
        options = ["--bind", "127.0.0.1", "--port", str(self.redis_port), "--databases", str(REDIS_DATABASE_COUNT)]
        self.redis = subprocess.Popen(["redis-server", *options, "--save", ""], stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.redis_port))

    def create_database(self, template_url: str | None = None) -> dict[str, str]:
        """Create a database, empty or as a copy of `template_url`. Return the variables of a deployment on it."""
        index = next(self._database_counter)
        template_name = get_database_name(template_url) if template_url else "template1"
        with self._connect() as connection:
            # A template must have no connections, and PgBouncer keeps its own open.
            sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s AND usename = 'reach'"
            connection.execute(sql, [template_name])
            connection.execute(f"CREATE DATABASE reach_{index} TEMPLATE {template_name}")
        return {
            "DATABASE_URL": f"postgres://reach@127.0.0.1:{self._url_port}/reach_{index}",
            "REDIS_URL": f"redis://127.0.0.1:{self.redis_port}/{index % REDIS_DATABASE_COUNT}",
            "REACH_SECRET_KEY": SECRET_KEY,
        }

    def drop_database(self, database_url: str) -> None:
        """Free the disk space of a database. Do nothing if PostgreSQL has been stopped."""
        with suppress(psycopg.OperationalError), self._connect() as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {get_database_name(database_url)} WITH (FORCE)")

    @contextmanager
    def suspend_server(self, server: Process) -> Iterator[None]:
        """Suspend `self.postgres` or `self.redis`, so that its connections stay open and get no response."""
        server.send_signal(signal.SIGSTOP)
        child_pids = list(map(int, Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()))
        try:
            for pid in child_pids:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in (*child_pids, server.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def restart_redis(self) -> None:
        """Restart Redis, which loses its data."""
        self.redis.kill()
        self.redis.wait()
        self.start_redis()

    def close(self) -> None:
        for pooler in self._poolers:
            pooler.close()
        self.redis.kill()
        self.postgres.send_signal(signal.SIGQUIT)
        self.redis.wait()
        self.postgres.wait()
        shutil.rmtree(self.directory)

    def _connect(self) -> psycopg.Connection[Any]:
        url = f"postgres://reach@127.0.0.1:{self.postgres_port}/postgres"
        return psycopg.connect(url, autocommit=True, connect_timeout=10)

    def _is_postgres_ready(self) -> bool:
        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True
