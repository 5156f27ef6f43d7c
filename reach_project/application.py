"""The ASGI application of a relay. API paths go to the API handler, WebSockets to Channels, and pages to Django."""

import gc

from django.core.handlers.asgi import ASGIHandler
from django.urls import get_resolver

from console.live.consumer import websocket_application
from reach_common.errors import Problem
from reach_common.http.asgi import ApiResponse, Receive, Scope, Send, handle_api_request
from reach_common.http.body_limits import limit_page_bodies
from reach_common.services import SCOPE_KEY, Services
from reach_project.server.process import shorten_gil_switch_interval
from routing.lifecycle import RelayLifecycle


class RelayApplication:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._lifecycle = services.get(RelayLifecycle)
        self._page_application = limit_page_bodies(ASGIHandler())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = self.services
        if scope["type"] == "http":
            path = scope["path"]
            if path.startswith(("/api/", "/a2a/")) or path.removesuffix("/") in ("/api", "/mcp", "/metrics"):
                await handle_api_request(scope, receive, send)
            elif path.removesuffix("/") in ("/healthz", "/readyz"):
                await self._build_health_response(path).send_to_client(send)
            else:
                await self._page_application(scope, receive, send)
        elif scope["type"] == "websocket":
            await websocket_application(scope, receive, send)
        else:
            await self._handle_lifespan(receive, send)

    def _build_health_response(self, path: str) -> ApiResponse:
        """Return the response for /healthz or /readyz.

        A relay is still ready during a database outage, because it routes from its cached routing table.
        """
        if path.startswith("/readyz") and not self._lifecycle.is_ready:
            problem = Problem("unavailable", "This relay is shutting down. Use another relay.")
            return ApiResponse.from_problem(problem, "")
        return ApiResponse.from_json({"status": "ok"})

    async def _handle_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        get_resolver().check()  # imports every view now, so that the first call does not
        await self._lifecycle.start()
        _tune_interpreter()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._lifecycle.stop()
        await send({"type": "lifespan.shutdown.complete"})


def _tune_interpreter() -> None:
    gc.collect()
    gc.freeze()  # start-up objects are never freed, so collections can skip them
    gc.set_threshold(10_000)  # in-flight calls alone exceed the default, and cause collections that free nothing
    shorten_gil_switch_interval()
