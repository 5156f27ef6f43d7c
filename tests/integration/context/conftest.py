import pytest

from tests.support.clients.contexts import ContextClient


@pytest.fixture
def context(owner):
    return ContextClient(owner)
