"""Selects the endpoint for a call's next attempt on one route, which is a pool and a channel."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.interfaces import Permit, PermitRequest
from agent_reach.dispatch.machine import filters, routes
from agent_reach.dispatch.machine.actions import AcquirePermit, AssignAffinity, PreparatoryAction, ReadAffinity, Wait
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.failures import Failure, FailureCode
from agent_reach.dispatch.outlier_detection import AttemptSample
from agent_reach.dispatch.pool import Channel, HealthPriority, Pool, PoolMember
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason
from agent_reach.dispatch.subsetting import SubsetSelector

MAX_SUBSET_SAMPLES = 12
LONG_EJECTION_TURNS = 10
REQUIRED_LATENCY_MULTIPLE = 1.25  # of the endpoint's EWMA latency


class Selection(Struct):
    member: PoolMember
    candidate_count: int
    permit: Permit | None = None  # committed


# None means that the route has no endpoint for the call.
SelectionStep = Selection | PreparatoryAction | Failure | None
GetMembers = Callable[[], Mapping[str, PoolMember]]  # returns them by agent_id


def select_sole_member(
    call: BaseCall, pool: Pool, channel: Channel, members: Mapping[str, PoolMember], unix_time_offset: float, now: float
) -> Selection | None:
    """Select the only one of `members` if it is eligible and needs no wait, as EndpointSelector would.

    Many pools have one endpoint, and this spares their calls the cost of a selector. None means that one is needed.
    """
    if call.state.has_session_affinity or call.queued_seconds or channel.is_limited:
        return None
    for member in filters.filter_eligible_members(
        call, pool, channel.type, members.values(), {}, now + unix_time_offset
    ):
        if not member.host.is_limited and member.host.throttled_until <= now:
            return Selection(member, 1)
    return None


class _PermitSearch(Struct):
    """The progress of acquiring a permit for one of several candidates."""

    previous_anomalies: dict[PoolMember, AttemptSample | None]  # has a key for each candidate
    available_members: list[PoolMember]  # the candidates that are not known to be at their limit
    probed_member: PoolMember | None = None  # set during a request that does not queue


class EndpointSelector:
    """The selection state of one call on one route.

    Selection starts again after every wait, since the pool may have changed.
    """

    __slots__ = (
        "_backoff_count",
        "_call",
        "_environment",
        "_get_allowed_members",
        "_has_backed_off",
        "_permit_search",
        "_subset",
        "_unix_time_offset",
        "channel",
        "excluded",
        "pool",
        "tried",
    )

    def __init__(
        self,
        call: BaseCall,
        pool: Pool,
        channel: Channel,
        environment: DispatchEnvironment,
        unix_time_offset: float,
        get_allowed_members: GetMembers | None,
    ) -> None:
        self._call, self.pool, self.channel = call, pool, channel
        self._environment, self._unix_time_offset = environment, unix_time_offset
        self._get_allowed_members = get_allowed_members
        self.excluded: dict[PoolMember, SkipReason] = {}
        self.tried: set[PoolMember] = set()  # the members that may have run the call
        self._subset: dict[str, PoolMember] | None = None
        self._permit_search: _PermitSearch | None = None
        self._backoff_count = 0
        self._has_backed_off = False  # since the latest attempt started

    def select_endpoint(self, now: float) -> SelectionStep:
        """Return the first step towards the next attempt."""
        if self._call.state.has_session_affinity:
            return ReadAffinity(self.pool)
        subsets = self._environment.subsets.get_selector(self.pool)
        self._subset = self._sample_subset(subsets, now) if subsets and not self._get_allowed_members else None
        eligible_members = self.get_eligible_members(now, self._subset.values() if self._subset else None)
        return self._select_among(eligible_members, now) if eligible_members else None

    def get_eligible_members(self, now: float, members: Iterable[PoolMember] | None = None) -> list[PoolMember]:
        """Return those of `members` that can take the call. The default is all that the call may use."""
        if members is None:
            members = (self._get_allowed_members() if self._get_allowed_members else self.pool.members).values()
        return filters.filter_eligible_members(
            self._call, self.pool, self.channel.type, members, self.excluded, now + self._unix_time_offset
        )

    def handle_affinity(self, agent_id: str | None, now: float) -> SelectionStep:
        """Select `agent_id`, the session's endpoint. Reassign the session only if that is ineligible or unreachable."""
        call, pool, channel_type = self._call, self.pool, self.channel.type
        member = pool.members.get(agent_id or "")
        is_large_pool = not self._get_allowed_members and self._environment.subsets.get_selector(pool)
        if is_large_pool and member and _is_reachable(member) and self.get_eligible_members(now, [member]):
            return self._select_among([member], now)
        members = self.get_eligible_members(now)
        if not members:
            return None
        if member and member in (list(filter(_is_reachable, members)) or members):
            return self._select_among(
                filters.apply_preference(call, members, [member], SkipCode.SESSION_ELSEWHERE), now
            )
        members = filters.filter_by_health_priority(call, channel_type, members, now)
        members = filters.exclude_outliers(call, pool, channel_type, members, now, now + self._unix_time_offset)
        return AssignAffinity(pool, agent_id, filters.choose_member(call, pool, members, now).host.agent_id)

    def handle_permit(self, permit: Permit | None, now: float) -> SelectionStep:
        """Commit `permit` if its member is still a good choice. Otherwise roll it back, and continue the selection."""
        search = self._permit_search
        assert search
        if permit is None and search.probed_member:
            filters.record_skip_reason(self._call, [search.probed_member], SkipCode.AT_LIMIT)
            search.available_members.remove(search.probed_member)
            return self._request_permit(search, now)
        if permit is None:
            return self.select_endpoint(now)
        if not self._is_still_candidate(permit.member, search, now):
            permit.rollback()
            return self.select_endpoint(now)
        return self._confirm_selection(permit.member, len(search.previous_anomalies), permit, now)

    def _sample_subset(self, subsets: SubsetSelector, now: float) -> dict[str, PoolMember] | None:
        """Return the subset of a sampled member that is eligible, healthy and has capacity.

        Return None if the whole pool must be considered.
        """
        request = self._call.request
        if request.pinned_agent_id:
            return subsets.subset_by_agent_id.get(request.pinned_agent_id)
        for _ in range(MAX_SUBSET_SAMPLES):
            agent_id = subsets.sample_agent_id()
            subset = subsets.subset_by_agent_id[agent_id]
            member = subset[agent_id]
            is_ready = member.host.health_priority is HealthPriority.READY and member.host.throttled_until <= now
            is_preferred = member not in self.tried and member.has_labels(request.prefer or {})
            if (
                is_ready
                and is_preferred
                and self.get_eligible_members(now, [member])
                and self._has_capacity(member, now)
            ):
                return subset
        return None

    def _select_among(self, eligible_members: list[PoolMember], now: float) -> SelectionStep:
        call, pool, channel = self._call, self.pool, self.channel
        candidates = eligible_members
        if len(candidates) > 1:
            candidates = filters.exclude_throttled_members(call, candidates, now)
            candidates = filters.filter_by_health_priority(call, channel.type, candidates, now)
            if self.tried:
                candidates = [member for member in candidates if member not in self.tried] or candidates
        # Each filter keeps either only preferred members or none, so the first candidate represents them all.
        if candidates[0].host.throttled_until > now:
            return self._wait_for_retry_after(eligible_members, now)
        if candidates[0] in self.tried and not self._has_backed_off:
            return self._back_off(now)
        if len(candidates) > 1:
            unix_time = now + self._unix_time_offset
            candidates = filters.exclude_outliers(call, pool, channel.type, candidates, now, unix_time)
        if self._environment.admission and (channel.is_limited or _has_limited_host(candidates)):
            return self._begin_permit_search(candidates, now)
        return self._confirm_selection(filters.choose_member(call, pool, candidates, now), len(candidates), None, now)

    def _wait_for_retry_after(self, members: list[PoolMember], now: float) -> SelectionStep:
        """Wait for the first of the throttled `members`, unless a fallback can serve the call now."""
        call = self._call
        may_leave_pool = not (call.state.has_session_affinity or self.tried)
        if may_leave_pool and routes.has_fallback(call, self.pool, self._environment.routes):
            filters.record_skip_reason(call, members, SkipCode.THROTTLED)
            return None
        available_at = min(member.host.throttled_until for member in members)
        if available_at >= call.deadline:
            return Failure(FailureCode.THROTTLED, retry_after_seconds=available_at - now)
        return Wait(available_at)

    def _back_off(self, now: float) -> Wait | None:
        retry_at = now + self.pool.policy.retry_backoff.get_delay_seconds(self._backoff_count)
        if retry_at >= self._call.deadline:
            return None
        self._backoff_count += 1
        self._has_backed_off = True
        return Wait(retry_at)

    def _confirm_selection(
        self, member: PoolMember, candidate_count: int, permit: Permit | None, now: float
    ) -> Selection | Failure:
        if self._call.queued_seconds and self._has_queued_too_long(member, now):
            if permit:
                permit.rollback()
            return Failure(FailureCode.QUEUE_TIMEOUT)
        if permit:
            permit.commit()
        self._has_backed_off = False
        return Selection(member, candidate_count, permit)

    def _has_queued_too_long(self, member: PoolMember, now: float) -> bool:
        """Return whether queueing has left too little of the deadline for `member` to respond.

        Under sustained overload the oldest call always has the least time left, so sending it would waste every permit.
        """
        call = self._call
        required_seconds = REQUIRED_LATENCY_MULTIPLE * member.latency_stats[call.request.stream].ewma_seconds
        return call.queued_seconds > required_seconds / 10 and call.deadline - now < required_seconds

    def _has_capacity(self, member: PoolMember, now: float) -> bool:
        admission = self._environment.admission
        return not (admission and member.host.is_limited) or admission.has_capacity(self._call, member, now)

    def _begin_permit_search(self, candidates: list[PoolMember], now: float) -> AcquirePermit:
        available_members = [member for member in candidates if self._has_capacity(member, now)]
        filters.record_skip_reason(self._call, set(candidates).difference(available_members), SkipCode.AT_LIMIT)
        previous_anomalies = {member: member.outlier_detector.last_anomaly for member in candidates}
        self._permit_search = _PermitSearch(previous_anomalies, available_members)
        return self._request_permit(self._permit_search, now)

    def _request_permit(self, search: _PermitSearch, now: float) -> AcquirePermit:
        """Ask for the balancer's choice among the available members, or else queue at all candidates."""
        members, search.probed_member = list(search.previous_anomalies), None
        if search.available_members and len(members) > 1:
            search.probed_member = filters.choose_member(self._call, self.pool, search.available_members, now)
            members = [search.probed_member]
        may_queue = search.probed_member is None
        return AcquirePermit(PermitRequest(self.pool, self.channel, members, may_queue, self._snapshot_members))

    def _get_current_members(self, now: float) -> list[PoolMember]:
        """Return the eligible members after a wait. The subset is a copy, so it may have members that have left."""
        if self._subset is None:
            return self.get_eligible_members(now)
        members = (member for agent_id, member in self._subset.items() if self.pool.members.get(agent_id) is member)
        return self.get_eligible_members(now, members)

    def _snapshot_members(self, now: float) -> dict[PoolMember, object]:
        """Return the state that determined the candidates, so that a change during a wait can be detected."""
        return {
            member: (
                member.host.health_priority,
                member.host.throttled_until > now,
                member.outlier_detector.ejection_turns > LONG_EJECTION_TURNS,
            )
            for member in self._get_current_members(now)
        }

    def _is_still_candidate(self, member: PoolMember, search: _PermitSearch, now: float) -> bool:
        if member not in self._get_current_members(now) or member.host.throttled_until > now:
            return False
        # An endpoint that has started to fail releases its permits fastest, and would receive the whole queue.
        detector = member.outlier_detector
        is_newly_ejected = (
            detector.last_anomaly is not search.previous_anomalies[member] and detector.ejection_turns >= 1
        )
        return not (is_newly_ejected and len(search.previous_anomalies) > 1 and self.pool.policy.balancer == "adaptive")


def _is_reachable(member: PoolMember) -> bool:
    return member.host.health_priority is not HealthPriority.UNREACHABLE


def _has_limited_host(members: list[PoolMember]) -> bool:
    return any([member.host.is_limited for member in members])  # noqa: C419  # faster than a generator
