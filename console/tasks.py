"""The console's periodic Celery tasks. Each is safe to run concurrently with itself.

A task's name is a wire format, because the broker may hold messages from a relay of an earlier release.
"""

import asyncio

from celery import shared_task
from django.conf import settings

from console import actions, submissions
from console.alerts import delivery
from console.findings import NOTIFICATION_GROUP, latency_drift, messages, provider_availability, slow_tools, traffic
from console.models import Finding
from console.queries.providers import load_providers, load_tool_providers
from reach_common.notifications import BestEffortPubSub


@shared_task(name="console.tasks.review")  # type: ignore[untyped-decorator]
def update_findings() -> None:
    """Recompute all findings except latency drift, update incident counts and record the worker heartbeat."""
    providers = load_providers()
    findings = [
        *provider_availability.iter_findings(providers),
        *traffic.iter_findings(providers | load_tool_providers()),
        *slow_tools.iter_findings(),
    ]
    findings += [*traffic.iter_unexplained_failure_findings(findings), *messages.iter_findings()]
    has_changed = actions.store_findings(findings, Finding.objects.exclude(kind=Finding.Kind.LATENCY_DRIFT))
    actions.count_affected_calls()
    actions.record_worker_heartbeat()
    _notify_consoles(has_changed)


@shared_task(name="console.tasks.look_for_drift")  # type: ignore[untyped-decorator]
def detect_latency_drift() -> None:
    """Recompute the latency drift findings of the next batch of endpoints."""
    agent_ids = latency_drift.select_endpoint_batch()
    scope = Finding.objects.filter(kind=Finding.Kind.LATENCY_DRIFT, agent_id__in=agent_ids)
    _notify_consoles(actions.store_findings(list(latency_drift.iter_findings(agent_ids)), scope))


@shared_task  # type: ignore[untyped-decorator]
def send_alerts() -> None:
    delivery.send_due_alerts()


@shared_task(name="console.tasks.prune")  # type: ignore[untyped-decorator]
def prune_history() -> None:
    actions.prune_findings_and_alerts()
    submissions.prune_submissions()


def _notify_consoles(has_changed: bool) -> None:
    """Notify open consoles if `has_changed`. They also refresh periodically, so a lost notification is harmless."""
    if has_changed and settings.PRODUCTION:  # the embedded deployment's channel layer is process-local
        # The layer closes a loop's connections when the loop closes. `close_pools` would also close other threads'.
        asyncio.run(BestEffortPubSub(NOTIFICATION_GROUP).publish_notification())
