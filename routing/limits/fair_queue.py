"""A priority queue with round robin between callers, so that one caller's batch cannot starve the others."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

PRIORITY_RANKS = {"high": 0, "normal": 1, "low": 2}


class QueueItem(Protocol):
    rank: int
    caller: str


ItemT = TypeVar("ItemT", bound=QueueItem)


class FairQueue(Generic[ItemT]):
    def __init__(self) -> None:
        self._queues_by_rank: list[OrderedDict[str, OrderedDict[ItemT, None]]] = [OrderedDict() for _ in PRIORITY_RANKS]
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[ItemT]:
        """Iterate over all items, starting with the one that `pop` would return."""
        return (item for caller_queues in self._queues_by_rank for queue in caller_queues.values() for item in queue)

    def add(self, item: ItemT) -> None:
        self._queues_by_rank[item.rank].setdefault(item.caller, OrderedDict())[item] = None
        self._length += 1

    def discard(self, item: ItemT) -> None:
        caller_queues = self._queues_by_rank[item.rank]
        queue = caller_queues.get(item.caller)
        if queue and item in queue:
            del queue[item]
            self._length -= 1
            if not queue:
                del caller_queues[item.caller]

    def pop(self) -> ItemT:
        item = next(iter(self))
        self._queues_by_rank[item.rank].move_to_end(item.caller)
        self.discard(item)
        return item

    def get_eviction_candidate(self, new_item: ItemT) -> ItemT:
        """Return the item to evict on overflow: the newest in the longest caller queue of the lowest priority."""
        caller_queues = next(caller_queues for caller_queues in reversed(self._queues_by_rank) if caller_queues)
        queue = max(caller_queues.values(), key=lambda queue: (len(queue), new_item in queue))
        return next(reversed(queue))

    def count_items_ahead(self, rank: int, caller: str) -> int:
        """Return how many queued items would be served before a new item with this `rank` and `caller`."""
        round_count = len(self._queues_by_rank[rank].get(caller, ())) + 1
        higher_priority_count = sum(
            len(queue) for caller_queues in self._queues_by_rank[:rank] for queue in caller_queues.values()
        )
        return higher_priority_count + sum(
            min(len(queue), round_count) for queue in self._queues_by_rank[rank].values()
        )
