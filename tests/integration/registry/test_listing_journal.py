"""The bound on journal rows for changes of an MCP tool list or an A2A card."""

from datetime import timedelta

from django.db.models import F

from registry import journal
from registry.models import JournalEntry


def record_listings(indexes, agent_id="orders"):
    for index in indexes:
        journal.record_listing_change(agent_id, "tools_listed", journal.RELAY_ACTOR, str(index))


def list_indexes(agent_id="orders"):
    return [int(entry.reason) for entry in JournalEntry.objects.filter(subject=agent_id).order_by("id")]


def test_first_twenty_changes_and_the_latest_are_kept(db):
    record_listings(range(30))
    assert list_indexes() == [*range(20), 29]
    assert JournalEntry.objects.first().changes == {"changes_over_limit": [9, 10]}


def test_replacing_a_row_advances_the_journal_position(db):
    record_listings(range(21))
    previous_position = journal.get_latest_id()
    record_listings([21])
    assert journal.get_latest_id() > previous_position


def test_rows_stored_without_a_limit_are_never_deleted(db):
    for index in range(30):
        journal.record_entry(journal.Topic.ENDPOINT, "orders", "tools_listed", journal.RELAY_ACTOR, str(index))
    record_listings(range(30, 35))
    assert list_indexes() == [*range(30), 34]


def test_limit_resets_after_24_hours_and_keeps_the_earlier_rows(db):
    record_listings(range(25))
    JournalEntry.objects.update(at=F("at") - timedelta(hours=24))
    record_listings(range(25, 50))
    assert list_indexes() == [*range(20), 24, *range(25, 45), 49]


def test_limit_is_per_endpoint(db):
    record_listings(range(25))
    record_listings(range(3), "billing")
    assert list_indexes("billing") == [0, 1, 2]
