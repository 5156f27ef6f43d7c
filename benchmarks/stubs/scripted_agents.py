"""`python -m benchmarks.stubs.scripted_agents PORT...`: agents whose latency and failures are set by the payload.

A payload is {"id", "seconds", "faulty"}. On a port given as PORT:FAULT, that fault is injected into calls with `faulty`
set. Health checks always pass. GET /runs lists the ids of the calls received.
"""

import asyncio
import sys
from random import Random

import uvloop
from aiohttp import web

from benchmarks.support.fault_model import apply_fault


def create_application(fault: str, received_ids: list[str]) -> web.Application:
    random = Random(1)

    async def handle_call(request: web.Request) -> web.StreamResponse:
        payload = await request.json()
        received_ids.append(payload["id"])
        seconds, succeeds = apply_fault(fault if payload.get("faulty") else None, payload["seconds"], random)
        if "text/event-stream" in request.headers.get("Accept", ""):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            await response.write(b"data: 1\n\n")
            await asyncio.sleep(seconds)
            return response
        await asyncio.sleep(seconds)
        return web.json_response({}, status=200 if succeeds else 500)

    async def handle_health_check(request: web.Request) -> web.Response:
        return web.Response()

    async def list_received_ids(request: web.Request) -> web.Response:
        return web.json_response(received_ids)

    app = web.Application()
    app.add_routes(
        [web.post("/reach", handle_call), web.get("/healthz", handle_health_check), web.get("/runs", list_received_ids)]
    )
    return app


async def run_servers(addresses: list[str]) -> None:
    received_ids: list[str] = []
    for address in addresses:
        port, _, fault = address.partition(":")
        runner = web.AppRunner(create_application(fault, received_ids), access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", int(port), backlog=8192).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(run_servers(sys.argv[1:]))
