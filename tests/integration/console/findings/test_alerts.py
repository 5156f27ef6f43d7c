"""Alerts, as delivered through Apprise to a webhook on loopback."""

import json
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.template.loader import render_to_string
from django.test import override_settings
from django.utils import timezone

from console.alerts import delivery
from registry.actions.endpoints import deregister_endpoint, purge_endpoint
from registry.actions.health import HealthCheckResult, record_check_results
from registry.actions.settings import replace_settings
from registry.models import Endpoint, Incident
from tests.support.console import (
    ACTOR,
    close_breaker,
    create_dead_letter,
    detect_findings,
    dismiss_finding,
    log_call,
    open_breaker,
    set_drained,
)
from tests.support.factories import OWNER, create_endpoints, store_statistics


def get_apprise_url(webhook):
    return webhook.url.replace("http://", "json://")


def list_alerts(webhook):
    return [json.loads(call.body) for call in webhook.calls]


def list_titles(webhook):
    return [alert["title"] for alert in list_alerts(webhook)]


def list_types_and_titles(webhook):
    return [(alert["type"], alert["title"]) for alert in list_alerts(webhook)]


@pytest.fixture
def webhook(db, new_agent):
    webhook = new_agent()
    with override_settings(ALERT_URLS=get_apprise_url(webhook)):
        yield webhook


@pytest.fixture
def run_alerting(clock):
    """A function that sends the due alerts now, and after each `step_minutes` until `minutes` have passed."""

    def run_alerting(minutes, step_minutes=1):
        delivery.send_due_alerts()
        for _ in range(0, minutes, step_minutes):
            clock.advance(minutes=step_minutes)
            delivery.send_due_alerts()

    return run_alerting


def test_fast_flapping_sends_one_alert_and_one_recovery(webhook, run_alerting):
    create_endpoints("retrieval", "a", "b")
    for _ in range(20):  # for longer than Incident.MERGE_WINDOW
        for change_breaker in (open_breaker, close_breaker):
            change_breaker("a")
            detect_findings()
            run_alerting(2, step_minutes=2)
    assert list_types_and_titles(webhook) == [("failure", "a is down")]
    run_alerting(70, step_minutes=5)
    assert list_types_and_titles(webhook)[1:] == [("success", "a has recovered")]
    assert "Down 20 times, for 40 min" in list_alerts(webhook)[1]["message"]


def test_slow_flapping_sends_four_alerts(webhook, run_alerting):
    create_endpoints("retrieval", "a")
    for _ in range(8):
        open_breaker("a")
        run_alerting(1)
        close_breaker("a")
        run_alerting(12, step_minutes=3)
    run_alerting(60, step_minutes=5)
    assert list_titles(webhook) == ["a is down", "a has recovered", "a is flapping", "a has stopped flapping"]


def test_outage_of_many_endpoints_is_one_message(webhook, run_alerting):
    agent_ids = [f"agent-{index}" for index in range(31)]
    create_endpoints("retrieval", *agent_ids)
    for agent_id in agent_ids:
        open_breaker(agent_id)
    run_alerting(2)
    assert list_titles(webhook) == ["agent-0 is down, and 30 more"]


def test_agent_id_does_not_become_a_mention(webhook, run_alerting):
    create_endpoints("retrieval", "x@everyone")
    open_breaker("x@everyone")
    with override_settings(PUBLIC_URL="http://127.0.0.1:1"):
        run_alerting(0)
    (alert,) = list_alerts(webhook)
    assert "everyone" in alert["title"]
    assert "@everyone" not in str(alert)


def test_failed_delivery_is_retried_without_duplicate_at_other_destination(webhook, run_alerting, new_agent):
    failing_webhook = new_agent(status=500)
    create_endpoints("retrieval", "a")
    open_breaker("a")
    with override_settings(ALERT_URLS=f"{get_apprise_url(failing_webhook)}, {get_apprise_url(webhook)}"):
        run_alerting(2)
        assert len(failing_webhook.calls) == 2
        failing_webhook.status = 200
        run_alerting(30, step_minutes=2)
    assert len(failing_webhook.calls) == 3
    assert len(webhook.calls) == 1


def test_new_alert_does_not_overtake_undelivered_one(webhook, run_alerting):
    create_endpoints("retrieval", "a")
    webhook.status = 500
    open_breaker("a")
    run_alerting(16)
    webhook.status, failed_count = 200, len(webhook.calls)
    close_breaker("a")
    run_alerting(30, step_minutes=2)
    (alert,) = list_alerts(webhook)[failed_count:]
    assert alert["message"].index("a is down") < alert["message"].index("a has recovered")


def test_second_worker_does_not_send_while_first_holds_lease(webhook, run_alerting, monkeypatch):
    sent_titles = []

    def send_notification(url, notify_type, title, body):
        if title == "a is down":
            open_breaker("b")
            delivery.send_due_alerts()
        sent_titles.append(title)
        return True

    monkeypatch.setattr(delivery, "send_notification", send_notification)
    create_endpoints("retrieval", "a", "b")
    open_breaker("a")
    run_alerting(3)
    assert sent_titles == ["a is down", "b is down"]


@pytest.mark.parametrize(("query", "is_truncated"), [("", True), ("?overflow=upstream", False)])
def test_long_alert_is_truncated_unless_url_sets_overflow(webhook, query, is_truncated):
    url = get_apprise_url(webhook) + query
    max_length = delivery.get_notifier(url)[0].body_maxlen
    assert delivery.send_notification(url, "info", "A title", "w" * (max_length + 1))
    (alert,) = list_alerts(webhook)
    assert (len(alert["message"]) <= max_length) == is_truncated


def retire_endpoint(agent_id):
    Endpoint.objects.update(health="unreachable", health_since=timezone.now() - timedelta(hours=2))
    record_check_results([HealthCheckResult(Endpoint.objects.get(agent_id=agent_id), "no response")])


@pytest.mark.parametrize("has_flapped", [False, True])
@pytest.mark.parametrize(
    ("end_incident", "expected_alert"),
    [
        (retire_endpoint, ("failure", "a was retired")),
        (set_drained, ("info", "a was taken out of service")),
        (lambda agent_id: deregister_endpoint(agent_id, None, OWNER), ("info", "a was taken out of service")),
        (lambda agent_id: purge_endpoint(agent_id, ACTOR), ("info", "a was taken out of service")),
    ],
)
def test_endpoint_that_left_service_is_not_reported_as_recovered(
    webhook, run_alerting, end_incident, expected_alert, has_flapped
):
    create_endpoints("retrieval", "a")
    for change_breaker in (open_breaker, close_breaker, open_breaker) if has_flapped else (open_breaker,):
        change_breaker("a")
        run_alerting(10, step_minutes=5)
    end_incident("a")
    run_alerting(61, step_minutes=10)
    assert list_types_and_titles(webhook)[-1] == expected_alert
    html = render_to_string("console/partials/incident.html", {"incident": Incident.objects.get()})
    assert f'class="item {"critical" if end_incident is retire_endpoint else "neutral"}"' in html


def test_finding_alerts_once_after_five_minutes(webhook, run_alerting):
    create_endpoints("retrieval", "a")
    store_statistics("attempt", 10, "retrieval", "a", outcome="throttled")
    detect_findings()
    run_alerting(4)
    assert list_alerts(webhook) == []
    run_alerting(10)
    assert list_types_and_titles(webhook) == [("warning", "a is throttling calls")]


def test_further_unknown_outcomes_alert_hourly_and_again_after_acknowledgement(webhook, run_alerting):
    def log_unknown_outcome():
        log_call(in_doubt=True)
        findings = detect_findings()
        run_alerting(6, step_minutes=2)
        return findings

    def list_alerted_counts():
        return [int(title.split()[0]) for title in list_titles(webhook)]

    for _ in range(3):
        log_unknown_outcome()
    assert list_alerted_counts() == [1]
    run_alerting(7 * 60, step_minutes=20)
    assert list_alerted_counts() == [1, 3]
    dismiss_finding(*log_unknown_outcome())
    detect_findings()
    log_unknown_outcome()
    assert list_alerted_counts() == [1, 3, 4, 1]


def test_first_dead_letter_alerts_immediately_and_later_ones_are_batched(webhook, run_alerting):
    create_dead_letter()
    run_alerting(0)
    assert len(webhook.calls) == 1
    for _ in range(20):
        create_dead_letter()
        detect_findings()
        run_alerting(1)
    run_alerting(40, step_minutes=5)
    assert list_titles(webhook) == ["1 new dead letter", "15 new dead letters", "5 new dead letters"]


def test_daily_digest_is_sent_once_at_configured_local_time(webhook, run_alerting):
    replace_settings({"daily_brief_at": "6:30", "time_zone": "Europe/Berlin"}, ACTOR)  # 04:30 UTC
    create_endpoints("retrieval", "a")
    store_statistics("call", 12, "retrieval", "a")
    run_alerting(29)
    assert list_alerts(webhook) == []
    detect_findings()
    run_alerting(5)
    (digest,) = list_alerts(webhook)
    assert digest["message"].startswith("Last 24 h: 12 calls, 0 recovered by failover, 0 failed.")


def test_brief_command_sends_digest(webhook):
    create_endpoints("retrieval", "a")
    open_breaker("a")
    call_command("brief", "--send", stdout=StringIO())
    assert list_titles(webhook) == ["Daily digest: a is down and health data is stale."]
