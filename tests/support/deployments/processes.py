"""Starts the product's commands as child processes.

Imports are most of a command's start-up time. So a command can be forked from a server process that has done them
already; see preload.py.
"""

import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.support.environment import BIN_DIRECTORY, get_clean_environment

MAIN_MODULES = {
    "agent-reach-manage": "reach_project.manage",
    "agent-reach-relay": "reach_project.cli",
    "celery": "celery.__main__",
}
CONSTANTS_VARIABLE = "REACH_TEST_CONSTANTS"  # JSON: the module constants that a fork replaces, by dotted name
# The interpreter and libraries read these when they start, so a fork would not see a change.
START_UP_VARIABLE_PREFIXES = ("AIOHTTP_", "GRPC_", "LANG", "LC_", "LD_", "PYTHON", "SSL_")

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(["tests.support.deployments.preload"])
_initial_environment = get_clean_environment()


class ForkedProcess:
    """A process from the fork server, with the methods of `subprocess.Popen` that tests use."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cwd: Path, stdout: Path, stderr: Path
    ) -> None:
        self.args = command
        arguments = command, dict(environment), cwd, stdout, stderr
        self._process = _fork_context.Process(target=_run_entry_point, args=arguments)
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return self.returncode

    def send_signal(self, signal_number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()


Process = ForkedProcess | subprocess.Popen[bytes]


def start_command(
    command: Sequence[object],
    environment: Mapping[str, str],
    cwd: Path,
    stdout: Path,
    stderr: Path,
    *,
    fork: bool,
    command_prefix: Sequence[object] = (),
) -> Process:
    """Start `command[0]`, a console script or an absolute path. Append its output to `stdout` and `stderr`.

    `command_prefix` is a wrapper such as `taskset`. `fork` is ignored with one, or if `environment` changes a variable
    in START_UP_VARIABLE_PREFIXES.
    """
    name, *arguments = map(str, command)
    changed_variables = [variable for variable, _ in environment.items() ^ _initial_environment.items()]
    needs_exec = any(variable.startswith(START_UP_VARIABLE_PREFIXES) for variable in changed_variables)
    with stdout.open("ab") as stdout_file, stderr.open("ab") as stderr_file:
        if fork and not (needs_exec or command_prefix):
            return ForkedProcess([name, *arguments], environment, cwd, stdout, stderr)
        full_command = [*map(str, command_prefix), str(BIN_DIRECTORY / name), *arguments]
        return subprocess.Popen(full_command, env=environment, cwd=cwd, stdout=stdout_file, stderr=stderr_file)


def stop_fork_server() -> None:
    """Stop and reap the server, so that the CPU time of its children counts as this process's."""
    for child in multiprocessing.active_children():
        child.kill()
    forkserver._forkserver._stop()  # type: ignore[attr-defined]


def list_child_pids(pid: int) -> list[int]:
    return list(map(int, subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True).stdout.split()))


def read_rss_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def is_running(pid: int) -> bool:
    """Return whether process `pid` exists and is not a zombie."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def _run_entry_point(command: list[str], environment: dict[str, str], cwd: Path, stdout: Path, stderr: Path) -> None:
    for path, descriptor in ((stdout, 1), (stderr, 2)):
        with path.open("ab") as output_file:
            os.dup2(output_file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for name, value in json.loads(environment.get(CONSTANTS_VARIABLE, "{}")).items():
        mock.patch(name, value).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = command
    sys.exit(importlib.import_module(MAIN_MODULES[command[0]]).main())
