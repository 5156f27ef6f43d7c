"""The order in which an undelivered call tries routes: each channel of its pool, then those of each fallback pool."""

from collections.abc import Sequence
from typing import Any

from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.interfaces import RouteSource
from agent_reach.dispatch.pool import Channel, Pool
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason


def get_ordered_channels(call: BaseCall, pool: Pool, routes: RouteSource[Any]) -> Sequence[Channel]:
    """Return the channels that `call` may use, in the order to try them."""
    if pool.validator:
        return (pool.validator.channel,)
    channels, allowed_names = routes.get_channels(pool), call.request.channels
    if call.request.strategy == "fastest":
        channels = sorted(channels, key=lambda channel: pool.channel_latency.get_seconds(channel.type, call.started_at))
    if allowed_names is None:
        return channels
    return [channel for channel in channels if channel.type in allowed_names or channel.name in allowed_names]


def has_fallback(call: BaseCall, pool: Pool, routes: RouteSource[Any]) -> bool:
    fallback = _get_fallback(call, pool, routes)
    return bool(fallback and fallback.members)


def find_next_pool(call: BaseCall, pool: Pool, routes: RouteSource[Any]) -> Pool | None:
    """Return the first pool in the fallback chain of `pool` for which `call` is valid, or None."""
    state = call.state
    while True:
        for agent_id in routes.get_unapproved_agent_ids(pool):
            state.skip_reasons.setdefault(agent_id, SkipReason(SkipCode.PENDING_APPROVAL))
        fallback = _get_fallback(call, pool, routes)
        if fallback is None or fallback.name in state.visited_pools:
            return None
        pool = state.visited_pools[fallback.name] = fallback
        error_text = routes.validate_for_fallback(call, pool)
        if error_text is None:
            return pool
        state.skip_reasons[f"the fallback {pool.name}"] = SkipReason(SkipCode.FALLBACK_INVALID, error_text)


def _get_fallback(call: BaseCall, pool: Pool, routes: RouteSource[Any]) -> Pool | None:
    return routes.get_pool(pool.fallback) if pool.fallback and call.request.allow_fallback else None
