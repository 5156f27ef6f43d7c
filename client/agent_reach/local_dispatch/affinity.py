"""Session affinity for capabilities that have only in-process endpoints. The relay keeps all other sessions."""

from contextlib import AbstractContextManager

from cachetools import LRUCache

from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.pool import Pool

MAX_SESSIONS = 100_000


class MemoryAffinityStore:
    """An `AffinityStore` that never suspends. A session belongs to one caller and one pool."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self._agent_ids: LRUCache[tuple[Pool, str, str | None], str] = LRUCache(MAX_SESSIONS)

    async def get_agent_id(self, call: BaseCall, pool: Pool) -> str | None:
        with self._lock:
            return self._agent_ids.get((pool, call.request.caller_name, call.request.session))

    async def assign_agent_id(self, call: BaseCall, pool: Pool, expected_agent_id: str | None, agent_id: str) -> str:
        session_key = pool, call.request.caller_name, call.request.session
        with self._lock:
            if self._agent_ids.get(session_key) in (None, expected_agent_id):
                self._agent_ids[session_key] = agent_id
            return self._agent_ids[session_key]
