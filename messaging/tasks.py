"""Periodic Celery tasks of the messaging app."""

from celery import shared_task

from messaging import retention


@shared_task  # type: ignore[untyped-decorator]
def prune() -> None:
    retention.prune_expired_rows()
