"""The cache through which a publish checks a storage quota."""

from types import SimpleNamespace

import pytest

from messaging.publishing import quotas
from messaging.publishing.quotas import CACHE_TTL_SECONDS, OVER_QUOTA_CACHE_TTL_SECONDS, UsageCache
from routing.usage import MIB


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(quotas, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def stored_bytes():
    return {"agent": 3 * MIB}


@pytest.fixture
def cache(clock, stored_bytes):
    """A cache with a limit of 5 MiB, which has already queried the usage of "agent"."""
    cache = UsageCache(stored_bytes.__getitem__, limit_mib=5, exempt_names={"admin"})
    cache.get_projected_mib("agent", 0)
    return cache


def test_projection_includes_bytes_added_since_query(cache):
    cache.add_bytes("agent", MIB)
    assert cache.get_projected_mib("agent", MIB) == 5


def test_usage_within_quota_is_queried_again_after_ttl(cache, clock, stored_bytes):
    stored_bytes["agent"] = 0
    clock.now = CACHE_TTL_SECONDS
    assert cache.get_projected_mib("agent", 0) == 3
    clock.now += 0.1
    assert cache.get_projected_mib("agent", 0) == 0


def test_usage_over_quota_is_queried_again_after_shorter_ttl(cache, clock, stored_bytes):
    stored_bytes["agent"] = 0
    clock.now = OVER_QUOTA_CACHE_TTL_SECONDS
    assert cache.get_projected_mib("agent", 4 * MIB) == 7
    clock.now += 0.1
    assert cache.get_projected_mib("agent", 4 * MIB) == 4


def test_exempt_name_has_no_usage(cache):
    assert cache.get_projected_mib("admin", 100 * MIB) == 0
