"""Points the test process's Django at one deployment at a time."""

import os
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakSet

import django
from django.conf import settings
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from django.db import connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.test import override_settings

from tests.support.environment import PRODUCT_VARIABLE_PREFIXES, REPOSITORY_ROOT, SECRET_KEY, get_clean_environment

_connections_of_all_threads: WeakSet[BaseDatabaseWrapper] = WeakSet()
_initial_settings: dict[str, Any] = {}


def set_up_django(empty_directory: Path, *, is_production: bool) -> None:
    """Load the settings with no usable database, and ignore any deployment that the shell's variables point at."""
    for name in os.environ.keys() - get_clean_environment().keys():
        if not name.startswith("PYTEST_"):
            del os.environ[name]
    if is_production:
        variables = {
            "DATABASE_URL": f"postgres:///none?host={empty_directory}",
            "REDIS_URL": f"unix://{empty_directory}/redis.sock",
            "REACH_SECRET_KEY": SECRET_KEY,
        }
    else:
        variables = {"REACH_DATA_DIR": str(empty_directory)}
        (empty_directory / "secret_key").write_text(SECRET_KEY)
    os.environ.update(variables, DJANGO_SETTINGS_MODULE="reach_project.settings")
    django.setup()
    _initial_settings.update(_evaluate_settings())
    settings.SERVESTATIC_AUTOREFRESH = True  # finds static files on demand, instead of at each relay's start
    PBKDF2PasswordHasher.iterations = 1  # the default takes a third of a second for each login
    connection_created.connect(_track_connection)


@contextmanager
def apply_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Apply the product's variables in `environment`, and the settings that a process would derive from them."""
    with _set_variables(environment):
        new_settings = _evaluate_settings()
        database = new_settings.pop("DATABASES")["default"]
        if not new_settings["PRODUCTION"]:
            database["OPTIONS"]["init_command"] += "; PRAGMA synchronous=OFF"
        changed_settings = {name: value for name, value in new_settings.items() if value != _initial_settings.get(name)}
        changed_settings["CHANNEL_LAYERS"] = new_settings["CHANNEL_LAYERS"]  # an override discards the cached layer
        _discard_connections()
        # Every thread's connection refers to this one dict.
        with override_settings(**changed_settings), mock.patch.dict(connection.settings_dict, database):
            try:
                yield
            finally:
                _discard_connections()


@contextmanager
def _set_variables(environment: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, restore only the variables that were set here."""
    variables = {name: value for name, value in environment.items() if name.startswith(PRODUCT_VARIABLE_PREFIXES)}
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def _evaluate_settings() -> dict[str, Any]:
    module_globals = runpy.run_path(str(REPOSITORY_ROOT / "reach_project/settings.py"))
    return {name: value for name, value in module_globals.items() if name.isupper()}


def _track_connection(connection: BaseDatabaseWrapper, **_: Any) -> None:
    _connections_of_all_threads.add(connection)


def _discard_connections() -> None:
    for wrapper in list(_connections_of_all_threads):
        # Only its own thread may call `close`. The driver closes a connection that has no reference.
        if wrapper.connection is not None and settings.PRODUCTION:
            wrapper.connection.close()
        wrapper.connection = None
    if settings.PRODUCTION:
        connection.close_pool()  # type: ignore[attr-defined]
