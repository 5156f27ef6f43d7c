"""Rotation and reset of the secret key.

Each `encrypted_*` model field holds a ciphertext or an empty string.
"""

import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.contrib.sessions.models import Session
from django.core.management import CommandError
from django.db.models import Model

from reach_common import crypto
from reach_project.bootstrap import COMMAND_LINE_ACTOR
from reach_project.data.migration_runner import apply_pending_migrations
from reach_project.files import sync_to_disk, write_private_file
from reach_project.models import SecretKeyFingerprint
from reach_project.secret_key.verification import check_secret_key, get_key_file, get_pending_file
from registry import journal


def rotate_secret_key(new_key: str) -> None:
    """Re-encrypt the stored secrets with `new_key` in one transaction, and replace the key file if there is one.

    An empty `new_key` is generated. After an interruption, the same call completes the rotation.
    """
    key_file = get_key_file()
    if not (new_key or key_file):
        raise CommandError("Set REACH_NEW_SECRET_KEY to a long random string, and keep a copy of it.")
    if new_key == settings.SECRET_KEY:
        raise CommandError("REACH_NEW_SECRET_KEY equals the current secret key. Choose another.")
    new_key = new_key or secrets.token_urlsafe(48)
    try:
        if key_file and _install_pending_file(key_file):
            return
        check_secret_key()
        apply_pending_migrations()
        with journal.write_transaction():
            check_secret_key()  # again, since a concurrent rotation may have held the lock
            if key_file:
                _write_pending_file(key_file, new_key)
            for row, field, ciphertext in _iter_encrypted_values():
                if (plaintext := crypto.decrypt_secret(ciphertext)) is not None:
                    type(row)._base_manager.filter(pk=row.pk).update(
                        **{field: crypto.encrypt_secret(plaintext, new_key)}
                    )
            _switch_fingerprint(new_key, "rotated")
        if key_file:
            _install_pending_file(key_file)
    except OSError as error:
        raise CommandError(
            f"Cannot replace {key_file}: {error.strerror}. Run this with write access to its directory, "
            "or pass the keys in REACH_SECRET_KEY and REACH_NEW_SECRET_KEY and update the file yourself."
        ) from None


def reset_secret_key() -> list[Model]:
    """Adopt this process's secret key for the deployment, and return the rows that it cannot decrypt.

    Those rows are not modified, so a reset with the previous key makes them readable again.
    """
    apply_pending_migrations()
    with journal.write_transaction():
        if SecretKeyFingerprint.get_stored() != crypto.compute_fingerprint(settings.SECRET_KEY):
            _switch_fingerprint(settings.SECRET_KEY, "reset")
        return [row for row, _, ciphertext in _iter_encrypted_values() if crypto.decrypt_secret(ciphertext) is None]


def _iter_encrypted_values() -> Iterator[tuple[Model, str, str]]:
    """Yield (row, field name, ciphertext) for every non-empty encrypted field."""
    for model in apps.get_models():
        for field in crypto.list_encrypted_fields(model):
            for row in model._base_manager.filter(**{f"{field}__gt": ""}):
                yield row, field, getattr(row, field)


def _switch_fingerprint(secret_key: str, event: str) -> None:
    SecretKeyFingerprint.objects.update_or_create(defaults={"fingerprint": crypto.compute_fingerprint(secret_key)})
    Session.objects.all().delete()  # they are signed with the previous key
    journal.record_entry(journal.Topic.SETTINGS, "secret_key", event, COMMAND_LINE_ACTOR)


def _write_pending_file(key_file: Path, new_key: str) -> None:
    """Write `new_key` with the owner and mode of `key_file`, so that relays can read it after a rotation by root."""
    pending_file, key_file_stat, own_uid = get_pending_file(key_file), key_file.stat(), os.geteuid()
    write_private_file(pending_file, new_key)
    if key_file_stat.st_uid != own_uid or own_uid == 0:
        os.chown(pending_file, key_file_stat.st_uid, key_file_stat.st_gid)
    pending_file.chmod(stat.S_IMODE(key_file_stat.st_mode))


def _install_pending_file(key_file: Path) -> bool:
    """Replace `key_file` with the pending file if the database has committed to that key. Return whether it did."""
    if not (pending_file := get_pending_file(key_file)).exists():
        return False
    with journal.write_transaction():
        if crypto.compute_fingerprint(pending_file.read_text().strip()) != SecretKeyFingerprint.get_stored():
            return False
        pending_file.replace(key_file)
    sync_to_disk(key_file.parent)
    return True
