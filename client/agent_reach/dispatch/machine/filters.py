"""Filters that narrow a pool to the candidates for a call. Each records its reasons in `call.state.skip_reasons`."""

from collections.abc import Iterable, Mapping

from agent_reach.dispatch import load_balancer
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.pool import HealthPriority, Pool, PoolMember
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason

SKIP_REASON_BY_HEALTH = {
    HealthPriority.UNCHECKED: SkipReason(SkipCode.HEALTH_UNCHECKED),
    HealthPriority.UNREACHABLE: SkipReason(SkipCode.HEALTH_FAILING),
}


def filter_eligible_members(
    call: BaseCall,
    pool: Pool,
    channel_type: str,
    members: Iterable[PoolMember],
    excluded: Mapping[PoolMember, SkipReason],
    unix_time: float,
) -> list[PoolMember]:
    """Return the `members` that pass the pinning, drain, channel, version, metadata and breaker checks.

    `excluded` maps further members to skip to their reasons.
    """
    request, skip_reasons = call.request, call.state.skip_reasons
    eligible_members = []
    for member in members:
        host = member.host
        if request.pinned_agent_id and host.agent_id != request.pinned_agent_id:
            reason = SkipReason(SkipCode.PINNED_ELSEWHERE)
        elif host.unavailable_reason and not (request.is_continuation and host.is_draining):
            reason, member.needs_slow_start = host.unavailable_reason, True
        elif channel_type not in host.channels:
            # A reason from a channel that the endpoint does support is more informative.
            reason = skip_reasons.get(host.agent_id) or _get_channel_mismatch_reason(member, channel_type)
        elif call.schema_version and not pool.supports_version(member, call.schema_version):
            reason = SkipReason(SkipCode.VERSION_UNSUPPORTED, call.schema_version)
        elif request.require and not member.has_labels(request.require):
            reason = SkipReason(SkipCode.METADATA_MISMATCH)
        elif member in excluded:
            reason = excluded[member]
        elif host.breakers[channel_type].allows_call(request.caller_name, unix_time) or request.is_control_request:
            eligible_members.append(member)
            continue
        else:
            status, member.needs_slow_start = host.breakers[channel_type].status, True
            code = SkipCode.BREAKER_OPEN if status.state == "open" else SkipCode.BREAKER_HALF_OPEN
            reason = SkipReason(code, status.reason)
        skip_reasons[host.agent_id] = reason
    return eligible_members


def _get_channel_mismatch_reason(member: PoolMember, channel_type: str) -> SkipReason:
    if member.host.endpoint.primary_channel == "in_process":
        return SkipReason(SkipCode.IN_PROCESS_ONLY)
    return SkipReason(SkipCode.CHANNEL_UNSUPPORTED, channel_type)


def exclude_throttled_members(call: BaseCall, members: list[PoolMember], now: float) -> list[PoolMember]:
    unthrottled_members = [member for member in members if member.host.throttled_until <= now]
    if len(unthrottled_members) == len(members):
        return members
    return apply_preference(call, members, unthrottled_members, SkipCode.THROTTLED)


def filter_by_health_priority(
    call: BaseCall, channel_type: str, members: list[PoolMember], now: float
) -> list[PoolMember]:
    """Return the `members` with the best health priority, and begin slow start for those that need it."""
    best_priority = min([member.host.health_priority for member in members])
    healthiest_members = []
    for member in members:
        host = member.host
        if host.health_priority != best_priority:
            call.state.skip_reasons[host.agent_id] = SKIP_REASON_BY_HEALTH[host.health_priority]
            member.needs_slow_start = True
            continue
        if member.needs_slow_start and host.breakers[channel_type].status.state == "closed":
            member.needs_slow_start = False
            member.begin_slow_start(now)
        healthiest_members.append(member)
    return healthiest_members


def exclude_outliers(
    call: BaseCall, pool: Pool, channel_type: str, members: list[PoolMember], now: float, unix_time: float
) -> list[PoolMember]:
    """Return `members` without ejected outliers, and without those whose breaker diverts this caller."""
    caller_name = call.request.caller_name
    undiverted_members = [
        member
        for member in members
        if not member.host.breakers[channel_type].is_caller_diverted(caller_name, unix_time)
    ]
    if len(undiverted_members) < len(members):
        members = apply_preference(call, members, undiverted_members, SkipCode.CALLER_DIVERTED)
    active_members = load_balancer.exclude_ejected_members(pool.policy.balancer, members, now)
    if active_members is not members:
        for member in set(members).difference(active_members):
            call.state.skip_reasons[member.host.agent_id] = SkipReason(SkipCode.EJECTED, member.outlier_detector.reason)
    return active_members


def choose_member(call: BaseCall, pool: Pool, members: list[PoolMember], now: float) -> PoolMember:
    """Select one of `members` with the pool's balancer, preferring those that match the request's `prefer`."""
    if preferred_labels := call.request.prefer:
        preferred_members = [member for member in members if member.has_labels(preferred_labels)]
        members = apply_preference(call, members, preferred_members, SkipCode.NOT_PREFERRED)
    return load_balancer.select_member(pool.policy.balancer, members, now)


def apply_preference(
    call: BaseCall, members: list[PoolMember], preferred_members: list[PoolMember], code: SkipCode
) -> list[PoolMember]:
    """Return `preferred_members` and record `code` for the rest. If it is empty, return all `members`."""
    if 0 < len(preferred_members) < len(members):
        record_skip_reason(call, set(members).difference(preferred_members), code)
    return preferred_members or members


def record_skip_reason(call: BaseCall, members: Iterable[PoolMember], code: SkipCode) -> None:
    reason = SkipReason(code)
    for member in members:
        call.state.skip_reasons[member.host.agent_id] = reason
