"""Gives the state machine its routes from the routing table."""

from collections.abc import Sequence

from agent_reach.dispatch.pool import Channel, Pool
from reach_common.errors import Problem
from routing.call import Call
from routing.table import RoutingTable
from routing.validation import validate_version_and_payload


class TableRouteSource:
    """The relay's `RouteSource`."""

    def __init__(self, table: RoutingTable) -> None:
        self._table = table

    def get_channels(self, pool: Pool) -> Sequence[Channel]:
        return self._table.channels

    def get_pool(self, name: str) -> Pool | None:
        return self._table.pools.get(name)

    def validate_for_fallback(self, call: Call, pool: Pool) -> str | None:
        """Use the requested version if `pool` supports it, or else the pool's default.

        No grant is required, since an operator configured the fallback.
        """
        version = call.request.schema_version
        try:
            validate_version_and_payload(call, pool, version if version in pool.get_supported_versions() else None)
        except Problem as problem:
            return problem.log_detail
        return None

    def get_unapproved_agent_ids(self, pool: Pool) -> list[str]:
        tags = self._table.pending_tags & {pool.name, *pool.aliases}
        if not tags:
            return []
        return [agent_id for agent_id, host in self._table.hosts.items() if not tags.isdisjoint(host.pending_tags)]
