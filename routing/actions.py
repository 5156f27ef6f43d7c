"""Writes the call log, and prunes expired rows. These writes are observations, so they are not journaled."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from registry.models import Incident, RelayInstance
from routing.models import CallLogEntry, FailedAttempt, IdempotencyRecord, SessionAffinity, Statistic, UsageCounter
from routing.usage import get_hour_bucket

Period = Statistic.Period

STATISTICS_RETENTION = {Period.MINUTE: timedelta(days=2), Period.HOUR: timedelta(days=90)}
SUCCESS_LOG_RETENTION = timedelta(days=2)
FAILURE_LOG_RETENTION = timedelta(days=30)
# SQLite allows one writer at a time, so each background transaction must take only a few milliseconds.
PRUNE_BATCH_SIZE = 1000


def store_call_log_entries(rows: Sequence[dict[str, Any]]) -> None:
    CallLogEntry.objects.bulk_create(CallLogEntry(**row) for row in rows)


def store_failed_attempts(rows: Sequence[dict[str, Any]]) -> None:
    FailedAttempt.objects.bulk_create(FailedAttempt(**row) for row in rows)


def prune_expired_rows() -> None:
    now = timezone.now()
    for period, retention in STATISTICS_RETENTION.items():
        delete_in_batches(
            Statistic.objects.filter(period=period, kind__in=Statistic.Kind.values, start__lt=now - retention)
        )
    delete_in_batches(IdempotencyRecord.objects.filter(claimed_at__lt=now - IdempotencyRecord.RETENTION))
    delete_in_batches(SessionAffinity.objects.filter(used_at__lt=now - SessionAffinity.RETENTION))
    first_bucket = get_hour_bucket(now - UsageCounter.HOURLY_WINDOW)
    delete_in_batches(UsageCounter.objects.filter(resource__in=UsageCounter.HOURLY_RESOURCES, bucket__lt=first_bucket))
    delete_in_batches(RelayInstance.objects.filter(seen_at__lt=now - timedelta(days=1)))
    delete_in_batches(CallLogEntry.objects.filter(at__lt=now - FAILURE_LOG_RETENTION))
    delete_in_batches(CallLogEntry.objects.filter(at__lt=now - SUCCESS_LOG_RETENTION, outcome="ok"))
    delete_in_batches(FailedAttempt.objects.filter(at__lt=now - FAILURE_LOG_RETENTION))
    delete_in_batches(Incident.objects.filter(ended_at__lt=now - STATISTICS_RETENTION[Period.HOUR]))


def delete_in_batches(rows: QuerySet[Any]) -> None:
    while True:
        with transaction.atomic():
            deleted_count, _ = rows.model.objects.filter(
                id__in=rows.order_by().values("id")[:PRUNE_BATCH_SIZE]
            ).delete()
        if deleted_count < PRUNE_BATCH_SIZE:
            return
