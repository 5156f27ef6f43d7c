"""Per-owner counters for the registry's quotas. Callers hold the journal lock, which serializes the updates."""

from datetime import timedelta
from math import ceil

from django.utils import timezone

from registry.auth.key_cache import Caller
from registry.config import Quotas
from registry.models import CapabilityRequest, RegistryUsage, Settings
from registry.quotas import check_quota

QUOTA_WINDOW = timedelta(hours=1)
# Added to `quotas.registration_changes_per_hour` for each stored endpoint, so that a fleet of any size can restart.
CHANGES_PER_ENDPOINT = 3


def load_usage(owner: str) -> RegistryUsage:
    """Return the counters of `owner`. The hourly ones are reset if their window has ended."""
    usage, _ = RegistryUsage.objects.get_or_create(owner=owner)
    if (now := timezone.now()) - usage.window_started_at >= QUOTA_WINDOW:
        usage.window_started_at, usage.change_count, usage.breaker_transition_count = now, 0, 0
    return usage


def charge_changes(caller: Caller, count: int = 1) -> None:
    """Count `count` journalled changes by `caller`. Raise `quota_exceeded` past `registration_changes_per_hour`."""
    usage = load_usage(caller.name)
    usage.change_count += count
    retry_after_seconds = ceil((usage.window_started_at + QUOTA_WINDOW - timezone.now()).total_seconds())
    remedy = f"Remove frequently changing values from its registrations and retry in {retry_after_seconds} s"
    charged_count = usage.change_count - _get_restart_allowance(usage)
    check_quota(caller, Settings.load_current().quotas, "registration_changes_per_hour", charged_count, remedy)
    usage.save()


def try_charge_breaker_transition(caller: Caller, quotas: Quotas) -> bool:
    """Count a breaker transition that `caller` reports, or return False if it is past the hourly limit.

    These have their own counter, so that flapping breakers cannot block the deployment of a fix.
    """
    usage = load_usage(caller.name)
    limit = quotas.registration_changes_per_hour + _get_restart_allowance(usage)
    if usage.breaker_transition_count >= limit and not caller.is_admin:
        return False
    usage.breaker_transition_count += 1
    usage.save()
    return True


def check_pending_requests(caller: Caller, quotas: Quotas) -> None:
    count = CapabilityRequest.objects.filter(owner=caller.name, status=CapabilityRequest.Status.PENDING).count()
    check_quota(caller, quotas, "pending_requests", count, "Register its endpoints with fewer unapproved capabilities")


def _get_restart_allowance(usage: RegistryUsage) -> int:
    return CHANGES_PER_ENDPOINT * usage.endpoint_count
