"""Findings about providers and traffic, their dismissal, and the status summary."""

from datetime import timedelta

import pytest
from django.utils import timezone

from console.models import Finding
from console.severity import Severity
from registry.actions.capabilities import retire_version
from registry.actions.endpoints import EndpointUpdate, deregister_endpoint, update_endpoint
from registry.models import Endpoint, JournalEntry
from routing.observability.stats_queries import MINUTE, floor_time
from tests.support.console import (
    ACTOR,
    close_breaker,
    compute_status_summary,
    detect_finding_kinds,
    detect_findings,
    dismiss_finding,
    log_call,
    open_breaker,
    set_drained,
)
from tests.support.factories import OWNER, create_endpoints, store_statistics

pytestmark = pytest.mark.usefixtures("db")
Kind = Finding.Kind


def test_healthy_fleet_has_no_findings():
    create_endpoints("pair", "a", "b")
    create_endpoints("single", "c")
    store_statistics("attempt", 520, "pair", "a")
    store_statistics("attempt", 480, "pair", "b")
    store_statistics("attempt", 4, "pair", "a", outcome="error")
    store_statistics("attempt", 300, "pair", "b", outcome="rejected")
    assert detect_findings() == []
    assert compute_status_summary() == ("Healthy: 3 endpoints are up.", Severity.OK)


def test_last_healthy_provider_is_reported():
    create_endpoints("retrieval", "a", "b")
    open_breaker("a")
    (finding,) = detect_findings()
    assert finding.kind == Kind.LAST_PROVIDER
    assert finding.title == "retrieval has only one healthy provider"
    assert finding.evidence == "Only b is available: a has an open breaker."
    assert compute_status_summary() == ("a is down and 1 finding is open.", Severity.CRITICAL)


def test_no_healthy_provider_is_reported_until_providers_return():
    create_endpoints("retrieval", "a", "b")
    open_breaker("a")
    assert detect_finding_kinds() == [Kind.LAST_PROVIDER]
    set_drained("b")
    (finding,) = detect_findings()
    assert finding.kind == Kind.NO_PROVIDER
    assert finding.evidence == "a has an open breaker and b is drained."
    assert compute_status_summary().text == "retrieval has no healthy provider and a is down."
    close_breaker("a")
    set_drained("b", False)
    assert detect_findings() == []


def test_retired_provider_counts_as_missing_and_deregistered_one_does_not():
    create_endpoints("retrieval", "a", "deregistered", "dead")
    deregister_endpoint("deregistered", None, OWNER)
    Endpoint.objects.filter(agent_id="dead").update(registered=False, health="unreachable")
    (finding,) = detect_findings()
    assert finding.evidence == "Only a is available: dead was retired as unreachable."


@pytest.mark.parametrize(("channel", "expected_kinds"), [("mq", []), ("in_process", [Kind.NO_PROVIDER])])
def test_endpoint_is_a_provider_while_relay_can_use_one_of_its_channels(channel, expected_kinds):
    create_endpoints("retrieval", "a", supported_channels=["http", channel])
    open_breaker("a")
    assert detect_finding_kinds() == expected_kinds
    open_breaker("a", channel)
    assert detect_finding_kinds() == [Kind.NO_PROVIDER]


def store_weighted_load(weights, attempt_counts):
    for agent_id, weight, count in zip("ab", weights, attempt_counts, strict=True):
        create_endpoints("retrieval", agent_id, weight=weight)
        store_statistics("attempt", count, "retrieval", agent_id)


@pytest.mark.parametrize(
    ("weights", "attempt_counts", "expected_text"),
    [((1, 1), (900, 100), "b got 10% (expected 50%)"), ((9, 1), (500, 500), "b got 50% (expected 10%)")],
)
def test_load_that_deviates_from_weights_is_skew(weights, attempt_counts, expected_text):
    store_weighted_load(weights, attempt_counts)
    (finding,) = detect_findings()
    assert finding.kind == Kind.LOAD_SKEW
    assert expected_text in finding.evidence


@pytest.mark.parametrize(("weights", "attempt_counts"), [((9, 1), (900, 100)), ((1, 1), (18, 2))])
def test_proportional_or_light_load_is_not_skew(weights, attempt_counts):
    store_weighted_load(weights, attempt_counts)
    assert detect_findings() == []


def test_load_before_weight_change_is_not_skew():
    create_endpoints("retrieval", "a", "b")
    for agent_id in "ab":
        store_statistics("attempt", 500, "retrieval", agent_id, age=3 * MINUTE)
    update_endpoint("a", EndpointUpdate(weight=50), ACTOR)
    assert detect_findings() == []


def test_load_of_endpoints_with_different_versions_is_not_compared():
    create_endpoints("retrieval", "a", schema_versions=["1"])
    create_endpoints("retrieval", "b", schema_versions=["2"])
    store_statistics("attempt", 500, "retrieval", "a", age=3 * MINUTE)
    assert detect_findings() == []


def test_load_before_change_is_not_skew_if_its_batch_closes_in_next_minute():
    create_endpoints("retrieval", "a", "b")
    changed_at = floor_time(timezone.now(), MINUTE) - 3 * MINUTE - timedelta(seconds=2)
    JournalEntry.objects.update(at=changed_at)
    store_statistics("attempt", 500, "retrieval", "a", age=timezone.now() - changed_at - timedelta(seconds=15))
    assert detect_findings() == []


def store_attempts_with_outcome(**outcome_by_agent_id):
    """Give each endpoint 100 attempts, of which 10 have its outcome."""
    create_endpoints("retrieval", *outcome_by_agent_id)
    for agent_id, outcome in outcome_by_agent_id.items():
        store_statistics("attempt", 90, "retrieval", agent_id)
        store_statistics("attempt", 10, "retrieval", agent_id, outcome=outcome)


def test_throttling_and_errors_are_separate_findings():
    store_attempts_with_outcome(a="throttled", b="error", c="ok")
    errors, throttling = detect_findings()
    assert errors.kind == Kind.FAILED_ATTEMPTS
    assert errors.agent_id == "b"
    assert throttling.kind == Kind.THROTTLED
    assert throttling.agent_id == "a"
    assert throttling.evidence == "10 of 100 attempts for retrieval (10%) in the last 15 min returned 429."


def test_errors_of_endpoint_with_incident_are_not_a_finding():
    store_attempts_with_outcome(a="error", b="ok", c="ok")
    open_breaker("a")
    assert detect_findings() == []


def test_callers_of_retired_version_are_named_until_they_upgrade_or_it_is_restored():
    create_endpoints("retrieval", "a", schema_versions=["1", "2"])
    retire_version("retrieval", "1", ACTOR)
    for caller, count, hours in (("billing", 7, 0), ("reports", 2, 0), ("upgraded", 9, 5)):
        store_statistics("refusal", count, "retrieval", "", caller, "1", "schema_incompatible", timedelta(hours=hours))
    store_statistics("call", 1, "retrieval", "a", "upgraded", "2")
    (finding,) = detect_findings()
    assert finding.title == "Unsupported version 1 of retrieval requested by billing and reports"
    assert finding.evidence == (
        "9 calls rejected in the last 24 h, from billing (7) and reports (2). Supported versions: 2."
    )
    retire_version("retrieval", "1", ACTOR, retired=False)
    assert detect_findings() == []


def test_unknown_capability_is_reported_until_it_has_a_provider():
    create_endpoints("retrieval", "a")
    store_statistics("refusal", 3, "retreival", outcome="unknown_capability")
    (finding,) = detect_findings()
    assert finding.kind == Kind.UNROUTABLE
    assert finding.capability == "retreival"
    assert finding.evidence == (
        "3 calls rejected in the last 24 h, from caller (3). No such capability exists. Closest match: retrieval."
    )
    create_endpoints("retreival", "b")
    assert detect_findings() == []


def store_calls(ok_count, failed_count):
    create_endpoints("retrieval", "a")
    for outcome, count in (("ok", ok_count), ("timeout", failed_count - 1), ("overloaded", 1)):
        store_statistics("call", count, "retrieval", outcome=outcome)


@pytest.mark.parametrize("ok_count", [0, 95])
def test_failed_calls_with_no_faulty_endpoint_are_a_finding(ok_count):
    store_calls(ok_count, 5)
    (finding,) = detect_findings()
    assert finding.kind == Kind.FAILED_CALLS
    assert finding.evidence.endswith("failed: timeout (4) and overloaded (1).")


@pytest.mark.parametrize(("ok_count", "failed_count"), [(0, 4), (96, 5)])
def test_failed_calls_below_threshold_are_not_a_finding(ok_count, failed_count):
    store_calls(ok_count, failed_count)
    assert detect_findings() == []


def test_failed_calls_with_known_cause_are_not_reported_twice():
    for name in ("failing", "tripped", "drained"):
        create_endpoints(name, f"{name}-1")
        store_statistics("call", 10, name, outcome="no_endpoint")
    store_statistics("attempt", 10, "failing", "failing-1", outcome="error")
    open_breaker("tripped-1")
    close_breaker("tripped-1")
    set_drained("drained-1")
    findings = [(finding.kind, finding.capability) for finding in detect_findings()]
    assert findings == [(Kind.NO_PROVIDER, "drained"), (Kind.FAILED_ATTEMPTS, "failing")]
    set_drained("drained-1", False)
    assert detect_finding_kinds() == [Kind.FAILED_ATTEMPTS]


def test_dismissal_lasts_until_finding_clears():
    create_endpoints("retrieval", "a", "b")
    open_breaker("a")
    dismiss_finding(*detect_findings())
    assert detect_findings() == []
    close_breaker("a")
    detect_findings()
    Finding.objects.update(cleared_at=timezone.now() - timedelta(hours=2))
    open_breaker("a")
    assert detect_finding_kinds() == [Kind.LAST_PROVIDER]


@pytest.mark.parametrize(("agent_ids", "kind"), [("a", Kind.NO_PROVIDER), ("ab", Kind.LAST_PROVIDER)])
def test_dismissal_does_not_hide_next_outage(agent_ids, kind):
    create_endpoints("retrieval", *agent_ids)
    open_breaker("a")
    dismiss_finding(*detect_findings())
    close_breaker("a")
    detect_findings()
    open_breaker("a")
    assert detect_finding_kinds() == [kind]


def test_dismissal_acknowledges_only_the_unknown_outcomes_that_were_shown():
    log_call(in_doubt=True)
    log_call(in_doubt=True)
    (shown_finding,) = detect_findings()
    assert shown_finding.title == "2 calls to pay had an unknown outcome"
    log_call(in_doubt=True)
    detect_findings()
    dismiss_finding(shown_finding)
    (remaining_finding,) = detect_findings()
    assert remaining_finding.title == "1 call to pay had an unknown outcome"
    dismiss_finding(remaining_finding)
    assert detect_findings() == []
