"""The pages of dead letters and timed-out requests, when there are more rows than one scan or bulk action covers."""

import pytest

from console.findings import messages
from console.findings.next_steps import get_next_step
from console.views import dead_letters
from messaging.models import DeadLetter, PendingRequest
from tests.support.console import create_dead_letter, create_message, detect_findings


def test_id_gap_of_dropped_flood_hides_no_older_dead_letter(relay_browser, monkeypatch):
    monkeypatch.setattr(messages, "MAX_SCANNED_ROWS", 3)
    monkeypatch.setattr(dead_letters, "MAX_SCANNED_ROWS", 3)
    create_dead_letter()
    for _ in range(5):
        create_dead_letter("flood").delete()
    create_dead_letter()
    assert [finding.title for finding in detect_findings()] == ["2 dead letters on order.created: no subscriber"]
    assert "Replay all 2" in relay_browser.open("/messages/dead-letters/").get_texts("button")


@pytest.mark.parametrize(("max_bulk_rows", "label"), [(2, "Replay these 2"), (1, "Replay the oldest 1 of these")])
def test_bulk_action_label_excludes_unscanned_rows(relay_browser, monkeypatch, max_bulk_rows, label):
    monkeypatch.setattr(dead_letters, "MAX_SCANNED_ROWS", 2)
    monkeypatch.setattr(dead_letters, "MAX_BULK_ROWS", max_bulk_rows)
    for _ in range(3):
        create_dead_letter()
    assert label in relay_browser.open("/messages/dead-letters/").get_texts("button")


def test_repeated_bulk_drop_affects_only_confirmed_rows(relay_browser, monkeypatch):
    monkeypatch.setattr(dead_letters, "MAX_SCANNED_ROWS", 4)
    monkeypatch.setattr(dead_letters, "MAX_BULK_ROWS", 2)
    rows = [create_dead_letter() for _ in range(5)]
    relay_browser.open(f"/messages/dead-letters/matching/?topic=order.created&up_to={rows[-1].pk}")
    assert relay_browser.get_text("h1") == "Drop 2 dead letters?"
    (action,) = relay_browser.get_attributes("formaction")
    for _ in range(2):
        relay_browser.post(action, verb="drop")
    assert list(DeadLetter.objects.order_by("pk")) == [rows[0], *rows[3:]]
    assert relay_browser.path == "/messages/dead-letters/?topic=order.created"


def test_action_on_resolved_dead_letter_reports_it(relay_browser):
    path = f"/messages/dead-letters/{create_dead_letter().pk}/"
    assert relay_browser.open(path).click_button("Drop").get_text(".notice.ok") == "Dropped 1 dead letter."
    assert "already replayed or dropped" in relay_browser.post(path, verb="replay").get_text(".notice.critical")


def test_finding_links_to_timed_out_request_outside_latest_scan(relay_browser, monkeypatch):
    monkeypatch.setattr(dead_letters, "MAX_SCANNED_ROWS", 2)
    timed_out_request = PendingRequest.objects.create(message=create_message(), deadline=1)
    for _ in range(3):
        PendingRequest.objects.create(message=create_message(), deadline=1, reply=create_message())
    relay_browser.open(get_next_step(*detect_findings()).url)
    assert relay_browser.get_attributes("data-request") == [str(timed_out_request.pk)]
