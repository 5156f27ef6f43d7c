from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from tests.support.clients.html_browser import HtmlBrowser
from tests.support.clients.page_client import PageClient, create_user
from tests.support.protocols.protocol_fixtures import *  # noqa: F403
from tests.support.template_variables import assert_template_variables_resolve  # noqa: F401


@pytest.fixture(scope="session")
def admin_session_id(admin):
    """Tests share this session, so one that logs out needs its own."""
    return PageClient(admin).log_in().session_id


@pytest.fixture
def browser(admin, admin_session_id):
    """A browser that is logged in to the shared relay as a superuser."""
    return HtmlBrowser(admin, admin_session_id)


@pytest.fixture
def viewer_browser(admin, shared_deployment):
    """A browser that is logged in to the shared relay as a user with no permissions."""
    return HtmlBrowser(admin).log_in(create_user(shared_deployment))


@pytest.fixture
def page_client(admin, admin_session_id):
    """Like `browser`, but it returns each response and follows no redirect."""
    return PageClient(admin, admin_session_id)


@pytest.fixture
def relay(deployment):
    """A relay with a database of the test's own."""
    return deployment.start_relay()


@pytest.fixture
def relay_browser(relay):
    """A browser that is logged in to `relay` as a superuser."""
    return HtmlBrowser(relay).log_in()


class FakeClock:
    def __init__(self):
        self.now = datetime(2030, 6, 3, 4, 0, tzinfo=UTC)

    def advance(self, **duration):
        self.now += timedelta(**duration)


@pytest.fixture
def clock(monkeypatch):
    """Controls `timezone.now`, also where a model field has it as its default."""
    clock = FakeClock()
    monkeypatch.setattr(timezone, "datetime", type("FakeDatetime", (datetime,), {"now": lambda tz: clock.now}))
    return clock
