from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from routing.limits.fair_queue import FairQueue


@dataclass(eq=False)
class Item:
    rank: int
    caller: str


item_lists = st.lists(st.builds(Item, st.integers(0, 2), st.sampled_from("abc")), min_size=1)


def build_queue(items):
    queue = FairQueue()
    for item in items:
        queue.add(item)
    return queue


def get_sort_key(item, items):
    """Return the rank of `item`, and its index among its caller's items of that rank."""
    return item.rank, [other for other in items if (other.rank, other.caller) == (item.rank, item.caller)].index(item)


@given(item_lists)
def test_queue_serves_by_priority_then_round_robin(items):
    queue = build_queue(items)
    sort_keys = [get_sort_key(queue.pop(), items) for _ in items]
    assert sort_keys == sorted(sort_keys)
    assert len(queue) == 0


@given(item_lists)
def test_eviction_candidate_would_be_served_in_last_round(items):
    candidate = build_queue(items).get_eviction_candidate(items[-1])
    assert get_sort_key(candidate, items) == max(get_sort_key(item, items) for item in items)


@given(item_lists, st.integers(0, 2))
def test_count_of_items_ahead_predicts_position(items, rank):
    queue, new_item = build_queue(items), Item(rank, "new")
    expected_index = queue.count_items_ahead(rank, "new")
    queue.add(new_item)
    assert [queue.pop() for _ in range(len(queue))].index(new_item) == expected_index
