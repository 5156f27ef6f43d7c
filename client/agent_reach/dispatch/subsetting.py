"""Subsetting, which keeps the cost of selection constant in a large pool.

The pool is partitioned into subsets. A call samples one member by weight, and is balanced within that member's subset.
If the member is ineligible, the call samples again. Each subset thus receives the share of its eligible members, and an
ineligible member adds no load to its subset.
"""

from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate
from math import ceil
from random import Random

from agent_reach.dispatch.pool import Pool, PoolMember

MAX_UNPARTITIONED_POOL_SIZE, SUBSET_SIZE = 20, 10
GOLDEN_RATIO_STEP = (5**0.5 - 1) / 2  # its multiples mod 1 are spread more evenly than random numbers


class SubsetSelector:
    def __init__(self, members: Mapping[str, PoolMember], phase: float) -> None:
        self._phase, self._agent_ids = phase, list(members)
        self._cumulative_weights = list(accumulate(member.weight for member in members.values()))
        subset_count = ceil(len(members) / SUBSET_SIZE)
        # Interleave the members, since those that joined together are likely to fail together.
        subsets = [
            {agent_id: members[agent_id] for agent_id in self._agent_ids[offset::subset_count]}
            for offset in range(subset_count)
        ]
        self.subset_by_agent_id = {agent_id: subset for subset in subsets for agent_id in subset}

    def sample_agent_id(self) -> str:
        """Return the `agent_id` of a member, sampled by weight."""
        self._phase = (self._phase + GOLDEN_RATIO_STEP) % 1
        return self._agent_ids[bisect(self._cumulative_weights, self._phase * self._cumulative_weights[-1])]


class SubsetCache:
    """The subsets of each large pool, built on demand. Call `clear` whenever a pool's members or weights change."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._selectors_by_pool: dict[Pool, SubsetSelector] = {}

    def get_selector(self, pool: Pool) -> SubsetSelector | None:
        """Return the subsets of `pool`, or None if it has at most MAX_UNPARTITIONED_POOL_SIZE members."""
        if len(pool.members) <= MAX_UNPARTITIONED_POOL_SIZE:
            return None
        if pool not in self._selectors_by_pool:
            self._selectors_by_pool[pool] = SubsetSelector(pool.members, self._random.random())
        return self._selectors_by_pool[pool]

    def clear(self) -> None:
        self._selectors_by_pool.clear()
