"""Handler functions of each kind that the client library serves, and helpers to register and call them."""

import asyncio
import threading

from agent_reach import AgentEndpoint, Client, ReachError, Reject
from tests.support.environment import make_unique_name

WAIT_TIMEOUT_SECONDS = 30


def create_client(api, **default_options):
    """Return a library client with the URL and API key of the ApiClient `api`."""
    return Client(api.url, api.api_key, **default_options)


def register_handler(api, capability, handler, channels=("http",), *, advertise_host=None, port=0, **endpoint_fields):
    """Serve `handler` with the API key of `api`, and return the handle once it is ready."""
    endpoint = AgentEndpoint(make_unique_name("agent"), [capability], supported_channels=channels, **endpoint_fields)
    return create_client(api).register(endpoint, handler=handler, advertise_host=advertise_host, port=port).wait_ready()


def get_outcome_code(client, capability, payload=None, **options):
    """Make a call, and return "ok" or the code of its error."""
    try:
        client.reach(capability, payload, **options)
    except ReachError as error:
        return error.code
    return "ok"


def reach_async(client, *args, **options):
    """Run `Client.areach` on a new event loop. It has the signature of `Client.reach`, for parametrized tests."""
    return asyncio.run(client.areach(*args, **options))


def echo_or_fail(payload):
    """Fail in the way that `payload` names, or else return it."""
    if payload == "reject":
        raise Reject({"reason": "unsupported payload"})
    if payload == "fail":
        raise KeyError("a secret")
    if payload == "exit":
        raise SystemExit
    return object() if payload == "invalid result" else payload


async def echo_or_fail_async(payload):
    await asyncio.sleep(0)
    return echo_or_fail(payload)


def echo_items(payloads):
    yield from map(echo_or_fail, payloads)


async def echo_items_async(payloads):
    for payload in payloads:
        yield await echo_or_fail_async(payload)


class AsyncCallableHandler:
    async def __call__(self, payload):
        return echo_or_fail(payload)


class BlockingHandler:
    """Echoes its payload once `released` is set."""

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def __call__(self, payload):
        self.started.set()
        self.released.wait(3 * WAIT_TIMEOUT_SECONDS)
        return payload


UNARY_HANDLERS = {
    "sync": echo_or_fail,
    "async": echo_or_fail_async,
    "lambda": lambda payload: echo_or_fail_async(payload),
    "callable object": AsyncCallableHandler(),
}
STREAMING_HANDLERS = {
    "generator": echo_items,
    "async generator": echo_items_async,
    "lambda": lambda payloads: echo_items_async(payloads),
}
