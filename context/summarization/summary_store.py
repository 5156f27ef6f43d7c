"""Claims the next batch of messages to summarize, and stores the outcome.

A lease lets only one relay summarize a context at a time. Messages and summaries are immutable.
"""

from datetime import timedelta
from typing import NamedTuple

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Coalesce, Greatest
from django.utils import timezone

from context.formats.openai import INSTRUCTION_ROLES, ChatMessage
from context.history.queries import filter_messages_in_range, force_index_scans
from context.models import NO_POSITION, Context, Summary
from context.summarization import policy, summary_text
from context.window import truncation
from reach_common.db.leases import Lease, acquire_lease

MAX_BACKOFF_SECONDS = 300


class SummaryBatch(NamedTuple):
    """The input of one call to the summarizer, and the lease on its context."""

    context: Context
    lease: Lease
    text: str
    last_position: int
    covered_tokens: int  # of all messages up to `last_position`
    max_tokens: int


def claim_batch(
    context_id: int, available_tokens: int, max_batch_tokens: int, lease_seconds: float
) -> SummaryBatch | None:
    """Lease the context's summarization and return the next batch.

    Return None if no summary is due, or if the context is leased or in backoff.
    """
    rows = _filter_context(context_id)
    context = rows.filter(summary_locked_until__lte=timezone.now()).first()
    if context is None or (due_position := policy.get_due_position(context, available_tokens)) is None:
        return None
    is_unchanged = Q(summary_locked_until=context.summary_locked_until)  # otherwise `due_position` may be stale
    lease = acquire_lease(rows, "summary_locked_until", timedelta(seconds=lease_seconds), only_if=is_unchanged)
    return _load_batch(context, lease, due_position, available_tokens, max_batch_tokens) if lease else None


def save_summary(batch: SummaryBatch, result: bytes, agent_id: str) -> None:
    """Store the summarizer's `result` and release the lease. Raise InvalidSummary if it is blank or too long."""
    summary = summary_text.parse_summary(result, batch.max_tokens, agent_id)
    with transaction.atomic():
        updated_count = _filter_context(batch.context.pk).update(
            summarized_position=Greatest("summarized_position", batch.last_position),
            summarized_tokens=Greatest("summarized_tokens", batch.covered_tokens),
            summary_failure_count=0,
            summary_error="",
        )
        if not updated_count:  # the context was deleted
            return
        batch.lease.release()
        Summary.objects.create(
            context=batch.context,
            last_position=batch.last_position,
            covered_tokens=batch.covered_tokens,
            requested_tokens=batch.max_tokens,
            tokens=summary.token_count,
            agent_id=agent_id,
            text=summary.text_json,
        )


def record_failure(batch: SummaryBatch, error_message: str) -> None:
    """Release the lease of `batch`, and delay the next attempt by exponential backoff."""
    failure_count = batch.context.summary_failure_count
    backoff = timedelta(seconds=min(2 ** min(failure_count, 10), MAX_BACKOFF_SECONDS))
    batch.lease.release(backoff, summary_failure_count=failure_count + 1, summary_error=error_message)


def has_lease_changed(context: Context) -> bool:
    """Return whether the summarization lease was acquired or released after `context` was loaded."""
    return not _filter_context(context.pk).filter(summary_locked_until=context.summary_locked_until).exists()


def _filter_context(context_id: int) -> QuerySet[Context]:
    """Return a queryset that matches the context unless it has been deleted."""
    return Context.objects.filter(pk=context_id, name__isnull=False)


def _load_batch(
    context: Context, lease: Lease, due_position: int, available_tokens: int, max_batch_tokens: int
) -> SummaryBatch:
    """Load the previous summary and the messages after it, up to `due_position` or `max_batch_tokens`."""
    lines: list[str] = []
    last_position, covered_tokens = NO_POSITION, 0
    if previous_summary := policy.find_newest_summary(context, available_tokens):
        lines += [summary_text.build_summary_message(previous_summary.text).text, "\n[The conversation since]"]
        last_position, covered_tokens = previous_summary.last_position, previous_summary.covered_tokens

    messages = filter_messages_in_range(context, last_position, due_position).order_by("position")
    with force_index_scans():
        message_sizes = list(messages.values_list("position", "role", "tokens")[:max_batch_tokens])
    batch_tokens = 0
    for position, role, token_count in message_sizes:
        if role not in INSTRUCTION_ROLES:
            if batch_tokens and batch_tokens + token_count > max_batch_tokens:
                break
            batch_tokens += token_count
        last_position = position
        covered_tokens += token_count

    is_oversized = batch_tokens > max_batch_tokens  # only if the batch is a single message
    batch_messages = messages.filter(position__lte=last_position).exclude(role__in=INSTRUCTION_ROLES)
    for message_json in batch_messages.values_list(Coalesce("normalized_body", "body"), flat=True):
        line = summary_text.format_transcript_line(msgspec.json.decode(message_json, type=ChatMessage))
        lines.append(truncation.truncate_text(line, max_batch_tokens) if is_oversized else line)
    max_tokens = policy.get_target_tokens(available_tokens)
    return SummaryBatch(context, lease, "\n".join(lines), last_position, covered_tokens, max_tokens)
