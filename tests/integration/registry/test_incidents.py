"""The resolution of an endpoint's incident."""

import time

import pytest

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from registry.actions import endpoints, health
from registry.actions.incidents import get_incident_status
from registry.models import Incident
from tests.support.factories import OWNER, create_endpoints

ACTOR = "user ann"
ACTIONS = {
    "reset": lambda: health.reset_breaker("a", ACTOR),
    "drain": lambda: endpoints.update_endpoint("a", endpoints.EndpointUpdate(drained=True), ACTOR),
    "deregister": lambda: endpoints.deregister_endpoint("a", None, OWNER),
    "remove": lambda: endpoints.remove_endpoint("a", ACTOR),
    "purge": lambda: endpoints.purge_endpoint("a", ACTOR),
}


def open_breaker():
    health.record_breaker_transition("a", "http", BreakerStatus("open", "5 consecutive failures", time.time()))


@pytest.fixture(autouse=True)
def _open_incident(db):
    create_endpoints("ocr", "a")
    open_breaker()


@pytest.mark.parametrize("action", ACTIONS)
def test_action_ends_the_incident_with_its_resolution(action):
    ACTIONS[action]()
    assert Incident.objects.get().resolution == ("recovered" if action == "reset" else "withdrawn")


def test_reopened_incident_has_no_resolution():
    ACTIONS["reset"]()
    open_breaker()
    incident = Incident.objects.get()
    assert incident.resolution == ""
    assert get_incident_status(incident) == "down"
