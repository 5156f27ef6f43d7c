"""Inserts statistics rows, and rolls them up into minutes and hours.

A large deployment produces thousands of rows per second, and a model instance per row would cost more than the calls
that it counts. So this module uses tuples and raw SQL.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from django.db import connection, transaction

from agent_reach.dispatch.histogram import Histogram
from reach_common.db.raw_sql import execute_many
from registry import journal
from routing.models import Statistic, decode_histogram, encode_histogram

Period = Statistic.Period
SeriesKey = tuple[str, ...]  # the values of Statistic.SERIES_FIELDS
StatsRecord = tuple[datetime, SeriesKey, Histogram]

ROLL_UP_BATCH_SIZE = 200  # keeps transactions to a few milliseconds, since SQLite has a single writer
MAX_PAUSE_SECONDS = 0.1  # SQLite's longest interval between two attempts to take its write lock

_COLUMNS = ("period", "start", *Statistic.SERIES_FIELDS, "count", "buckets")
INSERT_SQL = f"INSERT INTO routing_statistic ({', '.join(_COLUMNS)}) VALUES ({', '.join(['%s'] * len(_COLUMNS))})"
_UPDATE_SQL = "UPDATE routing_statistic SET count = %s, buckets = %s WHERE id = %s"


@transaction.atomic
def store_records(records: Sequence[StatsRecord]) -> None:
    _insert_records(Period.FLUSH, records)


def roll_up_statistics() -> None:
    """Merge the rows that relays have flushed into minute and hour rows.

    Other SQLite writers poll for the write lock, and would never get it between consecutive batches. So each batch is
    followed by a pause of its own duration, up to MAX_PAUSE_SECONDS.
    """
    # This order keeps the number of series per batch small, for any number of endpoints.
    flushed_rows = Statistic.objects.filter(period=Period.FLUSH).order_by("capability", "agent_id", "id")
    row_ids = list(flushed_rows.values_list("id", flat=True)[:100_000])
    for offset in range(0, len(row_ids), ROLL_UP_BATCH_SIZE):
        started_at = time.monotonic()
        _roll_up_batch(row_ids[offset : offset + ROLL_UP_BATCH_SIZE])
        if offset + ROLL_UP_BATCH_SIZE < len(row_ids):
            time.sleep(min(time.monotonic() - started_at, MAX_PAUSE_SECONDS))


@journal.write_transaction()  # serializes concurrent workers; the second finds the rows deleted
def _roll_up_batch(row_ids: list[int]) -> None:
    batch = Statistic.objects.filter(id__in=row_ids)
    records = [
        (start, series, decode_histogram(buckets))
        for start, buckets, *labels in batch.values_list("start", "buckets", *Statistic.SERIES_FIELDS)
        for series in _iter_series_with_totals(tuple(labels))
    ]
    _merge_into_period(records, Period.MINUTE, second=0)
    _merge_into_period(records, Period.HOUR, second=0, minute=0)
    batch.delete()


def _iter_series_with_totals(series: SeriesKey) -> Iterator[SeriesKey]:
    yield series
    for total_kind, (source_kind, blank_fields) in Statistic.TOTALS.items():
        if source_kind == series[0]:
            labels = zip(Statistic.SERIES_FIELDS[1:], series[1:], strict=True)
            yield total_kind.value, *["" if name in blank_fields else value for name, value in labels]


def _merge_into_period(records: list[StatsRecord], period: Period, **zeroed_fields: Any) -> None:
    totals: defaultdict[datetime, defaultdict[SeriesKey, Histogram]] = defaultdict(lambda: defaultdict(Histogram))
    for timestamp, series, histogram in records:
        totals[timestamp.replace(microsecond=0, **zeroed_fields)][series].merge_from(histogram)
    for start, new_histograms in totals.items():
        updates = []
        for row_id, buckets, *labels in _query_candidate_rows(list(new_histograms), period, start):
            if merged_histogram := new_histograms.pop(tuple(labels), None):
                merged_histogram.merge_from(decode_histogram(buckets))
                updates.append((merged_histogram.count, encode_histogram(merged_histogram), row_id))
        execute_many(_UPDATE_SQL, updates)
        _insert_records(period, [(start, *item) for item in new_histograms.items()])


def _query_candidate_rows(series_keys: list[SeriesKey], period: Period, start: datetime) -> Iterator[tuple[Any, ...]]:
    """Yield a superset of the rows for `series_keys`.

    An endpoint's rows are not also filtered by capability, or SQLite would use that index and scan the whole pool.
    """
    rows = Statistic.objects.filter(period=period, start=start).values_list("id", "buckets", *Statistic.SERIES_FIELDS)
    with_agent, without_agent = [key for key in series_keys if key[2]], [key for key in series_keys if not key[2]]
    yield from rows.filter(kind__in={key[0] for key in with_agent}, agent_id__in={key[2] for key in with_agent})
    yield from rows.filter(
        kind__in={key[0] for key in without_agent}, capability__in={key[1] for key in without_agent}, agent_id=""
    )


def _insert_records(period: Period, records: Iterable[StatsRecord]) -> None:
    period_name, adapt_datetime = period.value, lru_cache(connection.ops.adapt_datetimefield_value)
    execute_many(
        INSERT_SQL,
        [
            (period_name, adapt_datetime(timestamp), *map(str, series), histogram.count, encode_histogram(histogram))
            for timestamp, series, histogram in records
        ],
    )
