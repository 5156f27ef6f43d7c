"""Relays and Celery workers as child processes. This module does not need pytest."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from tests.support.clients.api_client import ApiClient
from tests.support.deployments.deployment import Deployment
from tests.support.deployments.processes import CONSTANTS_VARIABLE, list_child_pids, read_rss_megabytes, start_command
from tests.support.environment import BIN_DIRECTORY, make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import reserve_port

READY_MESSAGE = "Agent-Reach is running"


class RelayProcess(ApiClient):
    """An `agent-reach-relay` process, and a client with its admin API key."""

    def __init__(
        self,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        directory: Path,
        port: int | None = None,
        *,
        fork: bool = False,
        program: Path | str = "agent-reach-relay",
        command_prefix: Sequence[object] = (),
        log_path: Path | None = None,
    ) -> None:
        port = port or reserve_port()
        super().__init__(f"http://127.0.0.1:{port}", environment.get("REACH_ADMIN_KEY"))
        self._log_path = log_path = log_path or directory / f"{make_unique_name('relay')}.log"
        log_path.write_text("")
        self._checked_output_length = self._start_count = 0
        command = [program, *arguments, "--port", port]
        self._start_process = partial(
            start_command, command, environment, directory, log_path, log_path, fork=fork, command_prefix=command_prefix
        )
        self.start()

    def start(self) -> None:
        """Start the process, or after it has exited, start it again on the same port."""
        self._start_count = self.output.count(READY_MESSAGE) + 1
        self.process = self._start_process()

    @property
    def output(self) -> str:
        return self._log_path.read_text()

    def take_new_output(self) -> str:
        new_output = self.output[self._checked_output_length :]
        self._checked_output_length += len(new_output)
        return new_output

    def wait_until_ready(self) -> Self:
        def is_ready_or_exited() -> bool:
            return self.output.count(READY_MESSAGE) == self._start_count or self.process.poll() is not None

        wait_until(is_ready_or_exited, timeout=120)
        assert self.process.poll() is None, self.output
        return self

    def list_child_pids(self) -> list[int]:
        return list_child_pids(self.process.pid)

    def get_rss_megabytes(self) -> float:
        return read_rss_megabytes(self.process.pid)

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Send the signal, and return the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(30)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class ProcessDeployment(Deployment):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.relays: list[RelayProcess] = []

    def start_relay(
        self,
        *arguments: object,
        config: str | None = None,
        celery: bool = False,
        port: int | None = None,
        wait: bool = True,
        fork: bool | None = None,
        constants: Mapping[str, float] | None = None,
    ) -> RelayProcess:
        """Start a relay with the command-line `arguments`. `config` is the text of a relay.yaml.

        In a forked relay, `constants` replaces module constants by dotted name, to shorten a fixed delay.
        """
        if not celery:
            arguments += ("--no-background",)
        if config is not None:
            arguments += ("--config", self.write_config(config))
        fork = self.fork if fork is None else fork
        environment = self.environment | ({CONSTANTS_VARIABLE: json.dumps(constants)} if constants else {})
        relay = RelayProcess(arguments, environment, self.directory, port, fork=fork)
        self.relays.append(relay)
        self._exit_stack.callback(relay.kill)
        return relay.wait_until_ready() if wait else relay

    def start_celery(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Start the embedded beat and worker, or with `arguments`, the `celery` command."""
        if arguments:
            command = [str(BIN_DIRECTORY / "celery"), "-A", "reach_project.celery", *arguments]
        else:
            command = [sys.executable, "-m", "reach_project.celery"]
        process = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, cwd=self.directory)
        self._exit_stack.callback(process.communicate)
        self._exit_stack.callback(process.kill)
        return process

    def take_tracebacks(self) -> list[str]:
        return [output for relay in self.relays if "Traceback" in (output := relay.take_new_output())]
