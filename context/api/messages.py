"""API views that append, list and pin the messages of a context."""

from datetime import datetime
from itertools import accumulate
from typing import Annotated, Any

from django.db.models.functions import Length
from msgspec import Meta, Raw, Struct
from rest_framework.request import Request

from agent_reach.wire.types import StrictStruct
from context import access, actions
from context.api.base import OwnerPageQuery, OwnerQuery, TracedView, parse_context_ref, read_executor, write_executor
from context.formats.openai import NewMessage
from context.history import appender, message_validation
from context.models import Context, Message
from context.summarization.policy import should_request_summary
from context.summarization.worker import Summarizer
from reach_common import validation
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import Problem
from reach_common.http.pagination import Page
from reach_common.services import Inject
from registry.api.base import ApiView

MAX_MESSAGES_PER_APPEND = 1000
MAX_TOOL_CALLS_PER_APPEND = 2000
MAX_PAGE_BYTES = 16 * 2**20

_tokenizer_executor = DatabaseExecutor("context-counting", thread_count=2)


class AppendRequest(StrictStruct, frozen=True):
    messages: Annotated[list[NewMessage], Meta(min_length=1, max_length=MAX_MESSAGES_PER_APPEND)]


class _RawMessages(Struct):
    messages: list[dict[str, Any]]


class AppendResponse(Struct):
    """`first` is the position of the first appended message. `length` and `tokens` describe the whole history."""

    first: int
    length: int
    tokens: int


class PinRequest(StrictStruct, frozen=True):
    pinned: bool


class StoredMessage(Struct):
    position: int
    message: Raw
    kind: str
    tags: list[str]
    pinned: bool
    tokens: int
    author: str
    at: datetime


def _serialize_message(row: Message) -> StoredMessage:
    return StoredMessage(row.position, Raw(row.body), row.kind, row.tags, row.pinned, row.tokens, row.author, row.at)


def _check_tool_call_count(messages: list[NewMessage]) -> None:
    call_count = sum(len(message.tool_calls or ()) for message in messages)
    if call_count > MAX_TOOL_CALLS_PER_APPEND:
        detail = f"The append has {call_count:,} tool calls, and the limit is {MAX_TOOL_CALLS_PER_APPEND:,}. Split it."
        raise Problem("too_large", detail)


class ContextMessagesView(TracedView):
    summarizer = Inject(Summarizer)

    request_headers = {"Idempotency-Key": "Makes the append safe to retry", **TracedView.request_headers}

    def decode_body(self, body: bytes, body_type: type) -> Any:
        self._raw_body = body
        return super().decode_body(body, body_type)

    async def post(self, request: Request, name: str, query: OwnerQuery, body: AppendRequest) -> AppendResponse:
        """Append messages atomically. The first append creates the context, owned by the API key's name."""

        def validate_body() -> list[message_validation.ValidatedMessage]:
            raw_messages = validation.decode_json(self._raw_body, _RawMessages).messages
            return message_validation.validate_messages(body.messages, raw_messages)

        def save_messages() -> tuple[Context, int, bool]:
            ref, settings = parse_context_ref(name, query), self.table.settings
            context, first_position = appender.append_messages(
                ref, self.caller, validated_messages, settings.quotas, idempotency_key
            )
            is_summary_due = should_request_summary(context, context.window_available_tokens, settings.context)
            return context, first_position, is_summary_due

        with self.trace_operation("append", name, body) as call:
            _check_tool_call_count(body.messages)
            header_value = self.api_request.raw_headers.get(b"idempotency-key")
            idempotency_key = appender.IdempotencyKey(header_value, bytes(call.payload)) if header_value else None
            validated_messages = await _tokenizer_executor.run_with_deadline(None, validate_body)
            context, first_position, is_summary_due = await write_executor.run_write(save_messages)
            if is_summary_due:
                self.summarizer.request_summary(context.pk, context.window_available_tokens, call)
        return AppendResponse(first_position, context.length, context.tokens)

    async def get(self, request: Request, name: str, query: OwnerPageQuery) -> Page[StoredMessage]:
        """List the history as it was appended, oldest first. A page ends early when it reaches 16 MiB."""

        def load_page() -> Page[StoredMessage]:
            context = access.get_context(parse_context_ref(name, query), self.caller)
            rows = Message.objects.filter(context=context, position__gte=query.offset).order_by("position")
            cumulative_sizes = accumulate(rows.values_list(Length("body"), flat=True)[: query.limit], initial=0)
            limit = min(query.limit, sum(size < MAX_PAGE_BYTES for size in cumulative_sizes))
            page_rows = rows.defer("truncated_body", "normalized_body")[:limit]
            return Page(context.length, [_serialize_message(row) for row in page_rows])

        return await read_executor.run_with_timeout(load_page)


class ContextMessageView(ApiView):
    async def patch(
        self, request: Request, name: str, position: int, query: OwnerQuery, body: PinRequest
    ) -> StoredMessage:
        """Pin or unpin a message."""
        ref = parse_context_ref(name, query)
        message = await write_executor.run_write(actions.set_message_pinned, ref, self.caller, position, body.pinned)
        return _serialize_message(message)
