"""`Client`: the public API with an explicit relay URL, API key and default call options."""

import os
from collections.abc import AsyncGenerator, Callable, Generator
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlencode

import msgspec

from agent_reach.concurrency.sync_bridge import run_blocking
from agent_reach.handlers.handler import HandlerFunction
from agent_reach.messaging.message import Message
from agent_reach.messaging.publisher import MessageOptions, PublishOperation, RequestOptions
from agent_reach.messaging.subscription import Subscription
from agent_reach.outbound_call import CallOptions, OutboundCall, ToolOptions
from agent_reach.pagination import iterate_rows
from agent_reach.provider.channels import BindAddress
from agent_reach.provider.handle import Handle
from agent_reach.relay_client import DEFAULT_URL, RelayClient, RelayRequest, estimate_upload_seconds
from agent_reach.wire.messages import SubscriptionSpec
from agent_reach.wire.types import AgentEndpoint

REQUEST_TIMEOUT_SECONDS = 30
MAX_PAGE_SIZE = 1000

ToolFormat = Literal["reach", "openai", "anthropic"]


class Client:
    """A relay client that is safe to share between threads and event loops, and across a fork. It needs no closing.

    `relay_url` is one URL or a comma-separated list. `key` is the API key. `defaults` are options for every call.
    """

    def __init__(self, relay_url: str | None = None, key: str | None = None, **defaults: Unpack[CallOptions]) -> None:
        self._relay_client = get_relay_client(relay_url, key)
        self._default_options = defaults

    def reach(self, capability: str, payload: Any, **options: Unpack[CallOptions]) -> Any:
        """Send `payload` to a healthy provider of `capability`, and return its result. Raise ReachError on failure."""
        call = OutboundCall(self._relay_client, capability, payload, {**self._default_options, **options})
        return run_blocking(call.get_result(blocking=True), call.ensure_trace_id)

    async def areach(self, capability: str, payload: Any, **options: Unpack[CallOptions]) -> Any:
        """Async version of `reach`."""
        call = OutboundCall(self._relay_client, capability, payload, {**self._default_options, **options})
        return await call.get_result(blocking=False)

    def stream(self, capability: str, payload: Any, **options: Unpack[CallOptions]) -> Generator[Any]:
        """Yield the provider's events as they arrive. Closing the generator cancels the call."""
        return _iterate_blocking(self._build_stream_call(capability, payload, options))

    def astream(self, capability: str, payload: Any, **options: Unpack[CallOptions]) -> AsyncGenerator[Any]:
        """Async version of `stream`."""
        return self._build_stream_call(capability, payload, options).stream_events(blocking=False)

    def call_tool(self, name: str, arguments: Any, **options: Unpack[ToolOptions]) -> Any:
        """Call the tool `name` and return its result.

        The message of a ReachError is written to be passed back to the model that chose `arguments`.
        """
        call = self._build_tool_call(name, arguments, options)
        return run_blocking(call.get_result(blocking=True), call.ensure_trace_id)

    async def acall_tool(self, name: str, arguments: Any, **options: Unpack[ToolOptions]) -> Any:
        """Async version of `call_tool`."""
        return await self._build_tool_call(name, arguments, options).get_result(blocking=False)

    def list_tools(
        self, q: str = "", *, format: ToolFormat = "reach", limit: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the tools that the API key may use. With the search query `q`, return matches by relevance."""

        def fetch_page(offset: int) -> Any:
            page_size = MAX_PAGE_SIZE if limit is None else min(MAX_PAGE_SIZE, limit - offset)
            query = {"q": q, "format": format, "offset": offset, "limit": page_size}
            return self.api("GET", f"/api/tools?{urlencode(query, quote_via=quote)}")

        return list(islice(iterate_rows(fetch_page), None if limit is None else max(limit, 0)))

    def publish(self, topic: str, payload: Any, **options: Unpack[MessageOptions]) -> str:
        """Publish a message to `topic`, and return its ID once the relay has committed it."""
        operation = PublishOperation(self._relay_client, topic, payload, {**options})
        return run_blocking(operation.publish_message(blocking=True))

    async def apublish(self, topic: str, payload: Any, **options: Unpack[MessageOptions]) -> str:
        """Async version of `publish`."""
        operation = PublishOperation(self._relay_client, topic, payload, {**options})
        return await operation.publish_message(blocking=False)

    def request(self, topic: str, payload: Any, **options: Unpack[RequestOptions]) -> Any:
        """Publish a message to `topic`, and return the payload of the first reply."""
        operation = PublishOperation(self._relay_client, topic, payload, {**options})
        return run_blocking(operation.request_reply(blocking=True))

    async def arequest(self, topic: str, payload: Any, **options: Unpack[RequestOptions]) -> Any:
        """Async version of `request`."""
        operation = PublishOperation(self._relay_client, topic, payload, {**options})
        return await operation.request_reply(blocking=False)

    def subscribe(
        self, *topics: str, name: str | None = None, concurrency: int = 1, **settings: float
    ) -> Callable[[Callable[[Message], Any]], Subscription]:
        """Return a decorator that subscribes a function to `topics`.

        `settings` accepts `lease_seconds`, `max_attempts` and `gap_seconds`.
        """
        spec = SubscriptionSpec(list(topics), **settings)  # type: ignore[arg-type]
        return lambda function: Subscription(self._relay_client, name, spec, function, concurrency)

    def register(
        self,
        endpoint: AgentEndpoint,
        *,
        handler: HandlerFunction | None = None,
        advertise_host: str | None = None,
        port: int = 0,
    ) -> Handle:
        """Register `endpoint` in the background and keep it registered. If `handler` is given, also serve it.

        `advertise_host` is the host name at which the relay reaches this process, if it cannot be detected.
        """
        address = BindAddress(advertise_host or os.environ.get("AGENT_REACH_ADVERTISE_HOST"), port)
        return Handle(endpoint, handler, address, self._relay_client)

    def api(self, method: str, path: str, body: Any = None) -> Any:
        """Send a request to any relay API route, such as `GET /api/endpoints`, and return the decoded JSON."""
        body_json = b"" if body is None else msgspec.json.encode(body)
        timeout_seconds = REQUEST_TIMEOUT_SECONDS + estimate_upload_seconds(body_json)
        request = RelayRequest(
            quote(method), quote(path, "/%?&=@:"), body_json, timeout_seconds, is_idempotent=method == "GET"
        )
        return run_blocking(self._relay_client.request_json(request, blocking=True))

    def _build_tool_call(self, name: str, arguments: Any, options: ToolOptions) -> OutboundCall:
        defaults = {key: value for key, value in self._default_options.items() if key in ToolOptions.__optional_keys__}
        return OutboundCall(self._relay_client, name, arguments, {**defaults, **options}, is_tool=True)

    def _build_stream_call(self, capability: str, payload: Any, options: CallOptions) -> OutboundCall:
        return OutboundCall(
            self._relay_client, capability, payload, {**self._default_options, **options, "stream": True}
        )


def get_relay_client(relay_url: str | None, api_key: str | None) -> RelayClient:
    """Return the shared RelayClient for `relay_url` and `api_key`, which default to the environment's."""
    relay_urls = relay_url or os.environ.get("AGENT_REACH_URL") or DEFAULT_URL
    return _get_cached_relay_client(relay_urls, api_key or os.environ.get("AGENT_REACH_KEY", ""))


_get_cached_relay_client = lru_cache(maxsize=256)(RelayClient)  # so that the failover order persists between calls


def _iterate_blocking(call: OutboundCall) -> Generator[Any]:
    events = call.stream_events(blocking=True)
    try:
        while True:
            yield run_blocking(events.__anext__(), call.ensure_trace_id)
    except StopAsyncIteration:
        return
    finally:
        run_blocking(events.aclose())
