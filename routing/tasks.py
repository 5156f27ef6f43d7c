"""Periodic Celery tasks. Each is safe to run concurrently with itself, so a second Celery beat is harmless."""

import asyncio

from celery import shared_task
from django.db import close_old_connections

from reach_common import event_loop
from registry.actions.endpoints import purge_expired_replicas
from registry.actions.health import claim_due_checks
from registry.models import Settings
from routing import actions, health_checks
from routing.observability import stats_store


@shared_task  # type: ignore[untyped-decorator]
def check_health() -> None:
    if endpoints := claim_due_checks():
        settings = Settings.load_current()
        close_old_connections()  # do not hold a pooled database connection during the probes
        with asyncio.Runner(loop_factory=event_loop.DnsIsolatingEventLoop) as runner:
            runner.run(health_checks.check_endpoints(endpoints, settings))


@shared_task  # type: ignore[untyped-decorator]
def roll_up() -> None:
    stats_store.roll_up_statistics()


@shared_task  # type: ignore[untyped-decorator]
def prune() -> None:
    actions.prune_expired_rows()
    purge_expired_replicas()
