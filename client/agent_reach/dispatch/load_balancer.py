"""Load balancing within a pool.

All three balancers use smooth weighted round robin. On each call every member earns its share of the total weight as
credit, and the member with the most credit is selected and pays 1. Credit is bounded, so long-run shares are exact.

- `weighted`: smooth weighted round robin only.
- `least_conn`: the same, among the members with the fewest in-flight calls per unit of weight.
- `adaptive`: adds a penalty for excess in-flight calls, and ejects outliers (see outlier_detection.py).
"""

from itertools import filterfalse
from math import inf
from typing import TypeVar

from agent_reach.dispatch.host_stats import HostStats

MemberT = TypeVar("MemberT", bound=HostStats)

# Credit penalty for each in-flight call above a member's share, plus a larger one for each after the first. The member
# keeps its credit, so the penalty delays its calls without reducing its share.
EXCESS_CALL_PENALTY, STUCK_CALL_PENALTY = 3, 30


def exclude_ejected_members(balancer: str, members: list[MemberT], now: float) -> list[MemberT]:
    """Return the `members` that outlier detection has not ejected. The result is never empty."""
    if balancer != "adaptive" or len(members) == 1:
        return members
    total_weight = sum([member.weight for member in members])
    active_members = [
        member for member in members if not member.outlier_detector.should_skip_turn(member.weight / total_weight, now)
    ]
    if len(active_members) == len(members):
        return members
    ejected_members = list(filterfalse(set(active_members).__contains__, members))
    ejected_members.sort(key=lambda member: member.outlier_detector.score)
    # Ejecting more than half suggests a common cause. Shorten the lowest-scoring ejections to protect the rest.
    for member in ejected_members[: max(0, len(ejected_members) - len(members) // 2)]:
        member.outlier_detector.shorten_ejection()
    if not active_members:
        min_score = ejected_members[0].outlier_detector.score
        for member in members:
            member.outlier_detector.reduce_score(min_score)
        return [member for member in members if member.outlier_detector.ejection_turns < 1]
    for member in ejected_members:
        member.reevaluate_ejection(active_members, now)
        if member.credit > 1:  # transfer its credit, or it would get a burst of calls on its return
            for active_member in active_members:
                active_member.credit += member.credit / len(active_members)
            member.credit = 0
    return active_members


def select_member(balancer: str, members: list[MemberT], now: float) -> MemberT:
    """Select the member for one call, and update each candidate's credit."""
    if len(members) == 1:
        return members[0]
    weights = {
        member: member.weight if member.slow_start_began_at is None else member.advance_slow_start(now)
        for member in members
    }
    if balancer == "least_conn":
        min_load = min([member.in_flight / weight for member, weight in weights.items()])
        weights = {member: weight for member, weight in weights.items() if member.in_flight / weight == min_load}
    total_weight = sum(weights.values())
    total_in_flight = sum([member.in_flight for member in members]) if balancer == "adaptive" else 0
    selected_member, max_credit = members[0], -inf
    for member, weight in weights.items():
        share = weight / total_weight
        effective_credit = member.credit = member.credit + share
        if total_in_flight:
            excess_calls = member.in_flight - share * total_in_flight
            effective_credit -= EXCESS_CALL_PENALTY * excess_calls + (
                STUCK_CALL_PENALTY * (excess_calls - 1) if excess_calls > 1 else 0
            )
        if effective_credit > max_credit:
            selected_member, max_credit = member, effective_credit
    selected_member.credit -= 1
    return selected_member
