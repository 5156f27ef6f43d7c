"""`Subscription`, the object that the `subscribe` decorator returns."""

import sys
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from msgspec.structs import asdict

from agent_reach.errors import InvalidRequest
from agent_reach.lifecycle import ServiceHandle, get_open_handles
from agent_reach.messaging.consumer import SubscriptionConsumer
from agent_reach.messaging.handler_identity import identify_handler
from agent_reach.messaging.message import Message
from agent_reach.relay_client import RelayClient
from agent_reach.wire.messages import SubscriptionRequest, SubscriptionSpec


class Subscription(ServiceHandle):
    """A subscribed function. Calling it calls the original function."""

    default_close_timeout_seconds = 120
    _function: Callable[[Message], Any]

    def __init__(
        self,
        relay_client: RelayClient,
        name: str | None,
        spec: SubscriptionSpec,
        function: Callable[[Message], Any],
        concurrency: int,
    ) -> None:
        is_default_name = not name
        name = name or getattr(function, "__name__", "").strip("_")
        if not name or name == "<lambda>":
            raise InvalidRequest(
                "Cannot derive a subscription name from an anonymous function. Pass name=.", "invalid_request"
            )
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InvalidRequest(f"concurrency must be an integer >= 1, not {concurrency!r}.", "invalid_request")
        self._identity, self._topics = (relay_client.key_digest, *relay_client.urls, name), set(spec.topics)
        for other_handle in get_open_handles():
            if not isinstance(other_handle, Subscription) or other_handle._identity != self._identity:
                continue
            if other_handle._topics != self._topics:
                detail = f"Subscription {name} already has topics={sorted(other_handle._topics)}. Pass name=."
                raise InvalidRequest(detail, "invalid_request")
            if is_default_name and other_handle._function != function:
                raise InvalidRequest(
                    f"Another function in this process consumes subscription {name}, so each would receive only part "
                    "of its messages. Pass name= with a new name to receive every message.",
                    "invalid_request",
                )
        subscriber_globals = sys._getframe(2).f_globals  # frame 1 is the decorator that Client.subscribe returns
        handler_identity = identify_handler(function, subscriber_globals)
        request = SubscriptionRequest(**asdict(spec), handler=handler_identity, is_default_name=is_default_name)
        update_wrapper(self, function, updated=())
        self.name, self._function = name, function
        super().__init__(SubscriptionConsumer(relay_client, name, request, function, concurrency))

    def __call__(self, message: Message) -> Any:
        return self._function(message)
