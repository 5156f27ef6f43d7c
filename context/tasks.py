"""Periodic Celery tasks of the context app."""

from celery import shared_task

from context import actions


@shared_task  # type: ignore[untyped-decorator]
def prune() -> None:
    actions.prune_contexts()
