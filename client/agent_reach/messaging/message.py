"""`Message`, and the adapter that passes one to a subscribed function."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from agent_reach.concurrency.sync_bridge import run_blocking
from agent_reach.handlers.handler import HandlerFunction
from agent_reach.messaging.publisher import MessageContext, PublishOperation, current_message_var
from agent_reach.relay_client import RelayClient


class Message(msgspec.Struct, dict=True):
    """A delivered message. `id`, `publisher` and `topic` together identify it, and are the same on every attempt."""

    id: str
    topic: str
    payload: Any
    key: str | None
    sequence: int | None
    hops: int
    publisher: str
    attempt: int

    def reply(self, payload: Any, topic: str | None = None) -> None:
        """Reply to this request. `topic` defaults to the message's topic with the suffix `.reply`."""
        run_blocking(self._build_reply(payload, topic).publish_message(blocking=True))

    async def areply(self, payload: Any, topic: str | None = None) -> None:
        """Async version of `reply`."""
        await self._build_reply(payload, topic).publish_message(blocking=False)

    def _build_reply(self, payload: Any, topic: str | None) -> PublishOperation:
        options = {"reply_to": self.id, "parent": self.id, "origin": _get_origin(self)}
        return PublishOperation(vars(self)["relay_client"], topic or f"{self.topic}.reply", payload, options)


def adapt_subscriber(
    function: Callable[[Message], Any], subscription_name: str, relay_client: RelayClient
) -> HandlerFunction:
    """Adapt `function` to `Handler`: convert the payload to a Message, and discard the return value."""

    def call_function(fields: Any) -> Any:
        message = msgspec.convert(fields, Message)
        vars(message)["relay_client"] = relay_client  # not a field, so that a Message can be compared and encoded
        current_message_var.set(MessageContext(message.id, _get_origin(message), subscription_name, Counter()))
        return function(message)

    async def await_and_discard(awaitable: Any) -> None:
        await awaitable

    async def run_async(fields: Any) -> None:
        await call_function(fields)

    def run_sync(fields: Any) -> Any:
        result = call_function(fields)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(f"The handler of subscription {subscription_name} must not be a generator.")
        return await_and_discard(result) if inspect.isawaitable(result) else None

    return run_async if inspect.iscoroutinefunction(function) else run_sync


def _get_origin(message: Message) -> dict[str, str]:
    return {"publisher": message.publisher, "topic": message.topic}
