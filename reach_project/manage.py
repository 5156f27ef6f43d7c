"""The agent-reach-manage command: checks the deployment and its secret key, then runs Django's CLI."""

import os
import sys
import tempfile
from pathlib import Path

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, execute_from_command_line, get_commands
from django.db import OperationalError, connection

from reach_common.redaction import redact_secrets
from reach_project.environment import get_data_directory, read_variable

COMMANDS_WITHOUT_DATA = {"help", "version", "--version", "check", "diffsettings", "makemigrations", "spectacular"}
COMMANDS_THAT_CREATE_DATA = {"migrate", "prepare", "restore"}
COMMANDS_FOR_ANY_SCHEMA = {"backup", "restore", "move_from", "prepare"}
# These handle a wrong secret key, and the data of an earlier release, themselves.
SELF_CHECKING_COMMANDS = {*COMMANDS_FOR_ANY_SCHEMA, "rotate_secret_key", "reset_secret_key"}


def main() -> None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "reach_project.settings")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command = sys.argv[1] if len(sys.argv) > 1 else "help"
    try:
        if command in COMMANDS_WITHOUT_DATA or {"-h", "--help"}.intersection(sys.argv):
            _run_without_data()
        else:
            _check_deployment(command)
            execute_from_command_line()
    except (CommandError, ImproperlyConfigured) as error:
        sys.exit(str(error))
    except OperationalError as error:
        sys.exit(redact_secrets(f"Cannot use the database: {error}"))


def _run_without_data() -> None:
    """Run the command on a temporary data directory, because loading the settings creates that directory."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["REACH_DATA_DIR"] = directory
        django.setup()  # Django's command line would hide an error in the settings
        execute_from_command_line()


def _check_deployment(command: str) -> None:
    is_embedded = not (read_variable("DATABASE_URL") or read_variable("REDIS_URL"))
    needs_data_directory = is_embedded and command not in COMMANDS_THAT_CREATE_DATA
    if needs_data_directory and not os.access(get_data_directory() / "relay.sqlite3", os.R_OK):
        raise _create_no_data_error(get_data_directory())
    django.setup()

    from reach_project.data.migration_runner import list_pending_migrations
    from reach_project.secret_key.verification import check_secret_key

    # Django's own commands, such as shell and showmigrations, work on any schema.
    needs_schema = (
        command not in COMMANDS_FOR_ANY_SCHEMA and get_commands().get(command, "django.core") != "django.core"
    )
    if needs_schema and "registry_settings" not in connection.introspection.table_names():
        if is_embedded:
            raise _create_no_data_error(settings.DATA_DIR)
        raise CommandError("The database in DATABASE_URL holds no relay data. Run `agent-reach-manage prepare` first.")
    if command not in SELF_CHECKING_COMMANDS:
        check_secret_key()
        if needs_schema and list_pending_migrations():
            raise CommandError("The data is from an earlier release. Run `agent-reach-manage prepare` to migrate it.")


def _create_no_data_error(data_directory: Path) -> CommandError:
    return CommandError(
        f"Found no relay data in {data_directory}. If the relay runs with --data-dir, set REACH_DATA_DIR to that "
        "directory. For production, set DATABASE_URL, REDIS_URL and REACH_SECRET_KEY."
    )
