"""Alert delivery through Apprise.

Each destination has its own `Alert` rows, so a retry at one destination sends no duplicate to another.
"""

import logging
import re
from datetime import timedelta
from functools import cache
from hashlib import sha256
from typing import TYPE_CHECKING

from django.conf import settings
from django.db import close_old_connections
from django.db.models import F, Min
from django.utils import timezone

from console.alerts import rules
from console.alerts.rules import AlertMessage
from console.models import Alert
from console.queries.incidents import filter_incidents_since
from reach_common.db.leases import acquire_lease
from reach_common.errors import ValidationError
from registry import journal
from registry.models import Settings

if TYPE_CHECKING:
    from apprise import Apprise

SEND_TIMEOUT_SECONDS = 30
# After this, another worker can claim a dead worker's rows.
LEASE_DURATION = timedelta(seconds=2 * SEND_TIMEOUT_SECONDS)
MAX_RETRY_DELAY = timedelta(minutes=15)
MAX_ALERT_AGE = timedelta(days=1)
MAX_ALERTS_PER_MESSAGE = 20
SEVERITY_ORDER = ("failure", "warning", "success", "info")

logger = logging.getLogger(__name__)


def get_destinations() -> dict[str, str]:
    """Return the URLs in REACH_ALERT_URLS, keyed by SHA-256 digest."""
    # A comma is a separator only before a scheme, because a URL may contain commas.
    urls = re.split(r"[\s,]+(?=[A-Za-z0-9]+://)", settings.ALERT_URLS)
    return {sha256(url.encode()).hexdigest(): url for url in urls if url}


@cache
def get_notifier(url: str) -> "Apprise":
    """Return the Apprise instance for `url`. Raise `ValidationError` if Apprise does not support the URL."""
    from apprise import Apprise, AppriseAsset, OverflowMode  # imported lazily: large and rarely needed

    notifier = Apprise(asset=AppriseAsset(app_id="Agent-Reach", app_desc="Agent-Reach", async_mode=False))
    apprise_logger = logging.getLogger("apprise")
    apprise_logger.disabled = True  # its log message for an invalid URL includes the URL's secrets
    is_supported = notifier.add(url)
    apprise_logger.disabled = False
    if not is_supported:
        url_number = list(get_destinations().values()).index(url) + 1
        raise ValidationError("REACH_ALERT_URLS", f"URL number {url_number} is not a valid Apprise URL.")
    # An oversized message fails on every retry, and splitting it (rate-limited) could exceed SEND_TIMEOUT_SECONDS.
    for plugin in notifier:
        if plugin.overflow_mode == OverflowMode.UPSTREAM and "overflow=" not in url:
            plugin.overflow_mode = OverflowMode.TRUNCATE
    return notifier


def send_notification(url: str, notify_type: str, title: str, body: str) -> bool:
    return bool(get_notifier(url).notify(body, title, notify_type, body_format="text", timeout=SEND_TIMEOUT_SECONDS))


def send_due_alerts() -> None:
    if urls := get_destinations():
        _enqueue_due_alerts(list(urls))
        for digest, url in urls.items():
            _deliver_pending_alerts(digest, url)


def format_alert(message: AlertMessage) -> tuple[str, str]:
    """Return the title and body of `message`."""
    # A zero-width space after each `@` keeps chat services from treating a name as a mention.
    title, body = (text.replace("@", "@\N{ZERO WIDTH SPACE}") for text in (message.title, message.body))
    link = f"\n{settings.PUBLIC_URL}{message.path.replace('@', '%40')}" if settings.PUBLIC_URL else ""
    return title, body + link


def _enqueue_due_alerts(destination_digests: list[str]) -> None:
    relay_settings, now = Settings.load_current(), timezone.now()
    recent_incidents = filter_incidents_since(now - rules.MAX_EVENT_AGE)
    since = min(recent_incidents.aggregate(first=Min("began_at", default=now))["first"], now - timedelta(days=2))
    enqueued_keys = set(Alert.objects.filter(created_at__gte=since).values_list("deduplication_key", flat=True))
    with timezone.override(relay_settings.get_time_zone()):
        new_messages = [
            (message, *format_alert(message))
            for message in rules.iter_due_alerts(relay_settings, enqueued_keys)
            if message.deduplication_key not in enqueued_keys
        ]
    rows = [
        Alert(
            deduplication_key=message.deduplication_key, destination=digest, kind=message.kind, title=title, body=body
        )
        for message, title, body in new_messages
        for digest in destination_digests
    ]
    Alert.objects.bulk_create(rows, ignore_conflicts=True)


def _deliver_pending_alerts(digest: str, url: str) -> None:
    """Send all unsent alerts for the destination `digest` as one message.

    An outage of many endpoints thus causes one notification, and alerts arrive in order.
    """
    now = timezone.now()
    unsent_alerts = Alert.objects.filter(destination=digest, due_at__isnull=False, created_at__gt=now - MAX_ALERT_AGE)
    due_alerts = unsent_alerts.filter(due_at__lte=now)
    if not due_alerts.exists():
        return
    with journal.write_transaction():
        if not due_alerts.exists() or unsent_alerts.filter(claimed_until__gt=now).exists():
            return
        alerts = list(unsent_alerts.order_by("id"))
        claimed_alerts = Alert.objects.filter(pk__in=[alert.pk for alert in alerts])
        retry_delay = min(LEASE_DURATION * 2 ** min(alerts[0].attempt_count, 10), MAX_RETRY_DELAY)
        lease = acquire_lease(
            claimed_alerts,
            "claimed_until",
            LEASE_DURATION,
            due_at=now + retry_delay,
            attempt_count=F("attempt_count") + 1,
        )
    if lease is None:
        return
    close_old_connections()
    try:
        if send_notification(url, *_merge_alerts(alerts)):
            claimed_alerts.update(due_at=None)
    except ValidationError as error:
        logger.error("%s", error.detail)
    finally:
        lease.release()


def _merge_alerts(alerts: list[Alert]) -> tuple[str, str, str]:
    """Return the notification type, title and body of one message that covers `alerts`."""
    notify_type = min((alert.kind for alert in alerts), key=SEVERITY_ORDER.index)
    if len(alerts) == 1:
        return notify_type, alerts[0].title, alerts[0].body
    sections = [f"{alert.title}\n{alert.body}" for alert in alerts[:MAX_ALERTS_PER_MESSAGE]]
    if len(alerts) > MAX_ALERTS_PER_MESSAGE:
        sections.append(f"See the console for the other {len(alerts) - MAX_ALERTS_PER_MESSAGE}.")
    return notify_type, f"{alerts[0].title}, and {len(alerts) - 1} more", "\n\n".join(sections)
