import pytest

from tests.support.clients.page_client import PageClient
from tests.support.environment import make_unique_name


@pytest.fixture
def tag():
    """A tag that is not in the capability catalog."""
    return make_unique_name("tag")


@pytest.fixture(scope="module")
def operator(admin):
    """A page client that is logged in as the superuser."""
    return PageClient(admin).log_in()
