"""Primary key ranges that bound a scan, so that a table with millions of rows can be filtered without an index."""

from typing import NamedTuple

from django.db.models import Model, Q


class IdRange(NamedTuple):
    first_id: int
    last_id: int
    has_older: bool

    @property
    def condition(self) -> Q:
        return Q(pk__range=(self.first_id, self.last_id))


def get_latest_range(model: type[Model], row_count: int, max_id: int | None = None) -> IdRange:
    """Return the id range of the newest `row_count` rows of `model` with an id of at most `max_id`.

    Rows are counted, not ids, so that the gap left by a bulk delete does not hide the rows before it.
    """
    ids = model._default_manager.order_by("-pk").values_list("pk", flat=True)
    last_id = (ids if max_id is None else ids.filter(pk__lte=max_id)).first() or 0
    next_older_id = ids.filter(pk__lte=last_id)[row_count:].first()
    return IdRange((next_older_id or 0) + 1, last_id, next_older_id is not None)
