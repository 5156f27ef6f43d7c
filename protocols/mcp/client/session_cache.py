"""The sessions that have been negotiated with upstream MCP servers."""

import asyncio
import threading
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

MAX_CACHED_SESSIONS = 10_000


class NegotiatedSession(NamedTuple):
    """The protocol version and session id negotiated with a server."""

    version: str
    session_id: str = ""
    server_name: str = ""

    def build_headers(self) -> dict[str, str]:
        headers = {"MCP-Protocol-Version": self.version, "Mcp-Session-Id": self.session_id}
        return {name: value for name, value in headers.items() if value}


class SessionCache:
    """Sessions by `McpHttpClient.session_key`. It is thread-safe, because Celery runs probes on several threads."""

    def __init__(self, max_sessions: int = MAX_CACHED_SESSIONS) -> None:
        self._sessions: LRUCache[Hashable, NegotiatedSession] = LRUCache(max_sessions)
        self._negotiation_locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._thread_lock = threading.Lock()

    def get_session(self, session_key: Hashable) -> NegotiatedSession | None:
        with self._thread_lock:
            return self._sessions.get(session_key)

    def store_session(self, session_key: Hashable, session: NegotiatedSession) -> None:
        with self._thread_lock:
            self._sessions[session_key] = session

    def discard_session(self, session_key: Hashable, session: NegotiatedSession) -> None:
        """Remove `session`, unless a concurrent request has already replaced it."""
        with self._thread_lock:
            if self._sessions.get(session_key) is session:
                del self._sessions[session_key]

    def get_negotiation_lock(self, session_key: Hashable) -> asyncio.Lock:
        """Return the lock for `session_key` on the running event loop. An `asyncio.Lock` is bound to one loop."""
        return self._negotiation_locks.setdefault((asyncio.get_running_loop(), session_key), asyncio.Lock())
