"""Usage counters for each API key name, so that a quota check does not scan the stored rows."""

import math
from datetime import datetime

from django.db import connection
from django.utils import timezone

from routing.models import UsageCounter

MIB = 2**20
ROW_OVERHEAD_BYTES = 256  # charged for each stored row, in addition to its content

_INCREMENT_SQL = """
    INSERT INTO routing_usagecounter (owner, resource, bucket, amount) VALUES (%s, %s, %s, %s)
    ON CONFLICT (owner, resource, bucket) DO UPDATE SET amount = routing_usagecounter.amount + excluded.amount
"""
# Raw SQL: it runs on every context append, and building it with the ORM takes longer than executing it.
_SUM_SQL = "SELECT sum(amount) FROM routing_usagecounter WHERE owner = %s AND resource = %s AND bucket >= %s"


def add_usage(owner: str, resource: str, bucket: int, amount: int) -> None:
    """Add `amount`, which may be negative. The bucket stays locked until the transaction ends."""
    with connection.cursor() as cursor:
        cursor.execute(_INCREMENT_SQL, [owner, str(resource), bucket, amount])


def get_usage(owner: str, resource: str, first_bucket: int = 0) -> int:
    with connection.cursor() as cursor:
        cursor.execute(_SUM_SQL, [owner, str(resource), first_bucket])
        return int(cursor.fetchone()[0] or 0)


def get_daily_usage(owner: str, resource: str) -> int:
    """Sum the hourly buckets that overlap the last 24 hours."""
    return get_usage(owner, resource, get_hour_bucket(timezone.now() - UsageCounter.HOURLY_WINDOW))


def get_hour_bucket(timestamp: datetime) -> int:
    return math.floor(timestamp.timestamp() / 3600)
