"""Environment variables, the data directory and generated secrets.

Any variable NAME can be read from a file, NAME_FILE.
"""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import environ
from django.core.exceptions import ImproperlyConfigured

env = environ.FileAwareEnv()


def read_variable(name: str) -> str:
    """Return the stripped value of the environment variable `name`, or an empty string if it is unset."""
    try:
        value: str = env.ENVIRON.get(name, "")
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot read {name}_FILE={error.filename}: {error.strerror}.") from None
    return value.strip()


def get_default_data_directory(name: str) -> Path:
    return Path(read_variable("XDG_DATA_HOME") or Path.home() / ".local/share") / "agent-reach" / name


def get_data_directory() -> Path:
    return Path(read_variable("REACH_DATA_DIR") or get_default_data_directory("relay")).resolve()


def read_or_create_secret(path: Path) -> str:
    """Return the secret in `path`. If the file is missing, generate it, readable only by its owner."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
            temporary_file.write(secrets.token_urlsafe(48))
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            with suppress(FileExistsError):  # another process created it first
                path.hardlink_to(temporary_file.name)
    return path.read_text().strip()
