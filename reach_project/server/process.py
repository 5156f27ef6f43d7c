"""Process-level concerns: resource limits, forced exit, and supervision of child processes."""

import logging
import os
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

TARGET_FILE_LIMIT = 65_536
RESTART_DELAY_SECONDS = 2

logger = logging.getLogger(__name__)


def raise_file_limit() -> None:
    """Raise the soft limit on open files, which is usually 1,024 or less. Each in-flight call holds two sockets."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = TARGET_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else min(TARGET_FILE_LIMIT, hard_limit)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, target_limit), hard_limit))


def get_connection_limit() -> int:
    """Return the inbound connection limit, which leaves file descriptors for upstreams, stores and files."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit * 3 // 4


def shorten_gil_switch_interval() -> None:
    """Set the switch interval to 0.5 ms.

    After each system call and each SQLite row, a thread waits that long for a CPU-bound thread to release the GIL.
    """
    sys.setswitchinterval(0.0005)


def schedule_exit(delay_seconds: float, reason: str, exit_status: int = 0) -> None:
    """End the process after `delay_seconds`, even if Python is waiting for a thread that is blocked on a socket."""

    def exit_process() -> None:
        logger.warning("Exiting now: %s", reason)
        os._exit(exit_status)

    timer = threading.Timer(delay_seconds, exit_process)
    timer.daemon = True
    timer.start()


@contextmanager
def supervise_child(module: str, environment: Mapping[str, str] | None = None) -> Iterator[None]:
    """Run `python -m module`, and restart it whenever it exits. The module must call `exit_with_parent`."""
    stop_event = threading.Event()
    read_fd, write_fd = os.pipe()

    def restart_until_stopped() -> None:
        while not stop_event.is_set():
            exit_status = subprocess.call(
                [sys.executable, "-P", "-m", module],
                stdin=read_fd,
                env={**os.environ, **(environment or {})},
                start_new_session=True,  # Ctrl-C goes only to the relay, which drains its calls first
            )
            if not stop_event.wait(RESTART_DELAY_SECONDS):
                logger.error("Child process %s exited with status %d; restarting it", module, exit_status)

    supervisor = threading.Thread(target=restart_until_stopped, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stop_event.set()
        os.close(write_fd)
        supervisor.join(5)


def exit_with_parent() -> None:
    """Make this child process exit when stdin reaches EOF, which happens however the parent relay exits."""

    def exit_on_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=exit_on_eof, daemon=True).start()
