"""Hourly counts of calls recovered by failover and of failed calls, over the last day."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, Sum
from django.utils import timezone

from agent_reach.dispatch.outcome import FAILED_CALL_CODES
from routing.observability import stats_queries
from routing.observability.stats_queries import HOUR, Kind, Period

WINDOW_HOURS = 24


def get_window_start() -> datetime:
    """Return the start of the console's 24-hour window: whole clock hours, the last of which is the current one."""
    return stats_queries.floor_time(timezone.now(), HOUR) - (WINDOW_HOURS - 1) * HOUR


class FailoverStats(NamedTuple):
    since: datetime
    call_count: int
    recovered_by_hour: list[int]
    failed_by_hour: list[int]

    @classmethod
    def load(cls) -> "FailoverStats":
        since, call_count = get_window_start(), 0
        recovered_counts: Counter[int] = Counter()
        failed_counts: Counter[int] = Counter()
        hourly_rows = stats_queries.query_rows(Kind.CAPABILITY, Period.HOUR, since).values_list("start")
        for start, total, failed_count in hourly_rows.annotate(
            total=Sum("count"), failed=Sum("count", filter=Q(outcome__in=FAILED_CALL_CODES), default=0)
        ):
            call_count += total
            failed_counts[(start - since) // HOUR] += failed_count
        recovery_rows = stats_queries.query_rows(Kind.RESCUE, Period.HOUR, since)
        for start, total in stats_queries.sum_counts(recovery_rows, "start"):
            recovered_counts[(start - since) // HOUR] += total
        return cls(
            since,
            call_count,
            [recovered_counts[hour] for hour in range(WINDOW_HOURS)],
            [failed_counts[hour] for hour in range(WINDOW_HOURS)],
        )

    @property
    def recovered_count(self) -> int:
        return sum(self.recovered_by_hour)

    @property
    def failed_count(self) -> int:
        return sum(self.failed_by_hour)
