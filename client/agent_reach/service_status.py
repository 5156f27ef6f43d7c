"""The readiness and errors of a registration or subscription, which run in the background."""

import logging
import threading
from collections.abc import Sequence

from agent_reach.errors import ReachError, ReachTimeout

logger = logging.getLogger("agent_reach")


class ServiceStatus:
    """Written on the background loop, and awaited from any thread.

    `description` names the service in messages, such as "Registration of search-1".
    """

    def __init__(self, description: str, relay_urls: Sequence[str]) -> None:
        self.rejection: ReachError | None = None
        self._description = description
        self._startup_finished = threading.Event()
        self._last_error_message = f"No response from {', '.join(relay_urls)}."
        self._logged_messages: set[str] = set()

    def wait_ready(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for `mark_ready`. Raise the rejection, if there is one."""
        if not self._startup_finished.wait(timeout):
            detail = f"{self._description} was not ready within timeout={timeout} s: {self._last_error_message}"
            raise ReachTimeout(detail, "timeout")
        if self.rejection:
            raise self.rejection

    def mark_ready(self) -> None:
        self._startup_finished.set()

    def mark_rejected(self, error: ReachError) -> None:
        self.rejection = error
        self._startup_finished.set()

    def clear_rejection(self) -> None:
        if self.rejection:
            self.rejection = None
            self.reset_logged_messages()

    def record_transient_error(self, dependency: str, error_message: str) -> None:
        """Record a failure to use `dependency`, such as "relay". The service retries it."""
        self._last_error_message = error_message
        self.log_once(f"{self._description} cannot connect to the {dependency}; retrying. {error_message}")

    def log_once(self, message: str, level: int = logging.WARNING) -> None:
        """Log `message` unless it has been logged since the last `reset_logged_messages`."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.log(level, "%s", message)

    def reset_logged_messages(self) -> None:
        self._logged_messages.clear()
