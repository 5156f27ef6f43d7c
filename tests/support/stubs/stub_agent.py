"""HTTP agents on loopback, whose responses a test configures."""

import asyncio
import time
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.background_loop import BackgroundLoop

stub_loop = BackgroundLoop("stub-loop")


class RequestBarrier:
    """Blocks an agent's requests until the test calls `release`, so that the test needs no timing assumption."""

    def __init__(self):
        self._released_event = asyncio.Event()

    def release(self):
        stub_loop.loop.call_soon_threadsafe(self._released_event.set)

    async def wait(self):
        await self._released_event.wait()


@dataclass
class ReceivedRequest:
    headers: dict
    body: bytes
    request_line: str  # the method and the raw path
    cancelled: bool = False
    received_at: float = field(default_factory=time.monotonic)


@dataclass
class StubAgent:
    """By default it echoes the request body. `handler` is an aiohttp handler that replaces the response."""

    id: str
    status: int = 200
    body: bytes | None = None
    headers: dict = field(default_factory=dict)
    delay: float = 0
    barrier: RequestBarrier | None = None  # a request waits for the barrier that was set when it arrived
    handler: object = None
    health_status: int = 200
    health_delay: float = 0
    host: str = "127.0.0.1"
    port: int = 0
    tls: object = None
    path: str = "/reach"
    route_pattern: str = ""  # an aiohttp route, to serve more paths than `path`
    calls: list = field(default_factory=list)
    probes: list = field(default_factory=list)
    in_flight_count: int = 0
    max_in_flight_count: int = 0

    @property
    def origin(self):
        return f"{'https' if self.tls else 'http'}://{self.host}:{self.port}"

    @property
    def url(self):
        return self.origin + self.path

    @property
    def health_url(self):
        return f"http://{self.host}:{self.port}/healthz"

    def start(self):
        stub_loop.run_coroutine(self._listen())
        return self

    def stop(self):
        if self._runner.server:
            stub_loop.run_coroutine(self._runner.cleanup())

    async def _listen(self):
        application = web.Application(client_max_size=2**25)
        application.router.add_get("/healthz", self._handle_probe)
        application.router.add_route("*", self.route_pattern or self.path, self._handle_call)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=1024, ssl_context=self.tls).start()
        self.port = self._runner.addresses[0][1]

    async def _handle_probe(self, request):
        self.probes.append(dict(request.headers))
        await asyncio.sleep(self.health_delay)
        return web.Response(status=self.health_status)

    async def _handle_call(self, request):
        received = ReceivedRequest(dict(request.headers), await request.read(), f"{request.method} {request.raw_path}")
        barrier = self.barrier
        self.calls.append(received)
        self.in_flight_count += 1
        self.max_in_flight_count = max(self.max_in_flight_count, self.in_flight_count)
        try:
            if barrier:
                await barrier.wait()
            await asyncio.sleep(self.delay)
            if self.handler:
                return await self.handler(request)
        except asyncio.CancelledError:
            received.cancelled = True
            raise
        finally:
            self.in_flight_count -= 1
        body = received.body if self.body is None else self.body
        return web.Response(status=self.status, body=body, headers=self.headers)


async def abort_connection(request):
    request.transport.abort()
    return web.Response()


async def respond_from_payload(request):
    """Sleep for the payload's `sleep` seconds, then echo it with its `status`."""
    payload = await request.json() or {}
    await asyncio.sleep(payload.get("sleep", 0))
    return web.json_response(payload, status=payload.get("status", 200))


def count_calls(*agents):
    return sum(len(agent.calls) for agent in agents)
