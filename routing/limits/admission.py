"""Acquires the endpoint and channel permits for one attempt."""

import time

from agent_reach.dispatch.interfaces import PermitRequest, RefusalError
from agent_reach.dispatch.pool import PoolMember
from reach_common.errors import Problem
from routing.call import Call
from routing.limits.limiter import Limiter, LimitScope
from routing.limits.registry import LimiterRegistry
from routing.table import RoutingTable

UNLIMITED_CONCURRENCY = 10**9  # a limiter with this limit only counts calls
RESPONSE_JITTER_SECONDS = 0.02


class AttemptPermit:
    """The relay's `Permit`: one permit from each of `limiters`."""

    __slots__ = ("_registry", "limiters", "member")

    def __init__(self, registry: LimiterRegistry, member: PoolMember, limiters: list[Limiter]) -> None:
        self._registry, self.member, self.limiters = registry, member, limiters

    def commit(self) -> None:
        for limiter in self.limiters:
            self._registry.commit_permit(limiter)

    def release(self) -> None:
        for limiter in self.limiters:
            self._registry.release_permit(limiter)

    def rollback(self) -> None:
        for limiter in self.limiters:
            self._registry.rollback_permit(limiter)


class LimiterAdmission:
    """The relay's `Admission`. It acquires all the permits for an attempt, or none of them."""

    def __init__(self, registry: LimiterRegistry, table: RoutingTable) -> None:
        self._registry, self._table = registry, table

    def has_capacity(self, call: Call, member: PoolMember, now: float) -> bool:
        limiter = self._get_endpoint_limiter(call, member)
        return not limiter or self._registry.may_have_capacity(limiter, now)

    async def acquire_permit(self, call: Call, request: PermitRequest) -> AttemptPermit | None:
        try:
            permit = await self._acquire_endpoint_permit(call, request)
            if permit is None:
                return None
            is_complete = False
            try:
                is_complete = await self._acquire_channel_permits(call, request, permit)
            finally:
                if not is_complete:
                    permit.rollback()
        except Problem as problem:
            raise RefusalError(problem) from None
        return permit if is_complete else None

    async def _acquire_endpoint_permit(self, call: Call, request: PermitRequest) -> AttemptPermit | None:
        registry = self._registry
        members_by_limiter: dict[Limiter, PoolMember] = {}
        for member in request.members:
            limiter = self._get_endpoint_limiter(call, member)
            if limiter is None:
                return AttemptPermit(registry, member, [])
            members_by_limiter[limiter] = member
        limiters = list(members_by_limiter)
        if request.may_queue:
            initial_state = self._snapshot_state(call, request)
            agent_ids = [member.host.agent_id for member in request.members]
            limiter = await registry.acquire_permit(
                limiters, call, agent_ids, lambda: self._snapshot_state(call, request) == initial_state
            )
        else:
            limiter = limiters[0] if await registry.try_acquire_permit(limiters[0], call) else None
        return AttemptPermit(registry, members_by_limiter[limiter], [limiter]) if limiter else None

    def _snapshot_state(self, call: Call, request: PermitRequest) -> list[tuple[object, ...]]:
        """Return the state that the choice of limiters depends on. This also applies changed limits to the limiters."""
        member_states = request.snapshot_members(time.monotonic())
        return [(member, state, self._get_endpoint_limiter(call, member)) for member, state in member_states.items()]

    async def _acquire_channel_permits(self, call: Call, request: PermitRequest, permit: AttemptPermit) -> bool:
        """Add the channel's permits to `permit`. Return False if the channel's limits changed during a wait."""
        member = permit.member
        limiters = self._get_channel_limiters(call, request, member)

        def is_still_valid() -> bool:
            if self._get_channel_limiters(call, request, member) != limiters:
                return False
            # The endpoint's share of the channel may have shrunk since that permit was acquired.
            return not any(
                limiter.acquired_count > (limiter.max_concurrency or UNLIMITED_CONCURRENCY)
                for limiter in limiters[:-1]
                if limiter in permit.limiters
            )

        for limiter in limiters:
            if not await self._registry.acquire_permit([limiter], call, [member.host.agent_id], is_still_valid):
                return False
            permit.limiters.append(limiter)
        return not limiters or is_still_valid()

    def _get_endpoint_limiter(self, call: Call, member: PoolMember) -> Limiter | None:
        endpoint = member.host.endpoint
        return self._registry.get_limiter_for_call(
            call, LimitScope.ENDPOINT, endpoint.agent_id, endpoint.max_concurrency, endpoint.rate_per_second
        )

    def _get_channel_limiters(self, call: Call, request: PermitRequest, member: PoolMember) -> list[Limiter]:
        """Return the limiter of the endpoint's share of the channel, if any, and then the channel's own."""
        # Read the current settings, since the limits can change while the call is queued.
        channel = self._table.channels_by_type.get(request.channel.type)
        if channel is None or not channel.is_limited:
            return []
        share = channel.max_concurrency and self._compute_channel_share(call, request, member, channel.max_concurrency)
        get_limiter = self._registry.get_limiter_for_call
        limiters = (
            get_limiter(call, LimitScope.CHANNEL_SHARE, f"{channel.name} for {member.host.agent_id}", share, None),
            get_limiter(call, LimitScope.CHANNEL, channel.name, channel.max_concurrency, channel.rate_per_second),
        )
        return [limiter for limiter in limiters if limiter]

    def _compute_channel_share(
        self, call: Call, request: PermitRequest, member: PoolMember, max_concurrency: int
    ) -> int:
        """Return how many of a channel's permits `member` may hold, so that a hung endpoint cannot starve the rest."""
        host, stats, now = member.host, member.latency_stats[call.request.stream], time.monotonic()
        is_responding = now - host.responded_at < 2 * stats.ewma_seconds + RESPONSE_JITTER_SECONDS
        if is_responding or len(self._table.hosts) == 1:
            return UNLIMITED_CONCURRENCY
        wait_seconds = now - max(host.responded_at, host.busy_since) if host.in_flight else 0
        base_timeout_seconds = request.pool.get_base_timeout_seconds(request.channel, call.request.priority)
        if stats.percentiles.is_abnormal_wait(wait_seconds, base_timeout_seconds):
            return max(1, max_concurrency // 2)
        return max(1, max_concurrency - max(1, max_concurrency // 10))
