from datetime import timedelta

import pytest
from django.utils import timezone

from registry.actions.endpoints import deregister_endpoint
from registry.actions.health import reset_breaker
from registry.actions.incidents import DEREGISTERED
from registry.models import Incident
from routing.observability.stats_queries import HOUR, MINUTE, floor_time
from tests.support.console import ACTOR, BREAKER_REASON, close_breaker, detect_findings, open_breaker, set_drained
from tests.support.factories import OWNER, create_endpoints, store_statistics


@pytest.fixture(autouse=True)
def _create_pool(db):
    create_endpoints("retrieval", "a", "b")


def test_incident_counts_only_its_own_failed_attempts_and_calls():
    store_statistics("attempt", 5, "retrieval", "a", outcome="error")
    store_statistics("attempt", 9, "retrieval", "a", outcome="error", age=10 * MINUTE)
    for agent_id, outcome in (("a", "upstream_error"), ("", "no_endpoint"), ("b", "timeout"), ("a", "rejected")):
        store_statistics("call", 1, "retrieval", agent_id, outcome=outcome)
    open_breaker("a")
    close_breaker("a")
    detect_findings()
    incident = Incident.objects.get()
    assert incident.failed_attempts == 5
    assert incident.failed_calls == 2


def test_incident_counts_batch_that_closed_after_it_ended():
    open_breaker("a")
    close_breaker("a")
    ended_at = floor_time(timezone.now(), MINUTE) - 3 * MINUTE - timedelta(seconds=2)
    Incident.objects.update(began_at=ended_at - timedelta(seconds=3), ended_at=ended_at)
    for seconds_after_end, count in ((15, 5), (90, 9)):
        age = timezone.now() - ended_at - timedelta(seconds=seconds_after_end)
        store_statistics("attempt", count, "retrieval", "a", outcome="error", age=age)
    detect_findings()
    assert Incident.objects.get().failed_attempts == 5


def test_repeated_outages_are_one_incident():
    for _ in range(3):
        open_breaker("a")
        reset_breaker("a", ACTOR)
    incident = Incident.objects.get()
    assert incident.times == 3
    assert incident.cause.endswith(f"breaker opened: {BREAKER_REASON}")
    assert incident.resolution == Incident.Resolution.RECOVERED
    assert "operator reset" in incident.ending


def test_outage_after_merge_window_is_a_new_incident():
    open_breaker("a")
    close_breaker("a")
    Incident.objects.update(ended_at=timezone.now() - 2 * HOUR)
    open_breaker("a")
    assert Incident.objects.count() == 2


def test_drained_endpoint_has_no_incident():
    set_drained("a")
    open_breaker("a")
    assert not Incident.objects.exists()


def test_deregistration_ends_incident():
    open_breaker("a")
    deregister_endpoint("a", None, OWNER)
    assert Incident.objects.get().ending == DEREGISTERED.description
