"""Batched database operations on idempotency records."""

from collections import Counter
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from reach_common.errors import Problem
from reach_common.http.asgi import ApiResponse
from registry.models import RelayInstance
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.models import IdempotencyRecord, UsageCounter
from routing.usage import ROW_OVERHEAD_BYTES, add_usage, get_daily_usage, get_hour_bucket

RESULT_BYTES = UsageCounter.Resource.IDEMPOTENT_RESULT_BYTES
ORPHANED_DETAIL = "The relay that was serving this call stopped before it stored the response. The call may have run."


class Reservation(NamedTuple):
    record: IdempotencyRecord  # the requested record, or an earlier one with the same idempotency key
    stored_bytes: int  # the size of the owner's stored results


def reserve_records(heartbeat: RelayHeartbeat, records: list[IdempotencyRecord]) -> list[Reservation]:
    """Insert each of `records` unless its idempotency key is in use. Return one Reservation for each."""
    stored_bytes = {owner: get_daily_usage(owner, RESULT_BYTES) for owner in {record.owner for record in records}}
    records_by_key: dict[tuple[str, str], IdempotencyRecord] = {}
    # A conflicting record can be deleted between the insert and the read. Its idempotency key is then retried.
    while unreserved_records := [record for record in records if record.unique_key not in records_by_key]:
        # Insert in the same order on every relay, or two batches could deadlock.
        IdempotencyRecord.objects.bulk_create(
            sorted(unreserved_records, key=lambda record: record.unique_key), ignore_conflicts=True
        )
        owners, idempotency_keys = zip(*(record.unique_key for record in unreserved_records), strict=True)
        for stored_record in IdempotencyRecord.objects.filter(owner__in=set(owners), key__in=idempotency_keys):
            if stored_record.claimed_at < timezone.now() - IdempotencyRecord.RETENTION:
                stored_record.delete()
                continue
            if _is_orphan(stored_record, heartbeat):
                _complete_orphan(stored_record)
            records_by_key[stored_record.unique_key] = stored_record
    return [Reservation(records_by_key[record.unique_key], stored_bytes[record.owner]) for record in records]


@transaction.atomic
def complete_records(records: list[IdempotencyRecord]) -> list[IdempotencyRecord]:
    """Store each record's response. Delete a record whose `status` is None, since its call did not run."""
    added_bytes = Counter[tuple[str, int]]()
    for record in sorted(records, key=lambda record: record.unique_key):
        queryset = IdempotencyRecord.objects.filter(owner=record.owner, key=record.key, call_id=record.call_id)
        if record.status is None:
            queryset.delete()
        else:
            queryset.update(status=record.status, body=record.body)
            added_bytes[record.owner, get_hour_bucket(record.claimed_at)] += len(record.body) + ROW_OVERHEAD_BYTES
    for (owner, bucket), amount in sorted(added_bytes.items()):
        add_usage(owner, RESULT_BYTES, bucket, amount)
    return records


def _is_orphan(record: IdempotencyRecord, heartbeat: RelayHeartbeat) -> bool:
    """Return whether the relay that reserved `record` has stopped without completing it."""
    if record.status is not None:
        return False
    if record.overdue_at < timezone.now():
        return True
    if record.relay_id == heartbeat.id or not heartbeat.is_peer_liveness_reliable:
        return False
    return not RelayInstance.filter_live().filter(pk=record.relay_id).exists()


def _complete_orphan(record: IdempotencyRecord) -> None:
    """Store a `timeout` response in `record`.

    If it was completed concurrently, `record` stays in progress, and the caller's next retry gets the response.
    """
    response = ApiResponse.from_problem(Problem("timeout", ORPHANED_DETAIL, delivered="unknown"), record.trace_id)
    if IdempotencyRecord.objects.filter(pk=record.pk, status=None).update(status=response.status, body=response.body):
        record.status, record.body = response.status, response.body
