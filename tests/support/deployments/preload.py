"""What the fork server imports: the libraries, Django's apps and the product's views.

The settings are then unloaded, so that each fork evaluates them in its own environment. `reach_project.asgi` and
`reach_project.celery` read settings when they are imported, so they are left to the forks.
"""

import gc
import importlib
import os
import sys
import tempfile

import django
from django.conf import global_settings, settings
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from django.db import connections
from django.db.migrations.loader import MigrationLoader
from django.urls import get_resolver
from django.utils.functional import empty

from tests.support.environment import get_clean_environment

SETTINGS_MODULE = "reach_project.settings"
MODULES = (
    "django.core.management.commands.migrate",
    "pytest",  # multiprocessing imports the parent's main script in each fork
    "reach_project.application",
    "reach_project.bootstrap",
    "reach_project.cli",
    "reach_project.container",
    "reach_project.demo.setup",
    "reach_project.manage",
    "reach_project.server.relay_server",
    "redis.asyncio",
    "servestatic.middleware",
    "tests.support.deployments.processes",
)


def import_product() -> None:
    environment = get_clean_environment()
    with tempfile.TemporaryDirectory() as data_directory:
        os.environ.clear()
        os.environ.update(environment, DJANGO_SETTINGS_MODULE=SETTINGS_MODULE, REACH_DATA_DIR=data_directory)
        django.setup()
        for module in MODULES:
            importlib.import_module(module)
        get_resolver().check()
        MigrationLoader(None)


def unload_settings() -> None:
    settings_module = sys.modules.pop(SETTINGS_MODULE)
    for name in dir(settings):
        if name.startswith("AXES_") and not hasattr(settings_module, name):  # django-axes sets these on import
            setattr(global_settings, name, getattr(settings, name))
    settings._wrapped = empty
    for connection in connections.all(initialized_only=True):
        del connections[connection.alias]
    connections.__init__()  # type: ignore[misc]
    del connections.settings


sys.dont_write_bytecode = False
gc.disable()
import_product()
unload_settings()
gc.freeze()
gc.set_threshold(10_000)  # as in a running relay; migrations allocate heavily
gc.enable()
PBKDF2PasswordHasher.iterations = 1  # the default takes a third of a second for each login
