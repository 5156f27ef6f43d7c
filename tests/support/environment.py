"""Paths, credentials and environment variables that all test deployments share."""

import itertools
import os
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent
ADMIN_API_KEY = "the-admin-key-of-the-tests"
ADMIN_PASSWORD = "the admin password of the tests"
SECRET_KEY = "the secret key of the tests"
PRODUCT_VARIABLE_PREFIXES = ("DATABASE_", "REDIS_URL", "REACH_", "AGENT_REACH_", "DJANGO_", "OTEL_")

_name_counter = itertools.count(1)


def make_unique_name(prefix: str) -> str:
    return f"{prefix}_{next(_name_counter)}"


def get_clean_environment() -> dict[str, str]:
    """Return `os.environ` without the variables that configure the product."""
    # With PYTHONDONTWRITEBYTECODE, every child process would compile the source again.
    excluded_prefixes = (*PRODUCT_VARIABLE_PREFIXES, "PYTHONDONTWRITEBYTECODE", "PYTEST_")
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
