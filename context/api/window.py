"""API view that builds a window, and optionally waits for a summary."""

import asyncio
import time
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple

from django.utils import timezone
from msgspec import Meta, Struct
from rest_framework.request import Request

from agent_reach.wire.types import StrictStruct
from context import access
from context.access import ContextRef
from context.api.base import OwnerQuery, TracedView, parse_context_ref, read_executor
from context.formats import anthropic
from context.models import Context
from context.summarization import summary_store
from context.summarization.policy import should_request_summary
from context.summarization.worker import Summarizer
from context.window.builder import Window
from reach_common.http.asgi import ApiResponse
from reach_common.services import Inject
from registry.auth.key_cache import Caller
from registry.config import ContextConfig
from routing.call import Call
from routing.lifecycle import RelayLifecycle

MAX_WINDOW_TOKENS = 2_000_000
USED_AT_UPDATE_INTERVAL = timedelta(hours=1)
POLL_INTERVAL_SECONDS = 0.2

SummarizerStatus = Literal["off", "idle", "working", "failing"]

WARNINGS_BY_STATUS: dict[SummarizerStatus, str] = {
    "off": "No summarizer is configured in context.summarizer.",
    "idle": "A summary would not help at this max_tokens.",
    "working": "A summary is being generated.",
    "failing": "The summarizer is failing:",
}


class WindowRequest(StrictStruct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_WINDOW_TOKENS)]
    format: Literal["openai", "anthropic"] = "openai"
    wait_ms: Annotated[int, Meta(ge=0, le=600_000, description="How long to wait for a pending summary")] = 0


class WindowResponse(Struct, omit_defaults=True):
    """A window. `kept`, `shortened`, `summarized` and `trimmed` count the messages of the history that are included in
    full, truncated, covered by the summary, and omitted.
    """

    messages: list[Any]
    tokens: int
    kept: int
    shortened: int
    summarized: int
    trimmed: int
    summarizer: SummarizerStatus
    system: str | None = None
    warnings: list[str] | None = None


class WindowResult(NamedTuple):
    window: Window
    is_summary_due: bool
    summarizer_status: SummarizerStatus
    response: ApiResponse


class ContextWindowView(TracedView):
    summarizer = Inject(Summarizer)
    lifecycle = Inject(RelayLifecycle)

    async def post(
        self, request: Request, name: str, query: OwnerQuery, body: WindowRequest
    ) -> WindowResponse | ApiResponse:
        """Get the highest-priority messages of the context that fit `max_tokens`, ready to send to a model."""
        with self.trace_operation("window", name, body) as call:
            result = await self._poll_for_window(parse_context_ref(name, query), body, call)
            window = result.window
            call.logged_warnings.append(
                f"{window.token_count:,} of {body.max_tokens:,} tokens, {window.trimmed_count:,} trimmed."
            )
        return result.response

    async def _poll_for_window(self, ref: ContextRef, window_request: WindowRequest, call: Call) -> WindowResult:
        """Build the window, and rebuild it while a summary that it needs is pending, for up to `wait_ms`."""
        deadline = time.monotonic() + window_request.wait_ms / 1000
        initial_failure_count = None  # when this request first asked for a summary
        while True:
            caller = self.api_key_cache.get_by_id(self.caller.key_id) or self.caller  # grants can change in the wait
            config = self.table.settings.context
            result = await read_executor.run_with_timeout(build_window_result, ref, caller, window_request, config)
            window, status = result.window, result.summarizer_status
            failure_count = window.context.summary_failure_count
            if result.is_summary_due:
                self.summarizer.request_summary(window.context.pk, window.available_tokens, call)
                if initial_failure_count is None:
                    initial_failure_count = failure_count
            is_retrying = status == "failing" and failure_count == initial_failure_count
            is_summary_pending = window.has_omissions and (status == "working" or is_retrying)
            remaining_seconds = deadline - time.monotonic()
            if not is_summary_pending or remaining_seconds <= 0 or self.lifecycle.shutdown_event.is_set():
                return result
            await asyncio.sleep(min(remaining_seconds, POLL_INTERVAL_SECONDS))


def build_window_result(
    ref: ContextRef, caller: Caller, window_request: WindowRequest, config: ContextConfig
) -> WindowResult:
    """Build the window and encode its response. Encoding a large response would block the event loop."""
    context = access.get_context(ref, caller)
    window = Window(context, window_request.max_tokens)
    _record_window_usage(window)
    is_summary_due = should_request_summary(context, window.available_tokens, config)
    status = _get_summarizer_status(window, is_summary_due) if config.summarizer else "off"
    response = WindowResponse(
        messages=window.messages,
        tokens=window.token_count,
        kept=len(window.full_positions),
        shortened=len(window.truncated_positions),
        summarized=window.summarized_count,
        trimmed=window.trimmed_count,
        summarizer=status,
    )
    if window_request.format == "anthropic":
        response.system, response.messages = anthropic.convert_window(window.messages)
    if window.has_omissions and window.trimmed_count:
        cause = f"{WARNINGS_BY_STATUS[status]} {context.summary_error if status == 'failing' else ''}".rstrip()
        response.warnings = [f"The window omits {window.trimmed_count:,} of {context.length:,} messages. {cause}"]
    return WindowResult(window, is_summary_due, status, ApiResponse.from_json(response))


def _get_summarizer_status(window: Window, is_summary_due: bool) -> SummarizerStatus:
    context = window.context
    if context.summary_error:
        return "failing"
    if is_summary_due or context.summary_locked_until > timezone.now():
        return "working"
    # A summary may have been stored while the window was being built.
    return "working" if window.has_omissions and summary_store.has_lease_changed(context) else "idle"


def _record_window_usage(window: Window) -> None:
    """Save `used_at` and the window's size, for which appends prepare summaries. Most windows skip the write."""
    context, now = window.context, timezone.now()
    has_size_changed = abs(window.available_tokens - context.window_available_tokens) > window.max_tokens // 10
    if has_size_changed or now - context.used_at > USED_AT_UPDATE_INTERVAL:
        Context.objects.filter(pk=context.pk).update(
            used_at=now, window_max_tokens=window.max_tokens, window_available_tokens=window.available_tokens
        )
