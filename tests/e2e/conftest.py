"""End-to-end tests use relays that run as child processes."""

from contextlib import ExitStack, closing

import pytest

from tests.support.deployments.relay_process import ProcessDeployment
from tests.support.fixtures import *  # noqa: F403


@pytest.fixture(scope="session")
def deployment_class():
    return ProcessDeployment


@pytest.fixture(scope="session")
def activates_deployment():
    """The ORM has no database until the test calls `deployment.activate()`."""
    return False


@pytest.fixture
def new_deployment(tmp_path_factory):
    """A function that returns an empty deployment on `servers`. The default is embedded, even with --production."""
    with ExitStack() as exit_stack:

        def create_empty_deployment(servers=None):
            deployment = ProcessDeployment(tmp_path_factory.mktemp("deployment"), servers, fork=True)
            return exit_stack.enter_context(closing(deployment))

        yield create_empty_deployment
