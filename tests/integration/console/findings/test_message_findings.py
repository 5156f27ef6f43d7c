"""Findings and graphs about messaging, from rows written directly to the database."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from console.findings import messages
from console.findings.next_steps import get_next_step
from console.visualization.topic_graph import build_topic_graph
from console.visualization.trace_waterfall import build_waterfall
from messaging.backlog_queries import get_backlog_stats
from messaging.models import PendingRequest, Subscription
from tests.support.console import (
    TRACE_ID,
    create_dead_letter,
    create_message,
    create_subscription,
    detect_findings,
    dismiss_finding,
)
from tests.support.environment import make_unique_name

pytestmark = pytest.mark.usefixtures("db")


def detect_titles():
    return sorted(finding.title for finding in detect_findings())


@pytest.fixture
def subscriptions(db):
    """`ping` and `pong` form a cycle. `stray` and `ask.reply` have no subscriber, and `unused.*` has no publisher."""
    for publisher, topic in (("a", "ping"), ("b", "pong"), ("b", "stray"), ("c", "ask")):
        create_message(topic, publisher)
    create_message("ask.reply", "a", reply_to="1")
    return [create_subscription("a", "pong", "ask"), create_subscription("b", "pi*", "unused.*")]


def test_topic_graph_marks_cycles(subscriptions):
    assert build_topic_graph(subscriptions, "").topics_in_cycles == ["ping", "pong"]


def test_filtered_topic_graph_marks_cycle_through_hidden_topic(subscriptions):
    assert build_topic_graph(subscriptions, "ping").topics_in_cycles == ["ping"]


def test_topic_graph_marks_topics_without_subscriber_except_replies(subscriptions):
    assert build_topic_graph(subscriptions, "").topics_without_subscriber == ["stray"]


def test_topic_graph_includes_pattern_without_publisher(subscriptions):
    assert "unused.*" in [node.name for node in build_topic_graph(subscriptions, "").layout.nodes]


def test_query_count_is_independent_of_subscription_count():
    def count_queries(added_count):
        for _ in range(added_count):
            create_dead_letter(subscription=create_subscription(make_unique_name("key"), "order.*", backlog=1))
        with CaptureQueriesContext(connection) as queries:
            build_topic_graph([stats.subscription for stats in get_backlog_stats(Subscription.objects.all())], "")
            list(messages.iter_findings())
        return len(queries)

    count_queries(1)  # fills caches
    assert count_queries(1) == count_queries(20)


@pytest.fixture
def findings(db):
    create_subscription("current", "a", backlog=799_999, oldest_age_seconds=240)
    create_subscription("full", "a", backlog=800_000)
    create_dead_letter(subscription=create_subscription("slow", "a", backlog=1, oldest_age_seconds=301))
    create_dead_letter()
    PendingRequest.objects.create(message=create_message(), deadline=1)
    PendingRequest.objects.create(message=create_message(), deadline=1, reply=create_message())
    return detect_findings()


def test_backlogs_dead_letters_and_timeouts_are_findings(findings):
    assert [finding.title for finding in findings] == [
        "full/inbox is nearly full",
        "1 dead letter in slow/inbox: max attempts exceeded",
        "1 dead letter on order.created: no subscriber",
        "1 request timed out",
        "slow/inbox is lagging",
    ]


def test_messaging_findings_link_to_message_pages(findings):
    assert {get_next_step(finding).url.split("/")[1] for finding in findings} == {"messages"}


def test_dismissed_finding_returns_with_new_dead_letter(findings):
    for finding in findings:
        dismiss_finding(finding)
    assert detect_titles() == []
    create_dead_letter()
    assert detect_titles() == ["2 dead letters on order.created: no subscriber"]


def test_flood_on_many_topics_is_one_finding_and_hides_no_older_one(monkeypatch):
    monkeypatch.setattr(messages, "MAX_SCANNED_ROWS", 20)
    older_dead_letter = create_dead_letter(subscription=create_subscription("billing", "a"))
    detect_findings()
    for index in range(30):
        create_dead_letter(f"invented.{index}")
    flood_title = "At least 20 dead letters on 20 topics: no subscriber"
    assert detect_titles() == ["1 dead letter in billing/inbox: max attempts exceeded", flood_title]
    older_dead_letter.delete()
    assert detect_titles() == [flood_title]


def test_message_is_unacknowledged_only_while_its_subscription_exists():
    subscription = create_subscription("a", "b", backlog=1)
    assert [span.is_unacknowledged for span in build_waterfall(TRACE_ID).spans] == [True]
    subscription.delete()
    assert [span.is_unacknowledged for span in build_waterfall(TRACE_ID).spans] == [False]
