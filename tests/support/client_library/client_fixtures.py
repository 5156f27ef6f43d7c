"""Fixtures and API helpers that the integration and e2e tests of the client library share."""

import pytest

from agent_reach.provider import channels
from tests.support.client_library.python_programs import start_program  # noqa: F401
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.stubs.handlers import BlockingHandler, create_client


@pytest.fixture(autouse=True)
def skip_quiet_period(monkeypatch):
    """The quiet period is for the other relays of a deployment, and would delay every `close` by 0.5 s."""
    monkeypatch.setattr(channels, "QUIET_PERIOD_SECONDS", 0)


@pytest.fixture(autouse=True)
def extend_refresh_timeout(monkeypatch):
    """On a loaded machine, the heartbeat that fetches the grants of a new API key can take more than a second."""
    monkeypatch.setattr("agent_reach.local_dispatch.call.REFRESH_TIMEOUT_SECONDS", 15)


@pytest.fixture
def client(admin):
    return create_client(admin)


@pytest.fixture
def relay_environment(admin, monkeypatch):
    """Point the module-level functions at the shared relay."""
    monkeypatch.setenv("AGENT_REACH_URL", admin.url)
    monkeypatch.setenv("AGENT_REACH_KEY", admin.api_key)


@pytest.fixture
def topic():
    return make_unique_name("topic")


@pytest.fixture
def blocking_handler(thread_pool):
    """Released before `thread_pool` waits for its threads."""
    handler = BlockingHandler()
    yield handler
    handler.released.set()


def is_registered(relay, agent_id):
    status = relay.get(f"/api/endpoints/{agent_id}").status
    assert status in (200, 404)
    return status == 200


def list_agent_ids(relay, **expected_fields):
    """Return the IDs of the endpoints that have `expected_fields`, from every page."""
    endpoints = []
    while page := relay.get(f"/api/endpoints?limit=1000&offset={len(endpoints)}")["results"]:
        endpoints += page
    return {endpoint["agent_id"] for endpoint in endpoints if expected_fields.items() <= endpoint.items()}


def get_statistics(deployment, relay, name, by="agent_id"):
    """Return the statistics of the endpoint, capability or caller `name`, or {} if there are none yet."""
    deployment.flush_recorders()
    return relay.get(f"/api/statistics?by={by}").assert_ok().json().get(name, {})


def get_backlog(api, name):
    return api.get(f"/api/subscriptions/{name}").assert_ok()["backlog"]


def wait_for_empty_backlog(api, name, timeout=30):
    wait_until(lambda: get_backlog(api, name) == 0, timeout)
