"""Periodic Celery tasks for A2A."""

from celery import shared_task

from protocols.a2a import actions


@shared_task  # type: ignore[untyped-decorator]
def prune() -> None:
    actions.prune_affinities()
