import math

import pytest

from messaging.broker import message_broker
from messaging.delivery import queue
from tests.support.environment import make_unique_name


@pytest.fixture(autouse=True)
def _shorten_maintenance_interval(monkeypatch):
    monkeypatch.setattr(message_broker, "MAINTENANCE_INTERVAL_SECONDS", 0.1)


@pytest.fixture(autouse=True)
def _disable_outage_detection(monkeypatch):
    """On a loaded machine, the relay could treat a stall as an outage and extend a lease that a test has expired."""
    monkeypatch.setattr(queue, "OUTAGE_THRESHOLD_SECONDS", math.inf)


@pytest.fixture
def topic():
    return make_unique_name("topic")


@pytest.fixture
def client(admin):
    """A client whose API key may publish and subscribe to any topic."""
    return admin.create_api_key(produces=["*"], subscribes=["*"])
