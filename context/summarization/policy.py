"""Decides when a summary is due, how large it should be, and which one a window uses.

Each summary is built from an earlier summary and the later messages. Anything that it omits is also missing from its
successors, so a summary that was built for a much smaller budget is ignored.
"""

from django.db.models import QuerySet
from django.utils import timezone

from context.formats.openai import INSTRUCTION_ROLES
from context.history.queries import filter_messages_in_range, force_index_scans
from context.models import NO_POSITION, Context, Summary
from registry.config import ContextConfig

# Fractions of a window's available tokens. Including its summary, a window is 80% full when the next one is due.
TRIGGER_RATIO = 0.6  # a summary is due when the unsummarized messages exceed it
VERBATIM_RATIO = 0.3  # the newest messages that stay unsummarized
SUMMARY_RATIO = 0.2  # the target size of a summary

MIN_AVAILABLE_TOKENS = 100
MAX_SUMMARY_TOKENS = 1000
MAX_UNDERSIZE_FACTOR = 4  # a window ignores a summary requested at less than 1/4 of its target size
PAGE_SIZE = 500


def get_target_tokens(available_tokens: int) -> int:
    return min(int(SUMMARY_RATIO * available_tokens), MAX_SUMMARY_TOKENS)


def find_newest_summary(context: Context, available_tokens: int) -> Summary | None:
    if not context.summarized_tokens:
        return None
    return _filter_usable_summaries(context, available_tokens).last()


def find_best_summary(context: Context, available_tokens: int) -> Summary | None:
    """Return the earliest summary that fits in `available_tokens` with all later messages, or else the newest."""
    if not context.summarized_tokens:
        return None
    candidates = _filter_usable_summaries(context, available_tokens).filter(
        tokens__lte=available_tokens // 2, last_position__lt=context.length
    )
    min_saved_tokens = context.tokens - available_tokens
    sizes = candidates.filter(covered_tokens__gte=min_saved_tokens).values_list("pk", "covered_tokens", "tokens")
    for summary_id, covered_tokens, summary_tokens in sizes[:PAGE_SIZE]:
        if covered_tokens - summary_tokens >= min_saved_tokens:
            return candidates.filter(pk=summary_id).first()
    return candidates.last()


def should_request_summary(context: Context, available_tokens: int, config: ContextConfig) -> bool:
    """Return whether a summary is due, and no lease or backoff delays it. This queries the database."""
    if not config.summarizer or context.summary_locked_until > timezone.now():
        return False
    return get_due_position(context, available_tokens) is not None


def get_due_position(context: Context, available_tokens: int) -> int | None:
    """Return the last position that the next summaries should cover, or None if no summary is due."""
    trigger_tokens = TRIGGER_RATIO * available_tokens
    if available_tokens < MIN_AVAILABLE_TOKENS or context.tokens <= trigger_tokens:
        return None
    previous_summary = find_newest_summary(context, available_tokens)
    if previous_summary and context.tokens - previous_summary.covered_tokens <= trigger_tokens:
        return None
    after_position = previous_summary.last_position if previous_summary else NO_POSITION
    return _find_last_position_to_cover(context, available_tokens, after_position)


@force_index_scans()
def _find_last_position_to_cover(context: Context, available_tokens: int, after_position: int) -> int | None:
    """Scan backwards from the newest message, past VERBATIM_RATIO for the result and on to TRIGGER_RATIO."""
    total_tokens = 0
    last_position = newest_block = None
    page_end = context.length - 1
    while True:
        messages = filter_messages_in_range(context, after_position, page_end).order_by("-position")
        page = list(messages.values_list("position", "block", "role", "pinned", "tokens")[:PAGE_SIZE])
        if not page:
            return None
        for position, block, role, pinned, token_count in page:
            page_end = position - 1
            newest_block = block if newest_block is None else newest_block
            if role in INSTRUCTION_ROLES or pinned or position == context.last_user_position:
                continue  # required messages do not count against `available_tokens`
            total_tokens += token_count
            if last_position is None and total_tokens > VERBATIM_RATIO * available_tokens and position < newest_block:
                last_position = position
            if last_position is not None and total_tokens > TRIGGER_RATIO * available_tokens:
                return int(last_position)


def _filter_usable_summaries(context: Context, available_tokens: int) -> QuerySet[Summary]:
    """Return the summaries that are not undersized for `available_tokens`, oldest first."""
    min_requested_tokens = get_target_tokens(available_tokens) // MAX_UNDERSIZE_FACTOR
    summaries = Summary.objects.filter(context=context, requested_tokens__gte=min_requested_tokens)
    return summaries.order_by("covered_tokens")
