"""Queries whose cost must not grow with the length of the history.

Until its statistics are updated, PostgreSQL plans for a context of average size, and would read and sort all rows of
one that has grown. These helpers rule out such plans.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection, transaction
from django.db.models import QuerySet

from context.models import Context, Message

BLOCK_BATCH_SIZE = 5000

_FORCE_INDEX_SCAN_SQL = "SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off"  # adds to the defaults


@contextmanager
def force_index_scans() -> Iterator[None]:
    """Disable bitmap scans and sorts on PostgreSQL. Use it for queries whose order an index provides."""
    if connection.vendor != "postgresql":  # unnecessary on SQLite, where a transaction takes the write lock
        yield
        return
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(_FORCE_INDEX_SCAN_SQL)
        yield


def filter_messages_in_range(context: Context, after_position: int, last_position: int) -> QuerySet[Message]:
    return Message.objects.filter(context=context, position__gt=after_position, position__lte=last_position)


def load_block_messages(
    context_id: int, block_positions: list[int], *, truncated: bool
) -> list[tuple[int, int, bool, str]]:
    """Return (position, block, is_truncated, JSON) for each message in the blocks, in position order."""
    truncated_column = "truncated_body" if truncated else "CAST(NULL AS text)"
    select_sql = (
        f"SELECT position, block, {truncated_column} IS NOT NULL, "
        f"COALESCE({truncated_column}, normalized_body, body) "
        f"FROM context_message WHERE context_id = {context_id:d}"
    )
    rows = []
    with connection.cursor() as cursor:
        for start in range(0, len(block_positions), BLOCK_BATCH_SIZE):
            position_list = ",".join([f"{block:d}" for block in block_positions[start : start + BLOCK_BATCH_SIZE]])
            if connection.vendor == "postgresql":  # OFFSET 0 forces one index lookup per block
                lookup_sql = f"{select_sql} AND block = block_position OFFSET 0"
                cursor.execute(
                    f"SELECT m.* FROM unnest('{{{position_list}}}'::int[]) block_position, LATERAL ({lookup_sql}) m"
                )
            else:
                cursor.execute(f"{select_sql} AND block IN ({position_list})")
            rows += cursor.fetchall()
    return sorted(rows)
