"""What the in-process and the multi-process deployment share: a database, its environment, and commands on it."""

import json
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import psycopg
from django.db import close_old_connections

from tests.support.clients.http_transport import Response
from tests.support.deployments.database_servers import DatabaseServers
from tests.support.deployments.django_settings import apply_environment
from tests.support.deployments.processes import start_command
from tests.support.environment import (
    ADMIN_API_KEY,
    ADMIN_PASSWORD,
    SECRET_KEY,
    get_clean_environment,
    make_unique_name,
)
from tests.support.polling import wait_until

T = TypeVar("T")

COMMAND_TIMEOUT_SECONDS = 120

_orm_executor = ThreadPoolExecutor(8, thread_name_prefix="test-orm")


class Deployment:
    """One database: SQLite in `directory`, or with `servers`, PostgreSQL and Redis.

    It is a copy of the deployment whose environment is `template`. Without one it is empty, and the first relay
    migrates it. With `fork`, commands start from the fork server.
    """

    active: ClassVar["Deployment | None"] = None  # the one that this process's Django points at

    def __init__(
        self,
        directory: Path,
        servers: DatabaseServers | None = None,
        template: Mapping[str, str] | None = None,
        *,
        fork: bool = False,
    ) -> None:
        self.directory, self.servers, self.fork = directory, servers, fork
        self.is_from_template = template is not None
        self.environment = get_clean_environment() | {"REACH_ADMIN_KEY": ADMIN_API_KEY}
        self._exit_stack = ExitStack()
        self._activation = ExitStack()
        if not template:
            self.environment["REACH_ADMIN_PASSWORD"] = ADMIN_PASSWORD
        if servers:
            self.environment |= servers.create_database(template["DATABASE_URL"] if template else None)
            if template:
                self.environment["REACH_SECRET_KEY"] = template["REACH_SECRET_KEY"]
            self._exit_stack.callback(servers.drop_database, self.environment["DATABASE_URL"])
        else:
            self.environment["REACH_DATA_DIR"] = str(self.data_directory)
            if template:
                shutil.copytree(template["REACH_DATA_DIR"], self.data_directory)

    @property
    def data_directory(self) -> Path:
        return self.directory / "data"

    @property
    def is_production(self) -> bool:
        return "DATABASE_URL" in self.environment

    def write_config(self, text: str) -> Path:
        path = self.directory / f"{make_unique_name('relay')}.yaml"
        path.write_text(text)
        return path

    def run_command(
        self, *command: object, fork: bool | None = None, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        """Run a console script, with `variables` added to the deployment's environment."""
        fork = self.fork if fork is None else fork
        with tempfile.TemporaryDirectory() as output_directory:
            stdout, stderr = Path(output_directory, "stdout"), Path(output_directory, "stderr")
            process = start_command(command, self.environment | variables, self.directory, stdout, stderr, fork=fork)
            try:
                exit_status = process.wait(COMMAND_TIMEOUT_SECONDS)
            finally:
                process.kill()
            return subprocess.CompletedProcess(process.args, exit_status, stdout.read_text(), stderr.read_text())

    def run_manage(
        self, *arguments: object, fork: bool | None = None, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        return self.run_command("agent-reach-manage", *arguments, fork=fork, **variables)

    def execute_sql(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        """Run and commit one statement on a new connection, and return its rows. The placeholder is `?`."""
        connection: Any
        if self.is_production:
            connection, sql = psycopg.connect(self.environment["DATABASE_URL"]), sql.replace("?", "%s")
        else:
            connection = sqlite3.connect(Path(self.environment["REACH_DATA_DIR"]) / "relay.sqlite3", timeout=10)
        with closing(connection), connection:
            cursor = connection.execute(sql, parameters)
            column_names = [column[0] for column in cursor.description or ()]
            return [dict(zip(column_names, row, strict=True)) for row in cursor.fetchall()] if column_names else []

    def list_journal_entries(self, subject: str) -> list[dict[str, Any]]:
        return self.execute_sql("SELECT * FROM registry_journalentry WHERE subject = ? ORDER BY id", subject)

    def wait_for_call_log_entry(self, response: Response | Mapping[str, Any]) -> dict[str, Any]:
        """Return the call log's row for the `trace_id` of `response`."""

        def find_rows() -> list[dict[str, Any]]:
            self.flush_recorders()
            return self.execute_sql("SELECT * FROM routing_calllogentry WHERE trace_id = ?", response["trace_id"])

        row = wait_until(find_rows)[0]
        json_columns = [name for name in ("attempts", "passed_over") if isinstance(row[name], str)]  # in SQLite
        return row | {name: json.loads(row[name]) for name in json_columns}

    def activate(self) -> None:
        """Point this process's Django at this deployment, in place of the active one."""
        if Deployment.active is not self:
            deactivate_deployment()
            self._activation.enter_context(apply_environment(self.environment))
            Deployment.active = self

    def deactivate(self) -> None:
        self._activation.close()
        if Deployment.active is self:
            Deployment.active = None

    def run_in_thread(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `function`, which may use the ORM. Django refuses that in a thread where Playwright's loop runs."""

        def call_function() -> T:
            try:
                return function(*args, **kwargs)
            finally:
                close_old_connections()

        self.activate()
        return _orm_executor.submit(call_function).result()

    def run_task(self, *task_names: str) -> None:
        """Run each Celery task once in this process, such as "routing.tasks.roll_up"."""
        from celery import current_app  # slow to import

        self.flush_recorders()
        for task_name in task_names:
            import_module(task_name.rpartition(".")[0])
            self.run_in_thread(current_app.tasks[task_name].run)
        self.sync_journal()

    def run_health_checks(self, *agents: Any) -> None:
        """Probe the stub `agents` once, whether or not their checks are due. Other checks that are due run too."""
        for agent in agents:
            sql = "UPDATE registry_endpoint SET check_claimed_at = '2020-01-01 00:00:00' WHERE agent_id = ?"
            self.execute_sql(sql, agent.id)
        self.run_task("routing.tasks.check_health")

    def flush_recorders(self) -> None:
        """Write the statistics and the call log of in-process relays. A relay process does so every second."""

    def sync_journal(self) -> None:
        """Update the caches of in-process relays. A relay process does so four times a second."""

    def take_tracebacks(self) -> list[str]:
        """Return the tracebacks that relays have logged since the last call. Any that remain fail the test."""
        return []

    def assert_no_tracebacks(self) -> None:
        tracebacks = self.take_tracebacks()
        assert not tracebacks, "A relay logged a traceback:\n" + "\n".join(tracebacks)

    def close(self) -> None:
        self.deactivate()
        self._exit_stack.close()
        self.assert_no_tracebacks()


def deactivate_deployment() -> None:
    if Deployment.active:
        Deployment.active.deactivate()


def create_template(directory: Path, servers: DatabaseServers | None = None) -> dict[str, str]:
    """Migrate a new database and create its admin login and API key. Return its environment."""
    deployment = Deployment(directory, servers, fork=True)
    if not servers:
        deployment.data_directory.mkdir(mode=0o700)
        (deployment.data_directory / "secret_key").touch(mode=0o600)
        (deployment.data_directory / "secret_key").write_text(SECRET_KEY)
    result = deployment.run_manage("prepare")
    assert result.returncode == 0, result.stderr
    return deployment.environment
