"""Loads the sizes of a context's blocks lazily, so that a window's cost does not grow with the history."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from django.db.models import QuerySet

from context.models import Block, Context
from context.window.packing import BlockSize
from context.window.retention_rules import Rank

INITIAL_PAGE_SIZE = 100


class BlockLoader:
    """Caches the pages that it has loaded. It omits the blocks that were appended after `context` was loaded."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._blocks = Block.objects.filter(context=context)
        self._blocks_by_rank: defaultdict[int, list[BlockSize]] = defaultdict(list)
        self._exhausted_ranks: set[int] = set()

    def load_required_blocks(self) -> list[BlockSize]:
        """Return the blocks that every window includes: those of rank KEEP, and the newest user message."""
        kept_blocks = filter(self._is_in_snapshot, _load_sizes(self._blocks.filter(rank=Rank.KEEP)))
        return [*kept_blocks, *_load_sizes(self._blocks.filter(position=self._context.last_user_position))]

    def iter_blocks(self, rank: int, get_available_tokens: Callable[[], int]) -> Iterator[BlockSize]:
        """Yield the blocks of `rank`, newest first. Several iterators of one rank may be in use at once."""
        loaded_blocks, start = self._blocks_by_rank[rank], 0
        while start < len(loaded_blocks) or rank not in self._exhausted_ranks:
            if start == len(loaded_blocks):
                self._load_next_page(rank, get_available_tokens())
            page = loaded_blocks[start:]
            start += len(page)
            yield from filter(self._is_in_snapshot, page)

    def _load_next_page(self, rank: int, available_tokens: int) -> None:
        """Load more blocks of `rank`. Pages after the first are sized to fill `available_tokens`."""
        loaded_blocks = self._blocks_by_rank[rank]
        blocks = self._blocks.filter(rank=rank).order_by("-end")
        page_size = INITIAL_PAGE_SIZE
        if loaded_blocks:
            blocks = blocks.filter(end__lt=loaded_blocks[-1].end)
            average_tokens = sum(block.truncated_tokens for block in loaded_blocks) // len(loaded_blocks)
            page_size += available_tokens // average_tokens
        page = _load_sizes(blocks[:page_size])
        loaded_blocks += page
        if len(page) < page_size:
            self._exhausted_ranks.add(rank)

    def _is_in_snapshot(self, block: BlockSize) -> bool:
        """Filter in Python, because as an SQL condition this would make SQLite choose the wrong index."""
        return block.position < self._context.length


def _load_sizes(blocks: QuerySet[Block]) -> list[BlockSize]:
    return list(map(BlockSize._make, blocks.values_list(*BlockSize._fields)))
