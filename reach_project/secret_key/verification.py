"""Checks this process's secret key against a database. It uses plain SQL, because it runs before migrations."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.core import signing
from django.core.management import CommandError
from django.db import connection

from reach_common import crypto
from reach_project.environment import read_variable
from reach_project.models import SecretKeyFingerprint

KEY_FILE_NAME = "secret_key"
# Every encrypted column of release 0.1.0, which stored no fingerprint.
LEGACY_ENCRYPTED_COLUMNS = {"registry_endpoint": "sealed_token", "toolbox_credential": "sealed_secret"}


class SecretKeyMismatchError(CommandError):
    def __init__(self) -> None:
        key_file = get_key_file()
        source = f"The secret key in {key_file}" if key_file else "REACH_SECRET_KEY"
        location = "the database" if settings.PRODUCTION else f"the data in {settings.DATA_DIR}"
        if key_file and get_pending_file(key_file).exists():
            advice = "A rotation was interrupted: run `agent-reach-manage rotate_secret_key` to complete it."
        else:
            advice = (
                "Start with that key, in REACH_SECRET_KEY or its file; after a rotation it is the new one. "
                "To change the key, run `agent-reach-manage rotate_secret_key` with the current one. "
                "If it is lost, run `agent-reach-manage reset_secret_key`."
            )
        super().__init__(f"{source} is not the key that {location} is encrypted with. {advice}")


def get_key_file() -> Path | None:
    """Return the file that this process read its secret key from, or None if REACH_SECRET_KEY holds the value."""
    if path := os.environ.get("REACH_SECRET_KEY_FILE"):
        return Path(path).resolve()
    return None if read_variable("REACH_SECRET_KEY") else (settings.DATA_DIR / KEY_FILE_NAME).resolve()


def get_pending_file(key_file: Path) -> Path:
    """Return the file that holds the new key from before a rotation commits until it replaces `key_file`."""
    return key_file.with_name(f"{key_file.name}.new")


def check_secret_key() -> None:
    """Raise SecretKeyMismatchError if the deployment's data belongs to another secret key."""
    table_names = connection.introspection.table_names()
    with connection.cursor() as cursor:
        is_match = match_secret_key(cursor, table_names)
    if is_match is None and table_names and not settings.PRODUCTION:
        generated_file = settings.DATA_DIR / KEY_FILE_NAME
        is_match = not generated_file.exists() or generated_file.read_text().strip() == settings.SECRET_KEY
    if is_match is False:
        raise SecretKeyMismatchError


def record_secret_key() -> None:
    """Store this process's fingerprint if there is none. Call it under the journal's lock."""
    check_secret_key()
    SecretKeyFingerprint.objects.get_or_create(
        defaults={"fingerprint": crypto.compute_fingerprint(settings.SECRET_KEY)}
    )


def match_secret_key(cursor: Any, table_names: Collection[str]) -> bool | None:
    """Compare this process's key with a database's fingerprint, or else its encrypted values, or else its sessions.

    Return None if the database has none of them.
    """
    if fingerprints := _read_column(cursor, table_names, SecretKeyFingerprint._meta.db_table, "fingerprint"):
        return crypto.compute_fingerprint(settings.SECRET_KEY) in fingerprints
    if encrypted_values := read_legacy_encrypted_values(cursor, table_names):
        return any(crypto.decrypt_secret(value) is not None for value in encrypted_values)
    if sessions := _read_column(cursor, table_names, "django_session", "session_data"):
        return any(map(_has_valid_signature, sessions))
    return None


def read_legacy_encrypted_values(cursor: Any, table_names: Collection[str]) -> list[str]:
    columns = LEGACY_ENCRYPTED_COLUMNS.items()
    return [value for table, column in columns for value in _read_column(cursor, table_names, table, column)]


def _read_column(cursor: Any, table_names: Collection[str], table: str, column: str) -> list[str]:
    if table not in table_names:
        return []
    cursor.execute(f"SELECT {column} FROM {table} WHERE {column} <> ''")
    return [value for (value,) in cursor.fetchall()]


def _has_valid_signature(session_data: str) -> bool:
    try:
        signing.loads(session_data, salt=SessionStore().key_salt)
    except signing.BadSignature:
        return False
    return True
