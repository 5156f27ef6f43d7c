"""Validation of database URLs. No tool may open the relay's own data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote

from django.conf import settings

from reach_common.errors import ValidationError
from reach_common.http import ssrf
from toolbox.adapters import addresses

SQLITE_URL_PREFIX = "sqlite:///"
SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")


def validate_sqlite_endpoint(endpoint: str) -> None:
    if endpoint == SQLITE_URL_PREFIX or "?" in endpoint:
        raise ValidationError("endpoint", "must be a file path with no options, such as sqlite:////srv/shop.db.")
    if is_relay_data_file(get_sqlite_path(endpoint)):
        raise ValidationError("endpoint", "is in the relay's own data directory, which tools must not access.")


def validate_postgres_endpoint(endpoint: str, denied_networks: Sequence[ssrf.Network]) -> None:
    example = "postgresql://host/db or sqlite:////srv/shop.db"
    parts = addresses.parse_endpoint(endpoint, ("postgresql", "postgres"), example)
    if parts.password is not None:
        raise ValidationError("endpoint", "must not contain a password. Set auth to a basic credential.")
    if not parts.path.strip("/"):
        raise ValidationError("endpoint", "must include a database name, as in postgresql://host/db.")
    options = parse_qsl(parts.query, keep_blank_values=True)
    if any(name != "sslmode" or value not in SSL_MODES for name, value in options):
        raise ValidationError("endpoint", f"accepts only the option sslmode, with one of {', '.join(SSL_MODES)}.")
    if _is_relay_database(parts):
        raise ValidationError("endpoint", "is the relay's own database, which tools must not access.")
    addresses.validate_host(endpoint, denied_networks)


def _is_relay_database(parts: SplitResult) -> bool:
    """Return whether the URL has the host, port and name of the relay's own database.

    An alias is detected later, when `PostgresDatabase` connects and finds the relay's tables.
    """
    if not settings.PRODUCTION:
        return False
    relay_database: dict[str, Any] = settings.DATABASES["default"]
    address = parts.hostname, parts.port or 5432, unquote(parts.path[1:])
    return address == (relay_database["HOST"].lower(), int(relay_database["PORT"] or 5432), relay_database["NAME"])


def get_sqlite_path(endpoint: str) -> Path:
    try:
        return Path(unquote(endpoint.removeprefix(SQLITE_URL_PREFIX))).resolve()
    except (ValueError, OSError, RuntimeError):
        raise ValidationError("endpoint", "is not a valid file path.") from None


def is_relay_data_file(path: Path) -> bool:
    if settings.PRODUCTION:
        return False
    try:
        return path.is_relative_to(settings.DATA_DIR) or path.samefile(settings.DATABASES["default"]["NAME"])
    except OSError:
        return False
