"""Prepares the database and creates the first admin login and API key. Neither has a default value."""

import secrets
import shlex
from pathlib import Path

from axes.utils import reset as forget_failed_logins
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from agent_reach.wire.types import Token
from reach_common import crypto, validation
from reach_project.data.migration_runner import apply_pending_migrations
from reach_project.environment import get_default_data_directory, read_variable
from reach_project.files import write_private_file
from reach_project.secret_key.verification import check_secret_key, record_secret_key
from registry import journal
from registry.actions.keys import ApiKeySpec, create_api_key, revoke_api_key
from registry.models import ApiKey

ADMIN_NAME = "admin"
COMMAND_LINE_ACTOR = "the command line"


def prepare_deployment(config_path: Path | None) -> dict[str, str]:
    """Migrate, apply `config_path`, and ensure that an admin login and an API key exist.

    Return any generated secrets by label, to be printed once. If REACH_LOGIN_PATH is set, write them to that file
    instead.
    """
    check_secret_key()  # first, so that a process with the wrong key changes nothing
    apply_pending_migrations()
    with journal.write_transaction():
        record_secret_key()
    if config_path:
        call_command("apply", config_path, verbosity=0)
    with journal.write_transaction():
        new_secrets = _ensure_password() | _ensure_api_key()
        if not (new_secrets and (login_path := read_variable("REACH_LOGIN_PATH"))):
            return new_secrets
        try:  # before the commit, so that a failed write rolls the new secrets back
            write_private_file(Path(login_path), f"{format_fields(new_secrets)}\n")
        except OSError as error:
            raise CommandError(f"Cannot write REACH_LOGIN_PATH={login_path}: {error.strerror}.") from None
    return {}


def describe_existing_login() -> str:
    """Return the banner's login line for a start that generated no password."""
    if read_variable("REACH_ADMIN_PASSWORD"):
        password = "in REACH_ADMIN_PASSWORD"
    else:
        password = f"in {login_path}" if (login_path := read_variable("REACH_LOGIN_PATH")) else "unchanged"
    command = "agent-reach-manage reset_admin"
    if not settings.PRODUCTION and get_default_data_directory("relay").resolve() != settings.DATA_DIR:
        command = f"REACH_DATA_DIR={shlex.quote(str(settings.DATA_DIR))} {command}"
    return f"{ADMIN_NAME} (password {password}; `{command}` resets it)"


@journal.write_transaction()
def reset_admin() -> dict[str, str]:
    """Replace the password of the user `admin` and the API keys named `admin`. Return the new secrets by label."""
    previous_keys = list(ApiKey.objects.filter(name=ADMIN_NAME, revoked_at=None))
    new_secrets = _set_password(None) | _create_admin_key(None)
    for key in previous_keys:
        revoke_api_key(key.pk, COMMAND_LINE_ACTOR)
    return new_secrets


def format_fields(fields: dict[str, str]) -> str:
    return "\n".join(f"  {label:<11}{value}" for label, value in fields.items())


def _ensure_password() -> dict[str, str]:
    configured_password = read_variable("REACH_ADMIN_PASSWORD")
    if not configured_password:
        return {} if User.objects.exists() else _set_password(None)
    user = User.objects.filter(username=ADMIN_NAME).first()
    return {} if user and user.check_password(configured_password) else _set_password(configured_password)


def _set_password(configured_password: str | None) -> dict[str, str]:
    password = configured_password or secrets.token_urlsafe(15)
    user, _ = User.objects.get_or_create(username=ADMIN_NAME)
    user.is_active = user.is_staff = user.is_superuser = True
    user.set_password(password)
    user.save()
    forget_failed_logins(username=ADMIN_NAME)
    journal.record_entry(journal.Topic.USER, ADMIN_NAME, "password_set", COMMAND_LINE_ACTOR)
    return {} if configured_password else {"Login": f"{ADMIN_NAME} / {password}"}


def _ensure_api_key() -> dict[str, str]:
    configured_key = read_variable("REACH_ADMIN_KEY")
    if not configured_key:
        return {} if ApiKey.objects.exists() else _create_admin_key(None)
    validation.convert_value(configured_key, Token, path="REACH_ADMIN_KEY")
    # A revoked API key stays revoked, even if REACH_ADMIN_KEY still holds it.
    is_stored = ApiKey.objects.filter(digest=crypto.hash_api_key(configured_key.encode())).exists()
    return {} if is_stored else _create_admin_key(configured_key)


def _create_admin_key(configured_key: str | None) -> dict[str, str]:
    _, secret = create_api_key(ApiKeySpec(ADMIN_NAME, "admin"), COMMAND_LINE_ACTOR, configured_key)
    return {} if configured_key else {"Admin key": secret}
