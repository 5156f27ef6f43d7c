"""Builds a window: the highest-priority messages of a context that fit a token budget.

Building a window writes nothing and takes no lock. Messages are immutable, and each block is read only up to the `end`
that was loaded with its token count, so concurrent appends do not affect the total.
"""

from collections.abc import Iterator
from itertools import takewhile

import msgspec

from context import access, key_state
from context.formats.openai import (
    INSTRUCTION_ROLES,
    WINDOW_OVERHEAD_TOKENS,
    ChatMessage,
    build_placeholder_result,
    count_message_tokens,
)
from context.history.queries import force_index_scans, load_block_messages
from context.models import NO_POSITION, Context, Summary
from context.summarization.policy import find_best_summary
from context.summarization.summary_text import build_summary_message
from context.window import truncation
from context.window.block_loader import BlockLoader
from context.window.packing import USER_PLACEHOLDER, BlockSize, WindowPacker
from context.window.retention_rules import BlockRanker
from reach_common.errors import Problem

_decode_message = msgspec.json.Decoder(ChatMessage).decode


class Window:
    """The `messages` of `context` that fit in `max_tokens`. Raises `budget_too_small` if the required ones do not."""

    @force_index_scans()
    def __init__(self, context: Context, max_tokens: int) -> None:
        self.context, self.max_tokens = context, max_tokens
        self.summary: Summary | None = None
        self.full_positions: set[int] = set()  # of the messages that are included in full
        self.truncated_positions: set[int] = set()
        self._block_loader = BlockLoader(context)
        self._excerpts: dict[tuple[float, int], dict[int, ChatMessage]] = {}  # by (block position, token count)

        self._state_message = key_state.build_state_message(context)
        self._state_tokens = count_message_tokens(self._state_message) if self._state_message else 0
        self._required_blocks = self._block_loader.load_required_blocks()
        self._packer = self._create_packer()
        self.available_tokens = self._packer.available_tokens
        if self.available_tokens < 0:
            detail = (
                f"The required messages need {self.token_count} tokens, but max_tokens={max_tokens}. They are the "
                "instructions, key state, pinned and kept messages, and the newest user message. Increase max_tokens, "
                "unpin a message or delete a key state value."
            )
            raise Problem("budget_too_small", detail, needed_tokens=self.token_count)
        self._pack_blocks(after_position=NO_POSITION)
        if self.has_omissions and (summary := find_best_summary(context, self.available_tokens)):
            self._repack_with_summary(summary)
        self.messages = self._build_messages()

    @property
    def token_count(self) -> int:
        return self._packer.token_count

    @property
    def has_omissions(self) -> bool:
        """Whether the window omits content that a summary would have covered."""
        return self._packer.has_omissions

    @property
    def summarized_count(self) -> int:
        last_position = self.summary.last_position if self.summary else NO_POSITION
        included_positions = self.full_positions | self.truncated_positions
        return last_position + 1 - sum(position <= last_position for position in included_positions)

    @property
    def trimmed_count(self) -> int:
        included_count = len(self.full_positions) + len(self.truncated_positions)
        return max(self.context.length - included_count - self.summarized_count, 0)

    def _create_packer(self) -> WindowPacker:
        return WindowPacker(self.max_tokens, WINDOW_OVERHEAD_TOKENS + self._state_tokens, self._required_blocks)

    def _repack_with_summary(self, summary: Summary) -> None:
        self.summary = summary
        self._packer = self._create_packer()
        summary_block = BlockSize(_get_summary_position(summary), NO_POSITION, "user", summary.tokens, summary.tokens)
        self._packer.add_block(summary_block, summary.tokens)
        self._pack_blocks(after_position=summary.last_position)

    def _pack_blocks(self, after_position: int) -> None:
        def iter_blocks(rank: int) -> Iterator[BlockSize]:
            blocks = self._block_loader.iter_blocks(rank, lambda: self._packer.available_tokens)
            return takewhile(lambda block: block.end > after_position, blocks)

        max_rank = BlockRanker(self.context).max_rank
        self._packer.pack_blocks(iter_blocks, max_rank, self.context.last_user_position, self._build_excerpt)

    def _build_excerpt(self, block: BlockSize, max_tokens: int) -> int:
        """Truncate the exchange `block` to about `max_tokens`, cache the result, and return its token count."""
        full_messages = self._load_messages([block], truncated=False)[block.position]
        truncated_messages = truncation.truncate_exchange(list(full_messages.values()), max_tokens)
        excerpt = dict(zip(full_messages, truncated_messages, strict=True))
        token_count = sum(map(count_message_tokens, excerpt.values()))
        self._excerpts[block.position, token_count] = {
            position: message for position, message in excerpt.items() if message is not full_messages[position]
        }
        return token_count

    def _build_messages(self) -> list[ChatMessage]:
        full_blocks: list[BlockSize] = []
        truncated_blocks: list[BlockSize] = []
        for block_size, token_count in self._packer.selected_blocks.values():
            if block_size.end == NO_POSITION:  # the summary
                continue
            is_excerpt = (block_size.position, token_count) in self._excerpts  # applied below, to the full form
            is_truncated = token_count < block_size.tokens and not is_excerpt
            (truncated_blocks if is_truncated else full_blocks).append(block_size)
        blocks = self._load_messages(full_blocks, truncated=False)
        blocks |= self._load_messages(truncated_blocks, truncated=True)
        for (position, token_count), excerpt in self._excerpts.items():
            if position in self._packer.selected_blocks and self._packer.selected_blocks[position][1] == token_count:
                blocks[position] |= excerpt
                self.truncated_positions |= excerpt.keys()
        included_positions = {position for messages in blocks.values() for position in messages if position >= 0}
        self.full_positions = included_positions - self.truncated_positions
        if self.summary:
            summary_message = build_summary_message(self.summary.text)
            blocks[_get_summary_position(self.summary)] = {NO_POSITION: summary_message}

        instructions: list[ChatMessage] = []
        conversation = [USER_PLACEHOLDER] if self._packer.needs_user_placeholder else []
        for position in sorted(blocks):
            for message in blocks[position].values():
                (instructions if message.role in INSTRUCTION_ROLES else conversation).append(message)
        return [*instructions, *([self._state_message] if self._state_message else []), *conversation]

    def _load_messages(self, block_sizes: list[BlockSize], *, truncated: bool) -> dict[float, dict[int, ChatMessage]]:
        """Return {block position: {position: message}}. Placeholders for missing results have negative positions."""
        end_positions = {block_size.position: block_size.end for block_size in block_sizes}
        blocks: dict[float, dict[int, ChatMessage]] = {position: {} for position in end_positions}
        rows = load_block_messages(self.context.pk, list(map(int, end_positions)), truncated=truncated)
        for position, block_position, is_truncated, message_json in rows:
            if position <= end_positions[block_position]:
                blocks[block_position][position] = _decode_message(message_json)
                if is_truncated:
                    self.truncated_positions.add(position)
        for first_position, messages in blocks.items():
            if first_position not in messages or end_positions[first_position] not in messages:
                raise access.build_not_found_error(self.context.name)  # concurrent deletion
            if calls := messages[int(first_position)].tool_calls:
                answered_call_ids = {message.tool_call_id for message in messages.values()}
                messages |= {
                    -call_number: build_placeholder_result(call.id)
                    for call_number, call in enumerate(calls, 1)
                    if call.id not in answered_call_ids
                }
        return blocks


def _get_summary_position(summary: Summary) -> float:
    """Return a block position that sorts after the messages that `summary` covers, and before the next one."""
    return summary.last_position + 0.5
