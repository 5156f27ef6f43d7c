"""Selects the blocks of a window. It uses only their token counts, and loads blocks lazily.

Blocks are added greedily in priority order. Packing stops at the first block that does not fit, so that a
lower-priority block never takes the place of a higher-priority one. While the window is less than MIN_FILL_RATIO full,
that block is skipped instead, so that one very large message cannot leave the window empty.
"""

from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from context.formats.openai import INSTRUCTION_ROLES, MESSAGE_OVERHEAD_TOKENS, ChatMessage
from context.window.retention_rules import Rank

MIN_FILL_RATIO = 0.9
MAX_SKIPPED_BLOCKS = 200  # per pass; bounds the work when no block fits
RECENT_EXCHANGE_COUNT = 3
EXCERPT_RATIO = 0.8  # fraction of the available tokens for the newest exchange, if it does not fit in full

# Anthropic requires the first message to have the role `user`. No real message is smaller than this placeholder, so
# adding a message never reduces a window's token count.
USER_PLACEHOLDER = ChatMessage("user", "...")
USER_PLACEHOLDER_TOKENS = MESSAGE_OVERHEAD_TOKENS + 1


class BlockSize(NamedTuple):
    """The position and token counts of a Block. The field names must match those of the model."""

    position: float  # fractional for a summary, which goes between two blocks
    end: int
    role: str
    tokens: int
    truncated_tokens: int


BlockSource = Callable[[int], Iterable[BlockSize]]  # returns the blocks of a rank, newest first
ExcerptBuilder = Callable[[BlockSize, int], int]  # truncates an exchange to a target size; returns the actual size


class WindowPacker:
    """The blocks that have been selected for a window, and their total token count."""

    def __init__(self, max_tokens: int, overhead_tokens: int, required_blocks: Iterable[BlockSize]) -> None:
        self.max_tokens = max_tokens
        self.token_count = overhead_tokens + USER_PLACEHOLDER_TOKENS
        self.selected_blocks: dict[float, tuple[BlockSize, int]] = {}  # position -> (block, tokens used)
        self.has_omissions = False  # some dialogue or an entire exchange was omitted
        self._first_block: BlockSize | None = None
        self._is_full = False
        for block in required_blocks:
            self.add_block(block, block.tokens)

    @property
    def available_tokens(self) -> int:
        return self.max_tokens - self.token_count

    @property
    def needs_user_placeholder(self) -> bool:
        return self._first_block is None or self._first_block.role != "user"

    def add_block(self, block: BlockSize, token_count: int) -> None:
        """Select `block` at a size of `token_count`, or resize it, without checking the budget."""
        self.token_count += self._get_token_delta(block, token_count)
        self.selected_blocks[block.position] = block, token_count
        if self._would_be_first(block):
            self._first_block = block

    def pack_blocks(
        self, get_blocks: BlockSource, max_rank: int, last_user_position: int, build_excerpt: ExcerptBuilder
    ) -> None:
        """Add blocks in priority order. The current turn is everything after `last_user_position`."""

        def is_in_current_turn(block: BlockSize) -> bool:
            return block.end > last_user_position

        def try_add_largest_form(block: BlockSize) -> bool:
            if self._try_add_full(block):
                return True
            excerpt_tokens = int(self.available_tokens * EXCERPT_RATIO)
            is_newest_exchange = block in recent_exchanges[:1]
            can_excerpt = is_newest_exchange and excerpt_tokens > block.truncated_tokens
            if can_excerpt and self._try_add_block(block, build_excerpt(block, excerpt_tokens)):
                return True
            return self._try_add_truncated(block)

        recent_exchanges = list(islice(takewhile(is_in_current_turn, get_blocks(Rank.EXCHANGE)), RECENT_EXCHANGE_COUNT))
        current_dialogue = takewhile(is_in_current_turn, get_blocks(Rank.DIALOGUE))
        recent_blocks = merge(recent_exchanges, current_dialogue, key=lambda block: -block.end)
        pass_results = [
            self._add_blocks(recent_blocks, try_add_largest_form),
            self._add_blocks(takewhile(is_in_current_turn, get_blocks(Rank.EXCHANGE)), self._try_add_truncated),
            self._add_blocks(dropwhile(is_in_current_turn, get_blocks(Rank.DIALOGUE)), self._try_add_full),
            self._add_blocks(dropwhile(is_in_current_turn, get_blocks(Rank.EXCHANGE)), self._try_add_truncated),
        ]
        self.has_omissions = not all(pass_results)
        self._add_blocks(self._iter_truncated_blocks(), self._try_add_full)
        for rank in range(Rank.REASONING, max_rank + 1):
            self._add_blocks(get_blocks(rank), self._try_add_full)

    def _iter_truncated_blocks(self) -> Iterator[BlockSize]:
        truncated_blocks = (block for block, token_count in self.selected_blocks.values() if token_count < block.tokens)
        yield from sorted(truncated_blocks, key=lambda block: -block.end)

    def _add_blocks(self, blocks: Iterable[BlockSize], try_add: Callable[[BlockSize], bool]) -> bool:
        """Run one pass: call `try_add` on each of `blocks`. Return whether all of them were added."""
        if self._is_full:
            return False
        skipped_count = 0
        for block in blocks:
            if not try_add(block):
                skipped_count += 1
                self._is_full = self.token_count >= MIN_FILL_RATIO * self.max_tokens
                if self._is_full or skipped_count == MAX_SKIPPED_BLOCKS:
                    break
        return not skipped_count

    def _try_add_full(self, block: BlockSize) -> bool:
        return self._try_add_block(block, block.tokens)

    def _try_add_truncated(self, block: BlockSize) -> bool:
        return block.position in self.selected_blocks or self._try_add_block(block, block.truncated_tokens)

    def _try_add_block(self, block: BlockSize, token_count: int) -> bool:
        if fits := self._get_token_delta(block, token_count) <= self.available_tokens:
            self.add_block(block, token_count)
        return fits

    def _get_token_delta(self, block: BlockSize, token_count: int) -> int:
        if block.position in self.selected_blocks:
            return token_count - self.selected_blocks[block.position][1]
        if self._would_be_first(block):
            return token_count + USER_PLACEHOLDER_TOKENS * ((block.role != "user") - self.needs_user_placeholder)
        return token_count

    def _would_be_first(self, block: BlockSize) -> bool:
        is_earliest = self._first_block is None or block.position < self._first_block.position
        return is_earliest and block.role not in INSTRUCTION_ROLES
