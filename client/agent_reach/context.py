"""Client for contexts: conversations that the relay stores, and returns as windows that fit a token budget."""

import os
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import quote

from msgspec import Struct

from agent_reach import call_context
from agent_reach.client import MAX_PAGE_SIZE, REQUEST_TIMEOUT_SECONDS, get_relay_client
from agent_reach.concurrency.sync_bridge import run_blocking
from agent_reach.errors import InvalidRequest
from agent_reach.outbound_call import encode_payload
from agent_reach.pagination import iterate_rows
from agent_reach.relay_client import RelayRequest, estimate_upload_seconds

JsonObject = dict[str, Any]
WindowFormat = Literal["openai", "anthropic"]


class Window(Struct, frozen=True):
    """A view of a context that fits a token budget.

    `messages`, and `system` in the Anthropic format, are ready to send to a model. `kept`, `shortened`, `summarized`
    and `trimmed` count messages of the history.
    """

    messages: list[JsonObject]
    tokens: int
    kept: int
    shortened: int
    summarized: int
    trimmed: int
    summarizer: str
    system: str | None = None
    warnings: list[str] = []


class Context:
    """A stored conversation, created by the first `append` or `lock`. Safe to share between threads and tasks.

    `id` is scoped to an API key name. `owner` selects the context shared by that name, even if the caller has a context
    with the same `id`.
    """

    def __init__(
        self, id: str, *, owner: str | None = None, relay_url: str | None = None, key: str | None = None
    ) -> None:
        self.id, self.owner = id, owner
        self._path = f"/api/contexts/{_quote_path_segment(id)}"
        self._relay_client = get_relay_client(relay_url, key)

    def append(self, *messages: Any) -> int:
        """Append `messages` and return the position of the first. Each is an OpenAI chat dict or SDK message."""
        return int(self._send_blocking(self._build_append_request(messages))["first"])

    async def aappend(self, *messages: Any) -> int:
        """Async version of `append`."""
        response = await self._send_async(self._build_append_request(messages))
        return int(response["first"])

    def lock(self, name: str, value: Any, *, if_version: int | None = None) -> int:
        """Set the key state entry `name`, which every window includes, and return its new version.

        With `if_version`, the write succeeds only at that version; 0 means that the entry must not exist.
        """
        return int(self._send_blocking(self._build_lock_request(name, value, if_version))["version"])

    async def alock(self, name: str, value: Any, *, if_version: int | None = None) -> int:
        """Async version of `lock`."""
        response = await self._send_async(self._build_lock_request(name, value, if_version))
        return int(response["version"])

    def window(self, max_tokens: int, *, format: WindowFormat = "openai", wait_ms: int = 0) -> Window:
        """Return a window of at most `max_tokens`. Wait up to `wait_ms` for a summary that is in progress."""
        window: Window = self._send_blocking(self._build_window_request(max_tokens, format, wait_ms), Window)
        return window

    async def awindow(self, max_tokens: int, *, format: WindowFormat = "openai", wait_ms: int = 0) -> Window:
        """Async version of `window`."""
        window: Window = await self._send_async(self._build_window_request(max_tokens, format, wait_ms), Window)
        return window

    def state(self) -> dict[str, JsonObject]:
        """Return the key state entries by name, each with its `value` and `version`."""
        return {entry["key"]: entry for entry in self._send_blocking(self._build_request("GET", "/state"))["results"]}

    def unlock(self, name: str) -> None:
        """Delete the key state entry `name`."""
        self._send_blocking(self._build_request("DELETE", f"/state/{_quote_path_segment(name)}"))

    def history(self) -> Iterator[JsonObject]:
        """Yield the full history, oldest first: each `message` with its `position`, `author` and `tokens`."""

        def fetch_page(offset: int) -> Any:
            return self._send_blocking(self._build_request("GET", f"/messages?limit={MAX_PAGE_SIZE}&offset={offset}"))

        return iterate_rows(fetch_page)

    def set_rules(self, *, keep: list[JsonObject] | None = None, drop_first: list[JsonObject] | None = None) -> None:
        """Replace the rules for what a window keeps and drops first. A rule matches a `role`, `kind` or `tag`."""
        self._send_blocking(self._build_request("PUT", "/rules", {"keep": keep or [], "drop_first": drop_first or []}))

    def share(self, *key_names: str) -> None:
        """Replace the API key names that the context is shared with. Each needs the `context_owners` grant."""
        self._send_blocking(self._build_request("PUT", "/sharing", {"keys": key_names}))

    def delete(self) -> None:
        self._send_blocking(self._build_request("DELETE", ""))

    def _build_append_request(self, messages: tuple[Any, ...]) -> RelayRequest:
        if len(messages) == 1 and isinstance(messages[0], list):
            messages = tuple(messages[0])
        request = self._build_request("POST", "/messages", {"messages": list(map(_to_json_value, messages))})
        headers = {**request.headers, "Idempotency-Key": os.urandom(16).hex()}
        return request._replace(headers=headers, is_idempotent=True)

    def _build_lock_request(self, name: str, value: Any, if_version: int | None) -> RelayRequest:
        return self._build_request(
            "PUT", f"/state/{_quote_path_segment(name)}", {"value": value, "if_version": if_version}
        )

    def _build_window_request(self, max_tokens: int, format: WindowFormat, wait_ms: int) -> RelayRequest:
        request = self._build_request(
            "POST", "/window", {"max_tokens": max_tokens, "format": format, "wait_ms": wait_ms}
        )
        return request._replace(timeout_seconds=REQUEST_TIMEOUT_SECONDS + wait_ms / 1000, is_idempotent=True)

    def _build_request(self, method: str, path: str, body: JsonObject | None = None) -> RelayRequest:
        call = call_context.current_call_var.get()
        if self.owner is not None:
            path += f"{'&' if '?' in path else '?'}owner={_quote_path_segment(self.owner)}"
        body_json = encode_payload(body) if body else b""
        timeout_seconds = REQUEST_TIMEOUT_SECONDS + estimate_upload_seconds(body_json)
        headers = call.build_propagation_headers() if call else {}
        return RelayRequest(
            method, self._path + path, body_json, timeout_seconds, headers, is_idempotent=method == "GET"
        )

    def _send_blocking(self, request: RelayRequest, response_type: Any = Any) -> Any:
        return run_blocking(self._relay_client.request_json(request, response_type, blocking=True))

    async def _send_async(self, request: RelayRequest, response_type: Any = Any) -> Any:
        return await self._relay_client.request_json(request, response_type, blocking=False)


def _to_json_value(value: Any) -> Any:
    """Convert an SDK message, or a dict that contains SDK tool calls, to plain JSON values."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, dict) and isinstance(tool_calls := value.get("tool_calls"), list):
        return value | {"tool_calls": list(map(_to_json_value, tool_calls))}
    return value


def _quote_path_segment(name: str) -> str:
    """URL-quote `name`. The relay validates names, but an empty one or one with a slash would change the route."""
    if not name or "/" in name:
        detail = f"Invalid name {name!r}: expected letters, digits and . _ : @ -"
        raise InvalidRequest(detail, "invalid_request")
    return quote(name, safe="", errors="replace")
