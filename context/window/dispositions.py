"""Reports how a window treated each message of the history, and which rule applied."""

from typing import Literal, NamedTuple

from context.models import Block, Message
from context.window.builder import Window
from context.window.retention_rules import BlockRanker, Rank


class MessageDisposition(NamedTuple):
    status: Literal["kept", "truncated", "summarized", "trimmed"]
    rule: str


def get_dispositions(window: Window, messages: list[Message]) -> dict[int, MessageDisposition]:
    """Return the disposition of each of `messages` in `window`, by position."""
    context, ranker = window.context, BlockRanker(window.context)
    blocks = Block.objects.filter(context=context, position__in={message.block for message in messages})
    ranks = {block.position: ranker.rank_block(block) for block in blocks}

    def get_disposition(position: int, rank: int, rule: str) -> MessageDisposition:
        if position == context.last_user_position and rank != Rank.KEEP:
            return MessageDisposition("kept", "newest user message")
        if position in window.full_positions:
            return MessageDisposition("kept", rule if rank == Rank.KEEP else f"{rule}, fits")
        if position in window.truncated_positions:
            return MessageDisposition("truncated", f"{rule}, fits when truncated")
        if window.summary and position <= window.summary.last_position:
            return MessageDisposition("summarized", f"older {rule}" if rank <= Rank.REASONING else rule)
        return MessageDisposition("trimmed", f"{rule}, does not fit")

    return {
        message.position: get_disposition(message.position, *ranks[message.block])
        for message in messages
        if message.block in ranks
    }
