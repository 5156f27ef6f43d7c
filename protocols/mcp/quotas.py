"""Quotas on the unreviewed tool definitions that the MCP servers of one API key name can store."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import Q, QuerySet, Sum
from django.db.models.functions import Length

from protocols.mcp.models import Replica, ReplicaTool
from registry.auth.key_cache import Caller
from registry.models import Settings
from registry.quotas import check_quota

QUOTA_REMEDY = "List fewer unapproved or invalid MCP tools, have an operator review the pending ones"


@contextmanager
def enforce_quotas(owner: Caller) -> Iterator[None]:
    """Roll back the block and raise `quota_exceeded` if it increases the usage of `owner` beyond a quota.

    A block that adds nothing always passes, so a server can register again after a quota was lowered.
    """
    quotas, initial_usage = Settings.load_current().quotas, _measure_usage(owner.name)
    with transaction.atomic():
        yield
        if any(usage > getattr(quotas, name) for name, usage in _measure_usage(owner.name).items()):
            _evict_deregistered(owner.name)
            for name, usage in _measure_usage(owner.name).items():
                if usage > initial_usage[name]:
                    check_quota(owner, quotas, name, usage, QUOTA_REMEDY)


def _evict_deregistered(owner_name: str) -> None:
    """Delete the requests of deregistered endpoints, which operators cannot see. Registering again recreates them."""
    replicas = Replica.objects.filter(endpoint__owner=owner_name)
    deregistered_replicas = replicas.exclude(endpoint__registered=True, endpoint__protocol="mcp")
    deregistered_replicas.update(fingerprint="")  # so that a health check reloads the tools of a restored endpoint
    _filter_unreviewed(owner_name).filter(replica__in=deregistered_replicas).delete()


def _filter_unreviewed(owner_name: str) -> QuerySet[ReplicaTool]:
    """Return the pending and the invalid tools. Those that an operator rejected do not count towards the quota."""
    return ReplicaTool.objects.filter(
        ReplicaTool.IS_UNAPPROVED, Q(refusal="") | Q(digest=""), replica__endpoint__owner=owner_name
    ).order_by()


def _measure_usage(owner_name: str) -> dict[str, float]:
    """Return the usage by quota name."""
    replica_tools = _filter_unreviewed(owner_name)
    total_length = replica_tools.aggregate(size=Sum(Length("definition") + Length("refusal"), default=0))["size"]
    return {
        "pending_requests": replica_tools.values("replica__server", "remote_name", "digest").distinct().count(),
        "pending_tools_mib": total_length / 2**20,
    }
