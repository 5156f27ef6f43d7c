import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from protocols.mcp.client.session_cache import NegotiatedSession, SessionCache
from protocols.mcp.server.session_managers import SessionManagers


def test_full_cache_evicts_only_the_least_recently_used_session():
    cache, session = SessionCache(max_sessions=2), NegotiatedSession("2025-11-25")
    cache.store_session("used", session)
    cache.store_session("idle", session)
    cache.get_session("used")
    cache.store_session("new", session)
    assert cache.get_session("used") is session
    assert cache.get_session("idle") is None


def test_discarding_a_replaced_session_keeps_its_replacement():
    cache = SessionCache()
    cache.store_session("key", new_session := NegotiatedSession("2025-11-25", "new"))
    cache.discard_session("key", NegotiatedSession("2025-11-25", "old"))
    assert cache.get_session("key") is new_session


def create_manager(is_streaming):
    return SimpleNamespace(run=nullcontext, is_streaming=is_streaming)


def test_concurrent_requests_share_one_manager_per_mode():
    async def get_managers():
        managers = SessionManagers()
        return await asyncio.gather(*(managers.get_manager(mode, create_manager) for mode in (False, False, True)))

    first_manager, second_manager, streaming_manager = asyncio.run(get_managers())
    assert first_manager is second_manager
    assert streaming_manager.is_streaming


def test_failed_manager_start_fails_the_request_and_is_retried():
    def fail_to_create_manager(is_streaming):
        raise RuntimeError("injected")

    async def get_manager_twice():
        managers = SessionManagers()
        async with asyncio.timeout(10):
            with pytest.raises(RuntimeError, match="injected"):
                await managers.get_manager(False, fail_to_create_manager)
            return await managers.get_manager(False, create_manager)

    assert asyncio.run(get_manager_twice()).is_streaming is False
