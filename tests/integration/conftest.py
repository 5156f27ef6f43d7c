"""Integration tests use a database, and relays that run inside the test process."""

import pytest

from tests.support.deployments.in_process_relay import InProcessDeployment
from tests.support.fixtures import *  # noqa: F403


@pytest.fixture(scope="session")
def deployment_class():
    return InProcessDeployment


@pytest.fixture(scope="session")
def activates_deployment():
    """The ORM and the relays use the test's database."""
    return True
