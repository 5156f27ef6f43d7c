"""Executes one outbound call: in-process if a local handler is eligible, and otherwise through a relay."""

import os
import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Literal, TypedDict
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from agent_reach import call_context, errors
from agent_reach.concurrency.sync_bridge import run_callback
from agent_reach.errors import ReachError, ReachTimeout
from agent_reach.local_dispatch.call import InProcessCallRunner
from agent_reach.local_dispatch.dispatcher import local_dispatcher
from agent_reach.relay_client import RelayClient, RelayRequest
from agent_reach.wire.json_validation import encode_within_limits
from agent_reach.wire.types import MAX_DEADLINE_MS, ReachRequest

_encode_json, _decode_json = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class CallOptions(TypedDict, total=False):
    """The optional fields of `POST /api/reach`, its `Idempotency-Key` header, and the `on_timeout` fallback."""

    timeout_ms: int | None
    schema_version: str | None
    strategy: Literal["priority", "fastest"]
    channels: list[str] | None
    priority: Literal["high", "normal", "low"]
    idempotent: bool | None
    session: str | None
    prefer: dict[str, Any] | None
    require: dict[str, Any] | None
    idempotency_key: str | None
    on_timeout: Callable[[ReachTimeout], Any] | None


class ToolOptions(TypedDict, total=False):
    """Options of a tool call. With `explain=True`, it returns `{"result": …, "fields": …}`, where `fields` describes
    each field of the result.
    """

    timeout_ms: int | None
    priority: Literal["high", "normal", "low"]
    idempotent: bool | None
    idempotency_key: str | None
    on_timeout: Callable[[ReachTimeout], Any] | None
    explain: bool


class OutboundCall:
    """One call to a capability or tool. See `concurrency.sync_bridge` for the `blocking` parameter."""

    __slots__ = (
        "_body_fields",
        "_idempotency_key",
        "_local_runner",
        "_on_timeout",
        "_parent_call",
        "_path",
        "_relay_client",
    )

    def __init__(
        self, relay_client: RelayClient, name: str, payload: Any, options: dict[str, Any], *, is_tool: bool = False
    ) -> None:
        self._relay_client, self._parent_call = relay_client, call_context.current_call_var.get()
        self._on_timeout, self._idempotency_key = options.pop("on_timeout", None), options.pop("idempotency_key", None)
        raw_payload = msgspec.Raw(encode_payload(payload))
        self._local_runner = None
        if is_tool:
            self._path = f"/api/tools/{quote(name, safe='')}/call"
            self._body_fields = {"arguments": raw_payload, **options}
            return
        self._path = "/api/reach"
        self._body_fields = fields = {"capability": name, "payload": raw_payload, **options}
        if self._idempotency_key is None and name in local_dispatcher.endpoints_by_capability:
            try:
                request = msgspec.convert(fields, ReachRequest) if options else ReachRequest(name, raw_payload)
            except msgspec.ValidationError:
                return  # the relay reports the validation error
            self._local_runner = InProcessCallRunner(request, relay_client, self._parent_call)

    def ensure_trace_id(self) -> str:
        """Return the call's trace ID, generating one if this process has local handlers.

        A sync call that blocks an event loop needs the ID, so that its nested calls are not scheduled on that loop.
        """
        if local_dispatcher.endpoints_by_capability and not (self._parent_call and self._parent_call.trace_id):
            random_hex = os.urandom(24).hex()
            self._parent_call = replace(
                self._parent_call or call_context.Call.from_headers({}), trace_id=random_hex[:32], span=random_hex[32:]
            )
            if self._local_runner:
                self._local_runner.parent = self._parent_call
        return self._parent_call.trace_id if self._parent_call else ""

    async def get_result(self, *, blocking: bool) -> Any:
        try:
            self._check_deadline()
            if (
                self._local_runner
                and (result_json := await self._local_runner.get_result(blocking=blocking)) is not None
            ):
                return _decode_json(result_json)
            response = await self._relay_client.request_json(self._build_relay_request(), blocking=blocking)
            if "fields" in response:
                return {"result": response["result"], "fields": response["fields"]}
            return response["result"]
        except ReachError as error:
            return await self._handle_error(error, blocking=blocking)

    async def stream_events(self, *, blocking: bool) -> AsyncGenerator[Any]:
        try:
            self._check_deadline()
            if self._local_runner:
                async with aclosing(self._local_runner.stream_events(blocking=blocking)) as events:
                    async for event_json in events:
                        if event_json is None:
                            break
                        yield _decode_json(event_json)
                    else:
                        return
            relay_events = self._relay_client.stream_events(self._build_relay_request(), blocking=blocking)
            async with aclosing(relay_events):
                async for data in relay_events:
                    yield _decode_event_data(data)
        except ReachError as error:
            yield await self._handle_error(error, blocking=blocking)

    def _check_deadline(self) -> None:
        if self._parent_call and self._parent_call.deadline and self._parent_call.deadline <= time.monotonic():
            raise errors.build_error("timeout", "The deadline inherited from the parent call has expired.")

    def _build_relay_request(self) -> RelayRequest:
        parent, fields = self._parent_call, self._body_fields
        headers = self._local_runner.build_relay_headers() if self._local_runner else None
        if headers is None:
            headers = parent.build_propagation_headers() if parent else {}
        if (idempotency_key := self._idempotency_key) is not None:
            if not re.fullmatch("[ -~]{1,255}", idempotency_key := str(idempotency_key)):
                raise errors.build_error(
                    "invalid_request", "idempotency_key must be 1 to 255 printable ASCII characters."
                )
            headers["Idempotency-Key"] = idempotency_key
        try:
            body = _encode_json(fields)
        except (TypeError, ValueError) as error:
            raise errors.build_error("invalid_request", f"A call option is not JSON serializable: {error}") from None
        timeouts_ms = MAX_DEADLINE_MS, fields.get("timeout_ms"), int(headers.get("Reach-Timeout-Ms", 0))
        timeout_ms = min(value for value in timeouts_ms if isinstance(value, int) and value > 0)
        is_idempotent = fields.get("idempotent") is True
        return RelayRequest("POST", self._path, body, timeout_ms / 1000, headers, is_idempotent)

    async def _handle_error(self, error: ReachError, *, blocking: bool) -> Any:
        """Return the result of `on_timeout` if it applies to `error`, and otherwise raise.

        If an in-process attempt failed and the relay then delivered nothing, raise the in-process failure.
        """
        if self._local_runner and self._local_runner.failure and error.delivered == "no":
            raise self._local_runner.failure from self._local_runner.failure.__cause__
        if not (self._on_timeout and isinstance(error, ReachTimeout)):
            raise error
        return await run_callback(self._on_timeout, error, blocking=blocking)


def encode_payload(value: Any) -> bytes:
    """Encode `value` as JSON. Raise InvalidRequest if the relay would not accept it."""
    try:
        return encode_within_limits(value)
    except (ValueError, OverflowError) as error:
        code = "too_large" if isinstance(error, OverflowError) else "invalid_request"
        raise errors.build_error(code, f"The payload {error}.") from None


def _decode_event_data(data: bytes) -> Any:
    """Decode `data` as JSON, or else as text. Third-party servers send non-JSON events such as `[DONE]`."""
    try:
        return _decode_json(data)
    except ValueError:
        return data.decode(errors="replace")
