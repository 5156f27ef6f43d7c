"""The console's WebSocket consumer: authenticates a connection and sends it the page fragments that have changed."""

import asyncio
import time
from contextlib import suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from channels.generic.websocket import AsyncWebsocketConsumer
from channels.sessions import CookieMiddleware
from django.conf import settings
from django.contrib.auth import get_user
from django.contrib.auth.models import User
from django.core.exceptions import TooManyFieldsSent
from django.http import HttpRequest, QueryDict

from console.live.broadcaster import Broadcaster
from console.live.fragments import Fragments
from console.live.snapshot import ViewState, parse_new_since
from console.permissions import Permissions
from console.queries.routing_table import TableFilter
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.services import get_service

KEEP_ALIVE_SECONDS = 3  # the page treats a longer idle period as a lost connection
AUTH_RECHECK_SECONDS = 10
CLOSE_TRY_AGAIN_LATER = 1013

_executor = DatabaseExecutor("logins")


class ConsoleConsumer(AsyncWebsocketConsumer):  # type: ignore[misc]
    channel_layer_alias = None  # only the broadcaster uses Redis, so a socket survives a Redis outage and can report it

    view: ViewState
    _push_task: asyncio.Task[None] | None = None
    _latest_fragments: Fragments | None = None

    async def __call__(self, *args: Any) -> None:
        try:
            await super().__call__(*args)
        finally:
            if self._push_task:
                self._push_task.cancel()
                get_service(self, Broadcaster).unsubscribe(self)

    async def connect(self) -> None:
        try:
            query = QueryDict(self.scope["query_string"])
            is_allowed = self.scope["path"] == "/live" and self._is_same_origin()
            permissions = await _executor.run_with_timeout(self._load_permissions) if is_allowed else None
        except (ValueError, TooManyFieldsSent, DatabaseUnavailable):
            permissions = None
        if permissions is None:
            await self.close()
            return
        await self.accept()
        self.view = ViewState(TableFilter.from_query(query), permissions, parse_new_since(query.get("since", "")))
        self._update_available = asyncio.Event()
        self._push_task = asyncio.create_task(self._push_updates())
        get_service(self, Broadcaster).subscribe(self)

    def set_fragments(self, fragments: Fragments | None) -> None:
        self._latest_fragments = fragments
        self._update_available.set()

    async def _push_updates(self) -> None:
        """Send updates until rendering fails or the user's permissions change, then close the socket.

        The page then marks itself as stale and reconnects.
        """
        sent_fragments, auth_checked_at = Fragments(), time.monotonic()
        with suppress(DatabaseUnavailable, OSError):  # ASGI raises OSError on a send to a disconnected client
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await self._update_available.wait()
                if time.monotonic() - auth_checked_at > AUTH_RECHECK_SECONDS:
                    auth_checked_at = time.monotonic()
                    if await _executor.run_with_timeout(self._load_permissions) != self.view.permissions:
                        break
                if self._update_available.is_set() and not self._latest_fragments:
                    break
                self._update_available.clear()
                if latest_fragments := self._latest_fragments:
                    await self.send(latest_fragments.render_changes(sent_fragments))
                    sent_fragments = latest_fragments
        with suppress(OSError):
            await self.close(code=CLOSE_TRY_AGAIN_LATER)

    def _is_same_origin(self) -> bool:
        """Return whether `Origin` is this relay.

        A browser sends the session cookie with a WebSocket opened by any site, including one on another port.
        """
        headers = {name: value.decode("latin-1") for name, value in self.scope["headers"]}
        origin = headers.get(b"origin", "")
        return bool(origin) and (origin == settings.PUBLIC_URL or urlsplit(origin).netloc == headers.get(b"host"))

    def _load_permissions(self) -> Permissions | None:
        """Return the permissions of the session's user, or None if logged out."""
        request = HttpRequest()
        session_key = self.scope["cookies"].get(settings.SESSION_COOKIE_NAME)
        request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
        user = get_user(request)
        return Permissions.from_user(user) if isinstance(user, User) else None


websocket_application = CookieMiddleware(ConsoleConsumer.as_asgi())
