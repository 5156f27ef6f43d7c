"""Translates params and results between A2A versions without blocking the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from protocols.a2a.wire import Operation, Version
from protocols.jsonrpc import MalformedResponse
from protocols.lazy_import import LazyModule
from reach_common.errors import Problem

MAX_INLINE_BYTES = 8 * 1024

_sdk_conversions = LazyModule("protocols.a2a.compat.sdk_conversions")


async def translate_params(params: dict[str, Any], operation: Operation, target_version: Version) -> dict[str, Any]:
    """Return `params` in `target_version`, or raise an `invalid_request` problem."""
    convert_params, raw_params = (await _sdk_conversions.load()).convert_params, msgspec.json.encode(params)
    try:
        translated_params: dict[str, Any] = await _run_conversion(convert_params, raw_params, operation, target_version)
    except Exception as error:  # protobuf, pydantic and base64 share no exception class
        summary = f"The params cannot be translated to the agent's version, A2A {target_version}"
        raise Problem("invalid_request", f"{summary}: {str(error)[:300]}", log_detail=f"{summary}.") from None
    return translated_params


async def translate_result(
    raw_result: Raw, operation: Operation, target_version: Version, include_history: bool
) -> Raw:
    """Return `raw_result` in `target_version`, or raise `MalformedResponse`."""
    convert_result = (await _sdk_conversions.load()).convert_result
    try:
        result = await _run_conversion(convert_result, bytes(raw_result), operation, target_version, include_history)
        return Raw(msgspec.json.encode(result))
    except Exception as error:
        raise MalformedResponse(f"not translatable to A2A {target_version} ({type(error).__name__})") from None


async def _run_conversion(convert: Callable[..., Any], raw_json: bytes, *arguments: object) -> Any:
    """Call `convert`, in a thread if `raw_json` exceeds `MAX_INLINE_BYTES`."""
    if len(raw_json) <= MAX_INLINE_BYTES:
        return convert(raw_json, *arguments)
    return await asyncio.to_thread(convert, raw_json, *arguments)
