from datetime import timedelta

import pytest
from django.db import OperationalError
from django.db.models import Q, QuerySet

from console.models import Alert
from reach_common.db.leases import acquire_lease

DURATION = timedelta(seconds=60)


@pytest.fixture(autouse=True)
def _create_row(db, clock):
    Alert.objects.create()


def acquire_row(**options):
    return acquire_lease(Alert.objects.all(), "claimed_until", DURATION, **options)


def test_leased_row_cannot_be_acquired_or_changed():
    assert acquire_row(title="first")
    assert acquire_row(title="second") is None
    assert Alert.objects.get().title == "first"


def test_only_if_applies_to_acquisition_only():
    assert acquire_row(only_if=Q(title="other")) is None
    assert acquire_row(only_if=Q(title=""), title="changed").release()


def test_lease_that_was_taken_over_cannot_be_renewed_or_released(clock):
    expired_lease = acquire_row()
    clock.advance(seconds=60)
    assert acquire_row()
    assert not expired_lease.renew(2 * DURATION)
    assert not expired_lease.release(title="stale")
    assert Alert.objects.get().title == ""
    assert acquire_row() is None


def test_renewal_extends_lease(clock):
    lease = acquire_row()
    clock.advance(seconds=59)
    assert lease.renew(DURATION)
    clock.advance(seconds=59)
    assert acquire_row() is None


def test_release_delays_next_acquisition_by_retry_after(clock):
    assert acquire_row().release(timedelta(seconds=5))
    assert acquire_row() is None
    clock.advance(seconds=5)
    assert acquire_row()


def test_lease_is_still_held_after_renewal_commits_and_raises(clock, monkeypatch):
    lease, update_rows = acquire_row(), QuerySet.update

    def update_and_raise(rows, **values):
        update_rows(rows, **values)
        raise OperationalError

    clock.advance(seconds=1)
    with monkeypatch.context() as patch:
        patch.setattr(QuerySet, "update", update_and_raise)
        with pytest.raises(OperationalError):
            lease.renew(DURATION)
    assert lease.release()
