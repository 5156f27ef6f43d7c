"""Leases on database rows, through which one of several workers claims a piece of work.

A lease is a datetime column that holds its expiry time. Every write is one conditional UPDATE, so no lock is held
during the work, and another worker takes over from a dead one when the lease expires. The expiry time is also the
fencing token: a worker whose lease was taken over matches no row.
"""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone


class Lease:
    """The lease on those of `rows` whose `field_name` is `expires_at`.

    Use `acquire_lease` for existing rows, and this constructor for a row that was inserted with its lease.
    """

    def __init__(self, rows: QuerySet[Any], field_name: str, expires_at: datetime) -> None:
        self._rows = rows
        self._field_name = field_name
        self._tokens = [expires_at]

    def renew(self, duration: timedelta) -> bool:
        """Extend the lease to `duration` from now. Return whether it is still held."""
        held_rows = self._filter_held_rows()
        expires_at = timezone.now() + duration
        self._tokens.append(expires_at)  # an UPDATE that raises may still have been committed
        if not held_rows.update(**{self._field_name: expires_at}):
            return False
        self._tokens = [expires_at]
        return True

    def release(self, retry_after: timedelta = timedelta(0), **changes: Any) -> bool:
        """End the lease and apply `changes`, if it is still held. Return whether it was.

        The rows cannot be claimed again until `retry_after` has passed.
        """
        return bool(self._filter_held_rows().update(**{self._field_name: timezone.now() + retry_after}, **changes))

    def _filter_held_rows(self) -> QuerySet[Any]:
        return self._rows.filter(**{f"{self._field_name}__in": tuple(self._tokens)})


def acquire_lease(
    rows: QuerySet[Any], field_name: str, duration: timedelta, *, only_if: Q | None = None, **changes: Any
) -> Lease | None:
    """Lease those of `rows` whose `field_name` is null or has passed, and apply `changes`. Return None if none is.

    `rows` must go on matching after the update. A condition that holds only before it belongs in `only_if`.
    """
    now = timezone.now()
    expires_at = now + duration
    is_free = Q(**{f"{field_name}__isnull": True}) | Q(**{f"{field_name}__lte": now})
    if not rows.filter(is_free, only_if or Q()).update(**{field_name: expires_at}, **changes):
        return None
    return Lease(rows, field_name, expires_at)
