"""The methods of `Client` as module-level functions. The relay URL and API key default to the environment's.

The messaging functions take the API key as `api_key`, because their `key` option is the ordering key.
"""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Unpack

from agent_reach.client import Client, ToolFormat
from agent_reach.handlers.handler import HandlerFunction
from agent_reach.messaging.message import Message
from agent_reach.messaging.publisher import MessageOptions, RequestOptions
from agent_reach.messaging.subscription import Subscription
from agent_reach.outbound_call import CallOptions, ToolOptions
from agent_reach.provider.handle import Handle
from agent_reach.wire.types import AgentEndpoint


def reach(
    capability: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    key: str | None = None,
    **options: Unpack[CallOptions],
) -> Any:
    """Send `payload` to a healthy provider of `capability`, and return its result. Raise ReachError on failure."""
    return Client(relay_url, key).reach(capability, payload, **options)


async def areach(
    capability: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    key: str | None = None,
    **options: Unpack[CallOptions],
) -> Any:
    """Async version of `reach`."""
    return await Client(relay_url, key).areach(capability, payload, **options)


def stream(
    capability: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    key: str | None = None,
    **options: Unpack[CallOptions],
) -> Generator[Any]:
    """Yield the provider's events as they arrive. Closing the generator cancels the call."""
    return Client(relay_url, key).stream(capability, payload, **options)


def astream(
    capability: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    key: str | None = None,
    **options: Unpack[CallOptions],
) -> AsyncGenerator[Any]:
    """Async version of `stream`."""
    return Client(relay_url, key).astream(capability, payload, **options)


def call_tool(
    name: str, arguments: Any, *, relay_url: str | None = None, key: str | None = None, **options: Unpack[ToolOptions]
) -> Any:
    """Call the tool `name` and return its result.

    The message of a ReachError is written to be passed back to the model that chose `arguments`.
    """
    return Client(relay_url, key).call_tool(name, arguments, **options)


async def acall_tool(
    name: str, arguments: Any, *, relay_url: str | None = None, key: str | None = None, **options: Unpack[ToolOptions]
) -> Any:
    """Async version of `call_tool`."""
    return await Client(relay_url, key).acall_tool(name, arguments, **options)


def list_tools(
    q: str = "",
    *,
    format: ToolFormat = "reach",
    limit: int | None = None,
    relay_url: str | None = None,
    key: str | None = None,
) -> list[dict[str, Any]]:
    """Return the tools that the API key may use. With the search query `q`, return matches by relevance."""
    return Client(relay_url, key).list_tools(q, format=format, limit=limit)


def register(
    endpoint: AgentEndpoint,
    *,
    handler: HandlerFunction | None = None,
    advertise_host: str | None = None,
    port: int = 0,
    relay_url: str | None = None,
    key: str | None = None,
) -> Handle:
    """Register `endpoint` in the background and keep it registered. If `handler` is given, also serve it."""
    return Client(relay_url, key).register(endpoint, handler=handler, advertise_host=advertise_host, port=port)


def publish(
    topic: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    api_key: str | None = None,
    **options: Unpack[MessageOptions],
) -> str:
    """Publish a message to `topic`, and return its ID once the relay has committed it."""
    return Client(relay_url, api_key).publish(topic, payload, **options)


async def apublish(
    topic: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    api_key: str | None = None,
    **options: Unpack[MessageOptions],
) -> str:
    """Async version of `publish`."""
    return await Client(relay_url, api_key).apublish(topic, payload, **options)


def request(
    topic: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    api_key: str | None = None,
    **options: Unpack[RequestOptions],
) -> Any:
    """Publish a message to `topic`, and return the payload of the first reply."""
    return Client(relay_url, api_key).request(topic, payload, **options)


async def arequest(
    topic: str,
    payload: Any,
    *,
    relay_url: str | None = None,
    api_key: str | None = None,
    **options: Unpack[RequestOptions],
) -> Any:
    """Async version of `request`."""
    return await Client(relay_url, api_key).arequest(topic, payload, **options)


def subscribe(
    *topics: str,
    name: str | None = None,
    concurrency: int = 1,
    relay_url: str | None = None,
    api_key: str | None = None,
    **settings: float,
) -> Callable[[Callable[[Message], Any]], Subscription]:
    """Return a decorator that subscribes a function to `topics`.

    `settings` accepts `lease_seconds`, `max_attempts` and `gap_seconds`.
    """
    return Client(relay_url, api_key).subscribe(*topics, name=name, concurrency=concurrency, **settings)
