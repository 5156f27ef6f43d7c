"""Explains a call's routing, for an error response or the call log. A successful, unlogged call never needs this."""

from itertools import islice

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason

MAX_SKIP_REASONS = 100


def collect_skip_reasons(call: BaseCall, blocking_limit: str = "") -> dict[str, SkipReason]:
    """Return why each endpoint did not run `call`. In a large pool, only the call's subset gets a default reason.

    `blocking_limit` describes the limit at which the call is queued, if any.
    """
    state = call.state
    reasons = dict(islice(state.skip_reasons.items(), MAX_SKIP_REASONS))
    if state.pool:
        if blocking_limit:
            default_reason = SkipReason(SkipCode.QUEUED, blocking_limit)
        elif state.attempts:
            default_reason = SkipReason(SkipCode.NOT_SELECTED, state.pool.policy.balancer)
        else:
            default_reason = SkipReason(SkipCode.NOT_CONSIDERED)
        for agent_id in islice(state.subset or state.pool.members, MAX_SKIP_REASONS - len(reasons)):
            reasons.setdefault(agent_id, default_reason)
    for attempt in state.attempts:
        if attempt.delivered != "no":
            reasons.pop(attempt.agent_id, None)
    return reasons


def describe_selection(call: BaseCall, attempt: Attempt) -> str:
    """Return why the endpoint of `attempt` was selected, as a clause that can follow "because"."""
    request, pool = call.request, call.state.visited_pools[attempt.capability]
    member = pool.members.get(attempt.agent_id)
    if request.pinned_agent_id:
        reason = "the conversation is pinned to it"
    elif request.session or pool.policy.sticky_session:
        reason = "the session is pinned to it"
    elif attempt.candidate_count == 1:
        reason = "it was the only remaining candidate" if len(pool.members) > 1 else "it is the pool's only endpoint"
    elif request.prefer and member and member.has_labels(request.prefer):
        reason = "its metadata matches `prefer`"
    else:
        reason = f"the {pool.policy.balancer} balancer selected it from {attempt.candidate_count} candidates"
    return reason if pool.name == request.capability else f"it serves the fallback {pool.name}, and {reason}"
