"""The health of the deployment's own components: relays, Celery, the database, Redis and alert delivery."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from django.conf import settings

from console import formatting
from console.models import Alert, WorkerHeartbeat
from console.severity import Severity
from registry.models import RelayInstance

CELERY_HEARTBEAT_TIMEOUT = timedelta(seconds=30)
MISSING_RELAY_WINDOW = timedelta(minutes=15)  # how long a dead relay is reported, unless one with its name starts


class ComponentStatus(NamedTuple):
    name: str
    severity: Severity
    detail: str
    summary_text: str = ""  # a clause for the status summary; empty if there is nothing to report


@dataclass(frozen=True)
class SystemHealth:
    components: list[ComponentStatus]
    is_celery_down: bool

    @classmethod
    def load(cls, now: datetime) -> Self:
        live_relays = list(RelayInstance.filter_live().order_by("name"))
        missing_relays = RelayInstance.objects.filter(seen_at__gt=now - MISSING_RELAY_WINDOW).exclude(
            name__in=[relay.name for relay in live_relays]
        )
        celery_status = _get_celery_status(live_relays, now)
        components = [
            _get_relay_status(live_relays, list(missing_relays) if settings.PRODUCTION else []),
            celery_status,
            *_get_store_statuses(live_relays),
        ]
        failing_alerts = Alert.objects.filter(due_at__gt=now, attempt_count__gt=1)
        if failing_alerts.exists():
            detail = "Delivery to a URL in REACH_ALERT_URLS keeps failing. See the Celery worker's log."
            components.append(ComponentStatus("Alerts", Severity.WARNING, detail, "alert delivery is failing"))
        return cls(components, celery_status.severity == Severity.CRITICAL)


def _get_relay_status(live_relays: list[RelayInstance], missing_relays: list[RelayInstance]) -> ComponentStatus:
    running_text = "; ".join(f"{relay.name}, since {formatting.format_time(relay.started_at)}" for relay in live_relays)
    if missing_text := formatting.format_list(sorted({relay.name for relay in missing_relays})):
        name = f"{formatting.format_count(len(live_relays), 'relay')}, {len(missing_relays)} unresponsive"
        return ComponentStatus(
            name,
            Severity.WARNING,
            f"No heartbeat: {missing_text}. Running: {running_text}",
            f"relay {missing_text} is unresponsive",
        )
    return ComponentStatus(formatting.format_count(len(live_relays), "relay"), Severity.OK, running_text)


def _get_celery_status(live_relays: list[RelayInstance], now: datetime) -> ComponentStatus:
    heartbeat = WorkerHeartbeat.objects.first()
    if heartbeat and now - heartbeat.completed_at < CELERY_HEARTBEAT_TIMEOUT:
        return ComponentStatus("Celery", Severity.OK, "Health checks, roll-ups and findings are running")
    if live_relays and all(now - relay.started_at < CELERY_HEARTBEAT_TIMEOUT for relay in live_relays):
        return ComponentStatus("Celery starting", Severity.NEUTRAL, "Waiting for the first heartbeat")
    return ComponentStatus(
        "Celery stopped",
        Severity.CRITICAL,
        f"Last heartbeat at {formatting.format_time(heartbeat.completed_at)}" if heartbeat else "No heartbeat recorded",
    )


def _get_store_statuses(live_relays: list[RelayInstance]) -> list[ComponentStatus]:
    """Return the status of the database and Redis. The page renders only if the database is healthy."""
    if not settings.PRODUCTION:
        return [ComponentStatus("SQLite", Severity.OK, "Connected")]
    redis_status = ComponentStatus("Redis", Severity.OK, "Connected")
    if disconnected_relays := [relay.name for relay in live_relays if relay.redis_unavailable]:
        relays_text = formatting.format_list(disconnected_relays)
        detail = f"Unreachable from {relays_text}. Each relay enforces its own share of each limit."
        redis_status = ComponentStatus("Redis unavailable", Severity.CRITICAL, detail, "Redis is unavailable")
    return [ComponentStatus("PostgreSQL", Severity.OK, "Connected"), redis_status]
