"""An agent or Celery process that the soak test can kill and restart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.support.deployments.processes import start_command
from tests.support.environment import REPOSITORY_ROOT, get_clean_environment


class ManagedProcess:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str], log_path: Path) -> None:
        self._command, self._log_path = command, log_path
        self._environment = {**get_clean_environment(), **environment}
        log_path.write_bytes(b"")

    def start(self) -> None:
        log_path = self._log_path
        self.process = start_command(self._command, self._environment, REPOSITORY_ROOT, log_path, log_path, fork=False)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
