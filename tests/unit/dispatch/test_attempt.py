import pytest

from agent_reach.dispatch.attempt import DeliveryTracker
from agent_reach.dispatch.outcome import Outcome, classify_http_status


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], "no"),
        (["sent"], "unknown"),
        (["sent", "acknowledged"], "yes"),
        (["sent", "declined"], "no"),
        (["sent", "declined", "sent"], "unknown"),
        (["sent", "sent", "declined"], "unknown"),
        (["sent", "acknowledged", "sent"], "yes"),
        (["sent", "acknowledged", "sent", "declined"], "yes"),
    ],
    ids=str,
)
def test_delivery_state_follows_events(events, expected):
    tracker = DeliveryTracker()
    for event in events:
        getattr(tracker, f"mark_{event}")()
    assert tracker.delivered == expected


def test_delivered_cannot_be_assigned():
    with pytest.raises(AttributeError):
        DeliveryTracker().delivered = "no"


@pytest.mark.parametrize(
    ("status", "expected_outcome"),
    [
        (200, Outcome.OK),
        (204, Outcome.OK),
        (302, Outcome.MISADDRESSED),
        (400, Outcome.REJECTED),
        (401, Outcome.REJECTED),
        (404, Outcome.MISADDRESSED),
        (429, Outcome.THROTTLED),
        (500, Outcome.ERROR),
        (503, Outcome.ERROR),
    ],
)
def test_http_status_is_classified(status, expected_outcome):
    outcome, _ = classify_http_status(status, {404: "url was not found"})
    assert outcome is expected_outcome
