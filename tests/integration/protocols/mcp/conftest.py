import pytest

from tests.support.environment import make_unique_name


@pytest.fixture
def tool_name():
    return make_unique_name("tool")
