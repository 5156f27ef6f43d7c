"""Recording of agent heartbeats in batches."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from agent_reach.wire.heartbeat import BreakerTransition, Heartbeat
from agent_reach.wire.types import Registration
from registry.actions.endpoints import register_endpoint
from registry.actions.heartbeats import HeartbeatRecord, record_heartbeats
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.models import Endpoint
from tests.support.clients.capability_requests import UNUSED_URL

OWNER = Caller("owner", "agent", Grants())
OTHER_CALLER = Caller("other", "agent", Grants())


def create_endpoint(agent_id, **fields):
    register_endpoint(Registration(agent_id, [f"tag_{agent_id}"], url=UNUSED_URL, **fields), OWNER)
    return Endpoint.objects.get(agent_id=agent_id)


def record_batch(records, connected_seconds=0):
    return record_heartbeats(records, SimpleNamespace(connected_seconds=connected_seconds))


def count_queries(records):
    with CaptureQueriesContext(connection) as queries:
        record_batch(records)
    return len(queries)


@pytest.fixture
def mixed_batch_results(db):
    """The results of one batch, in which only the heartbeats of `busy` and `probed` are valid."""
    create_endpoint("idle")
    create_endpoint("busy")
    create_endpoint("probed", health_check_url=UNUSED_URL)
    return record_batch(
        [
            HeartbeatRecord("idle", Heartbeat(leaving=True), OTHER_CALLER),
            HeartbeatRecord("unregistered", Heartbeat(), OWNER),
            HeartbeatRecord("busy", Heartbeat(moves=[BreakerTransition("open", "it failed", 1, 2)]), OWNER),
            HeartbeatRecord("busy", Heartbeat(backlog=7, leaving=True), OWNER),
            HeartbeatRecord("probed", Heartbeat(), OWNER),
        ]
    )


def test_each_heartbeat_in_a_batch_has_its_own_result(mixed_batch_results):
    problems, statuses = mixed_batch_results[:2], mixed_batch_results[2:]
    assert [problem.code for problem in problems] == ["forbidden", "not_found"]
    assert [status.pending_capabilities for status in statuses] == [["tag_busy"], ["tag_busy"], ["tag_probed"]]


def test_refused_heartbeat_changes_nothing(mixed_batch_results):
    endpoint = Endpoint.objects.get(agent_id="idle")
    assert endpoint.leaving is False
    assert endpoint.heartbeat_at is None
    assert endpoint.health == "unknown"


def test_two_heartbeats_of_one_endpoint_both_apply(mixed_batch_results):
    endpoint = Endpoint.objects.get(agent_id="busy")
    assert endpoint.leaving is True
    assert endpoint.backlog == 7
    assert endpoint.breaker_statuses["in_process"].state == "open"


def test_heartbeat_is_a_health_check_only_without_a_health_check_url(mixed_batch_results):
    busy, probed = Endpoint.objects.get(agent_id="busy"), Endpoint.objects.get(agent_id="probed")
    assert busy.health == "healthy"
    assert busy.heartbeat_at is not None
    assert busy.checked_at == busy.heartbeat_at
    assert probed.health == "unknown"
    assert probed.checked_at is None
    assert probed.heartbeat_at == busy.heartbeat_at


def test_query_count_of_unchanged_heartbeats_does_not_grow_with_the_batch(db):
    records = [HeartbeatRecord(create_endpoint(f"n{index}").agent_id, Heartbeat(), OWNER) for index in range(10)]
    record_batch(records)
    assert count_queries(records) == count_queries(records[:1])


@pytest.mark.parametrize(
    ("stored_fields", "heartbeat_age_seconds", "connected_seconds", "expected_code"),
    [
        ({"health": "unreachable"}, 31, 0, "not_found"),
        ({"breaker": "open"}, 31, 0, "not_found"),
        ({"health": "unreachable"}, 1, 3600, "forbidden"),
        ({"health": "healthy"}, 3600, 29, "forbidden"),  # as after an outage of the relay
        ({"health": "healthy"}, 3600, 31, "not_found"),
        ({"health": "healthy", "heartbeat_at": None}, 3600, 3600, "forbidden"),  # it sends no heartbeats
    ],
)
def test_replaced_instance_may_register_again_only_if_its_successor_is_dead(
    db, stored_fields, heartbeat_age_seconds, connected_seconds, expected_code
):
    create_endpoint("a", instance_id="successor")
    heartbeat_at = timezone.now() - timedelta(seconds=heartbeat_age_seconds)
    Endpoint.objects.update(**{"heartbeat_at": heartbeat_at, "registered_at": heartbeat_at} | stored_fields)
    (problem,) = record_batch([HeartbeatRecord("a", Heartbeat("replaced"), OWNER)], connected_seconds)
    assert problem.code == expected_code
