"""How check results change an endpoint's health, and when checks are due."""

from datetime import timedelta

import pytest
from django.utils import timezone

from agent_reach import AgentEndpoint
from registry.actions.endpoints import register_endpoint
from registry.actions.health import HealthCheckResult, claim_due_checks, record_check_results
from registry.auth.grants import ALL_GRANTS
from registry.auth.key_cache import Caller
from registry.models import Endpoint

PASSED = None


def create_endpoint(health_check_url="http://127.0.0.1:1/healthz"):
    registration = AgentEndpoint("agent", ["echo"], health_check_url=health_check_url)
    register_endpoint(registration, Caller("admin", "admin", ALL_GRANTS))
    return Endpoint.objects.get()


def record_results(*failure_reasons):
    for failure_reason in failure_reasons:
        record_check_results([HealthCheckResult(Endpoint.objects.get(), failure_reason)])
    return Endpoint.objects.get()


@pytest.fixture
def endpoint(db):
    return create_endpoint()


def test_passed_check_resets_failure_count(endpoint):
    assert record_results(PASSED, "down", "down", PASSED, "down", "down").health == "healthy"


def test_three_consecutive_failures_mark_endpoint_unreachable(endpoint):
    endpoint = record_results(PASSED, "down", "down", "refused")
    assert endpoint.health == "unreachable"
    assert endpoint.health_reason.startswith("3 ")
    assert endpoint.health_reason.endswith(": refused")


def test_one_passed_check_restores_health(endpoint):
    assert record_results("down", "down", "down", PASSED).health == "healthy"


@pytest.mark.parametrize(("unreachable_minutes", "is_registered"), [(59, True), (60, False)])
def test_endpoint_is_retired_after_one_hour_unreachable(endpoint, unreachable_minutes, is_registered):
    record_results("down", "down", "down")
    Endpoint.objects.update(health_since=timezone.now() - timedelta(minutes=unreachable_minutes))
    assert record_results("down").registered is is_registered


def test_check_is_not_due_before_interval(endpoint):
    Endpoint.objects.update(check_claimed_at=timezone.now() - timedelta(seconds=9))
    assert claim_due_checks() == []


def test_due_check_is_claimed_once(endpoint):
    Endpoint.objects.update(check_claimed_at=timezone.now() - timedelta(seconds=10))
    assert [len(claim_due_checks()) for _ in range(3)] == [1, 0, 0]


@pytest.mark.parametrize("beat_count", [1, 2])
def test_check_rate_does_not_depend_on_number_of_celery_beats(endpoint, monkeypatch, beat_count):
    started_at, check_count = endpoint.check_claimed_at, 0
    for tick in range(100 * beat_count + 1):
        now = started_at + timedelta(seconds=tick * 0.5 / beat_count)
        monkeypatch.setattr(timezone, "now", lambda now=now: now)
        check_count += len(claim_due_checks())
    assert check_count == 5
    assert Endpoint.objects.get().check_claimed_at == started_at + timedelta(seconds=50)


def test_result_for_previous_address_is_discarded(endpoint):
    create_endpoint("http://127.0.0.1:2/healthz")
    record_check_results([HealthCheckResult(endpoint, PASSED)])
    assert Endpoint.objects.get().health == "unknown"
