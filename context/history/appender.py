"""Appends the messages of one request to a context, atomically."""

import re
from collections import defaultdict
from hashlib import sha256
from typing import NamedTuple

import msgspec
from django.db import transaction
from msgspec.structs import replace

from context import access, quotas
from context.access import ContextRef
from context.formats.openai import ChatMessage, build_placeholder_result, count_message_tokens
from context.history.message_validation import ValidatedMessage
from context.models import AppendIdempotencyRecord, Block, Context, Message, ToolCall
from context.tokenizer import count_tokens
from context.window.retention_rules import EXCHANGE_LABEL, BlockRanker
from reach_common.errors import Problem, ValidationError
from registry.auth.key_cache import Caller
from registry.config import Quotas

MAX_CONTEXT_MESSAGES = 1_000_000

_VALID_CALL_ID_PATTERN = re.compile("[A-Za-z0-9_-]{1,40}")  # accepted by both OpenAI and Anthropic
_GENERATED_CALL_ID_PATTERN = re.compile("reach_[0-9]+_[0-9]+")


class IdempotencyKey(NamedTuple):
    """The Idempotency-Key header of a request, and that request's body."""

    value: bytes
    request_body: bytes


@transaction.atomic
def append_messages(
    ref: ContextRef,
    caller: Caller,
    validated_messages: list[ValidatedMessage],
    limits: Quotas,
    idempotency_key: IdempotencyKey | None = None,
) -> tuple[Context, int]:
    """Append `validated_messages`. Return the context and the position of the first appended message."""
    context = access.lock_or_create_context(ref, caller, limits)
    first_position = context.length
    if idempotency_key:
        key_digest = sha256(f"{caller.name} ".encode() + idempotency_key.value).hexdigest()
        fingerprint = sha256(idempotency_key.request_body).hexdigest()
        record, is_new = AppendIdempotencyRecord.objects.get_or_create(
            context=context, key=key_digest, defaults={"fingerprint": fingerprint, "first_position": first_position}
        )
        if record.fingerprint != fingerprint:
            detail = "This Idempotency-Key was already used with different messages. Send a new one."
            raise Problem("idempotency_mismatch", detail)
        if not is_new:
            return context, record.first_position
    if first_position + len(validated_messages) > MAX_CONTEXT_MESSAGES:
        detail = f"Context {context} would exceed the limit of {MAX_CONTEXT_MESSAGES:,} messages. Use a new context."
        raise Problem("too_large", detail)
    messages = _AppendOperation(context, caller.name, validated_messages).save_messages()
    texts = (text for message in messages for text in (message.body, message.normalized_body, message.truncated_body))
    text_bytes = sum(len(text.encode()) for text in texts if text)
    quotas.charge_bytes(context, caller, limits, text_bytes=text_bytes, row_count=len(messages))
    context.save()
    return context, first_position


class _AppendOperation:
    """Builds the rows for one append, and matches each tool result to its tool call."""

    def __init__(self, context: Context, author: str, validated_messages: list[ValidatedMessage]) -> None:
        self._context = context
        self._author = author
        self._validated_messages = validated_messages
        self._new_calls: list[ToolCall] = []
        self._answered_call_pks: list[int] = []
        self._open_calls: defaultdict[str, list[ToolCall]] = defaultdict(list)
        self._blocks: dict[int, Block] = {}

        calls = ToolCall.objects.filter(context=context)
        call_ids = {call.id for message in validated_messages for call in message.normalized.tool_calls or ()}
        self._used_window_ids: set[str] = set()
        if call_ids:
            self._used_window_ids.update(calls.filter(window_id__in=call_ids).values_list("window_id", flat=True))
        if result_call_ids := {message.normalized.tool_call_id for message in validated_messages} - {None}:
            stored_open_calls = calls.filter(original_id__in=result_call_ids, is_answered=False)
            for call in sorted(stored_open_calls, key=lambda call: call.block):
                self._open_calls[call.original_id].append(call)
        if block_positions := {call.block for open_calls in self._open_calls.values() for call in open_calls}:
            open_blocks = Block.objects.filter(context=context, position__in=block_positions)
            self._blocks = {block.position: block for block in open_blocks}

    def save_messages(self) -> list[Message]:
        context, first_position = self._context, self._context.length
        messages = [self._add_message(index, message) for index, message in enumerate(self._validated_messages)]
        ranker = BlockRanker(context)
        changed_blocks = [block for block in self._blocks.values() if block.end >= first_position]
        for block in changed_blocks:
            block.rank, _ = ranker.rank_block(block)
            if block.pk:
                block.save()
        Message.objects.bulk_create(messages)
        Block.objects.bulk_create(block for block in changed_blocks if not block.pk)
        ToolCall.objects.bulk_create(self._new_calls)
        if self._answered_call_pks:
            ToolCall.objects.filter(pk__in=self._answered_call_pks).update(is_answered=True)
        return messages

    def _add_message(self, index: int, message: ValidatedMessage) -> Message:
        """Update the counters of the context and of the message's block, and return the unsaved row."""
        context, original, position = self._context, message.original, self._context.length
        labels = [f"role:{original.role}", f"kind:{message.kind}", *(f"tag:{tag}" for tag in original.tags)]
        if original.tool_call_id:
            call = self._match_tool_result(original.tool_call_id, index)
            window_ids, block = {call.original_id: call.window_id}, self._blocks[call.block]
            placeholder_tokens = -count_message_tokens(build_placeholder_result(call.window_id))
        else:
            window_ids = {
                tool_call.id: self._register_tool_call(tool_call.id, position, call_index)
                for call_index, tool_call in enumerate(original.tool_calls or ())
            }
            block = Block(
                context=context, position=position, role=original.role, pinned=False, tokens=0, truncated_tokens=0
            )
            self._blocks[position] = block
            placeholder_tokens = sum(
                count_message_tokens(build_placeholder_result(window_id)) for window_id in window_ids.values()
            )
            labels += [EXCHANGE_LABEL] if window_ids else []
        id_token_delta = sum(
            count_tokens(window_id) - count_tokens(original_id)
            for original_id, window_id in window_ids.items()
            if window_id != original_id
        )

        block.end = position
        block.pinned |= original.pinned
        block.labels = f" {' '.join(dict.fromkeys([*block.labels.split(), *labels]))} "
        block.tokens += message.tokens + id_token_delta + placeholder_tokens
        block.truncated_tokens += message.truncated_tokens + id_token_delta + placeholder_tokens
        context.length += 1
        context.tokens += message.tokens + id_token_delta
        if original.role == "user":
            context.last_user_position = position
        normalized_body = _encode_with_window_ids(message.normalized, window_ids)
        return Message(
            context=context,
            position=position,
            block=block.position,
            role=original.role,
            kind=message.kind,
            tags=original.tags,
            pinned=original.pinned,
            author=self._author,
            at=context.used_at,
            tokens=message.tokens + id_token_delta,
            truncated_body=_encode_with_window_ids(message.truncated, window_ids) if message.truncated else None,
            normalized_body=None if normalized_body == message.body else normalized_body,
            body=message.body,
        )

    def _register_tool_call(self, original_id: str, position: int, call_index: int) -> str:
        """Record a tool call and return the id that windows use for it.

        Some model servers give every first call the id `call_0`, and Anthropic rejects duplicate ids.
        """
        is_usable = (
            _VALID_CALL_ID_PATTERN.fullmatch(original_id)
            and original_id not in self._used_window_ids
            and not _GENERATED_CALL_ID_PATTERN.fullmatch(original_id)
        )
        window_id = original_id if is_usable else f"reach_{position}_{call_index}"
        call = ToolCall(
            context=self._context, original_id=original_id, window_id=window_id, block=position, author=self._author
        )
        self._used_window_ids.add(window_id)
        self._new_calls.append(call)
        self._open_calls[original_id].append(call)
        return window_id

    def _match_tool_result(self, original_id: str, index: int) -> ToolCall:
        """Mark the open call `original_id` as answered. Of several, prefer the author's own, then the newest."""
        open_calls = [call for call in self._open_calls[original_id] if not call.is_answered]
        if not open_calls:
            field_path = f"messages[{index}].tool_call_id"
            raise ValidationError(field_path, f"no tool call with id {original_id} is waiting for a result.")
        call = max(open_calls, key=lambda call: (call.author == self._author, call.block))
        call.is_answered = True
        if call.pk:
            self._answered_call_pks.append(call.pk)
        return call


def _encode_with_window_ids(message: ChatMessage, window_ids: dict[str, str]) -> str:
    if message.tool_call_id:
        message = replace(message, tool_call_id=window_ids[message.tool_call_id])
    elif message.tool_calls:
        message = replace(message, tool_calls=[replace(call, id=window_ids[call.id]) for call in message.tool_calls])
    return msgspec.json.encode(message).decode()
