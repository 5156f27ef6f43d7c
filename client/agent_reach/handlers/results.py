"""Converts the return value of a handler function to an encoded result, or to the events of a stream."""

import inspect
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any

import msgspec
from msgspec.structs import replace

from agent_reach.call_context import current_call_var
from agent_reach.concurrency.sync_bridge import BoundedStream
from agent_reach.wire.json_validation import encode_within_limits
from agent_reach.wire.types import MAX_BODY_BYTES

JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})  # skips the slower isinstance checks


class InvalidResultError(Exception):
    """A handler's result cannot be encoded, exceeds a limit, or violates the result schema."""


def encode_result(value: Any) -> bytes:
    try:
        return encode_within_limits(value)
    except (ValueError, OverflowError) as error:
        raise InvalidResultError(f"result {error}") from None


async def consume_result(result: Any, event_stream: BoundedStream | None, *, blocking: bool) -> bytes | None:
    """Await or iterate `result`, and encode it.

    With `event_stream`, write each item of a generator, or any other result, as one event. Without it, return the
    encoded result, which for a generator is the list of its items.
    """
    if inspect.isawaitable(result):
        result = await result
    if type(result) in JSON_TYPES or not isinstance(result, Generator | AsyncGenerator):
        if not event_stream:
            return encode_result(result)
        await event_stream.write_event(encode_result(result), blocking=blocking)
        return None
    async with aclosing(result if isinstance(result, AsyncGenerator) else _to_async_generator(result)) as items:
        if not event_stream:
            return await _encode_as_list(items)
        await _write_events(items, event_stream, blocking=blocking)
        return None


async def _encode_as_list(items: AsyncGenerator[Any]) -> bytes:
    encoded_items, total_bytes = [], 0
    async for item in items:
        item_json = encode_result(item)
        encoded_items.append(msgspec.Raw(item_json))
        total_bytes += len(item_json)
        if total_bytes > MAX_BODY_BYTES:  # the generator may be endless; `encode_result` reports the size
            break
    return encode_result(encoded_items)


async def _write_events(items: AsyncGenerator[Any], event_stream: BoundedStream, *, blocking: bool) -> None:
    call = current_call_var.get()
    idle_timeout_seconds = call.deadline - time.monotonic() if call and call.deadline else None
    async for item in items:
        await event_stream.write_event(encode_result(item), blocking=blocking)
        if call and idle_timeout_seconds:  # each event renews the deadline that nested calls inherit
            current_call_var.set(replace(call, deadline=time.monotonic() + idle_timeout_seconds))


async def _to_async_generator(items: Generator[Any]) -> AsyncGenerator[Any]:
    with closing(items):
        for item in items:
            yield item
