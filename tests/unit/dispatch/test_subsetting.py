from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_reach.dispatch import load_balancer
from agent_reach.dispatch.host_stats import HostStats
from agent_reach.dispatch.subsetting import SUBSET_SIZE, SubsetSelector

CALL_COUNT = 3000


@given(st.integers(21, 200))
def test_each_member_is_in_subset_of_bounded_size(member_count):
    members = {str(index): HostStats() for index in range(member_count)}
    subset_by_agent_id = SubsetSelector(members, 0).subset_by_agent_id
    for agent_id in members:
        assert agent_id in subset_by_agent_id[agent_id]
        assert SUBSET_SIZE // 2 < len(subset_by_agent_id[agent_id]) <= SUBSET_SIZE


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 10, 1000]), st.booleans()), min_size=21, max_size=60),
    st.floats(0, 1, exclude_max=True),
)
def test_eligible_members_share_calls_by_weight(member_specs, phase):
    members = {str(index): HostStats(weight) for index, (weight, _) in enumerate(member_specs)}
    eligible_ids = {str(index) for index, (weight, is_up) in enumerate(member_specs) if is_up or weight > 2} or {"0"}
    selector, call_counts = SubsetSelector(members, phase), Counter()
    while call_counts.total() < CALL_COUNT:
        if (sampled_id := selector.sample_agent_id()) in eligible_ids:
            subset = selector.subset_by_agent_id[sampled_id]
            candidates = [member for agent_id, member in subset.items() if agent_id in eligible_ids]
            call_counts[load_balancer.select_member("weighted", candidates, 0)] += 1
    total_weight = sum(members[agent_id].weight for agent_id in eligible_ids)
    for agent_id in eligible_ids:
        expected_count = CALL_COUNT * members[agent_id].weight / total_weight
        assert abs(call_counts[members[agent_id]] - expected_count) <= 5 + 0.03 * expected_count
