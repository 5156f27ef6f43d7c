"""Runs a relay: prepares the database, starts the child processes, and serves until it is stopped."""

import errno
import json
import socket
import sys
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError
from django.db import OperationalError, connection

from reach_common.errors import Problem
from reach_common.http.timeouts import STREAM_TIMEOUT_FACTOR, Timeouts
from reach_common.redaction import redact_secrets
from reach_project import bootstrap
from reach_project.asgi import application
from reach_project.demo import setup
from reach_project.environment import read_variable
from reach_project.secret_key.fencing import STALE_KEY_MESSAGE, RotationWatcher
from reach_project.server.listener import format_listen_error
from reach_project.server.process import raise_file_limit, supervise_child
from reach_project.server.relay_server import RelayServer
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.table import RoutingTable

MAX_TIMEOUT_SECONDS = 86_400
# After this, the banner is printed even if no demo agent is ready. The error of its curl command then gives the cause.
DEMO_START_TIMEOUT_SECONDS = 30


def run_relay(
    listener: socket.socket, config_path: Path | None, *, run_celery: bool, is_demo: bool, is_disposable: bool
) -> None:
    """Run the relay on `listener` until it is stopped.

    `is_disposable` means that the data directory belongs to the demo, so the admin login is reset and printed at each
    start.
    """
    write_timeout = _read_seconds("REACH_WRITE_TIMEOUT_SECONDS", default=60)
    read_timeout = _read_seconds("REACH_READ_TIMEOUT_SECONDS", default=30)
    timeouts = Timeouts(read_timeout, write_timeout, STREAM_TIMEOUT_FACTOR * write_timeout)
    grace_seconds = _read_seconds("REACH_SHUTDOWN_GRACE_SECONDS", default=135, minimum=10)
    database_timeout = _read_seconds("REACH_DATABASE_TIMEOUT_SECONDS", default=60)
    raise_file_limit()
    host, port = listener.getsockname()[:2]
    local_host = _get_local_host(host)
    relay_url = f"http://{local_host}:{port}"
    settings.ALLOWED_HOSTS.append(local_host)
    services = application.services
    services.get(RelayHeartbeat).name += f":{port}"
    try:
        new_secrets = bootstrap.prepare_deployment(config_path)
        has_configured_secrets = read_variable("REACH_ADMIN_PASSWORD") or read_variable("REACH_ADMIN_KEY")
        if is_disposable and not (new_secrets or has_configured_secrets):
            new_secrets = bootstrap.reset_admin()
        demo_keys = setup.install_demo() if is_demo else {}
    except (CommandError, Problem) as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(redact_secrets(f"Cannot use the database: {error}"))
    connection.close()
    if settings.PRODUCTION:
        from reach_common.db.postgres_connection import TimeoutConnection

        TimeoutConnection.response_timeout_seconds = database_timeout  # set after the migrations, which may take longer

    demo_deadline = time.monotonic() + DEMO_START_TIMEOUT_SECONDS

    def may_print_banner() -> bool:
        return not is_demo or time.monotonic() > demo_deadline or setup.is_demo_ready(services.get(RoutingTable))

    banner = _format_banner(relay_url, new_secrets, is_disposable)
    with ExitStack() as children:
        if run_celery:
            children.enter_context(supervise_child("reach_project.celery"))
        if is_demo:
            environment = {"AGENT_REACH_URL": relay_url, "DEMO_KEYS": json.dumps(demo_keys)}
            children.enter_context(supervise_child("reach_project.demo.agents", environment))
            banner += setup.format_instructions(relay_url, demo_keys["demo"])
        try:
            RelayServer(application, listener, timeouts, grace_seconds, banner, may_print_banner).run()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            # Another process took the port during start-up. Print the generated secrets, which are shown only once.
            sys.exit(f"{format_listen_error(host, port, error)}\n{bootstrap.format_fields(new_secrets)}")
    if services.get(RotationWatcher).has_stopped_relay:
        sys.exit(STALE_KEY_MESSAGE)


def _read_seconds(variable: str, default: float, minimum: float = 1) -> float:
    value = read_variable(variable)
    with suppress(ValueError):
        if minimum <= (seconds := float(value or default)) <= MAX_TIMEOUT_SECONDS:
            return seconds
    sys.exit(f"{variable} must be a number of seconds from {minimum} to {MAX_TIMEOUT_SECONDS}, not {value!r}.")


def _get_local_host(host: str) -> str:
    """Return the URL host by which this machine reaches a listener that is bound to `host`."""
    if ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"[{host}]" if ":" in host else host


def _format_banner(relay_url: str, new_secrets: dict[str, str], is_disposable: bool) -> str:
    fields = {"Console": f"{settings.PUBLIC_URL or relay_url}/", **new_secrets}
    if "Login" not in fields:
        fields["Login"] = bootstrap.describe_existing_login()
    fields["Data"] = "PostgreSQL and Redis" if settings.PRODUCTION else str(settings.DATA_DIR)
    reminder = "\nKeep the secrets above: they are shown only once.\n" if new_secrets and not is_disposable else ""
    return f"\nAgent-Reach is running.\n\n{bootstrap.format_fields(fields)}\n{reminder}"
