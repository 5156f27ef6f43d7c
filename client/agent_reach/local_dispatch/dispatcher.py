"""The process-wide state of in-process calls: the index of local endpoints, and the state machine's collaborators."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random

from agent_reach.concurrency import fork
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.pool import Channel, ChannelConfig, Host, Pool
from agent_reach.drivers.async_driver import AsyncDriver
from agent_reach.drivers.blocking_driver import BlockingDriver
from agent_reach.local_dispatch.affinity import MemoryAffinityStore
from agent_reach.local_dispatch.endpoint import CHANNEL_TYPE, LocalEndpoint
from agent_reach.local_dispatch.pools import LocalPool
from agent_reach.wire.heartbeat import RouteConfig, RouteSnapshot

CHANNELS = (ChannelConfig(CHANNEL_TYPE, CHANNEL_TYPE),)


class LocalRouteSource:
    """A `RouteSource` with one channel and no fallbacks. Other channels and fallbacks are the relay's."""

    def get_channels(self, pool: Pool) -> Sequence[Channel]:
        return CHANNELS

    def get_pool(self, name: str) -> Pool | None:
        return None

    def validate_for_fallback(self, call: BaseCall, pool: Pool) -> str | None:
        return "in-process calls have no fallback"

    def get_unapproved_agent_ids(self, pool: Pool) -> Iterable[str]:
        return ()


class LocalDispatcher:
    """Indexes the local endpoints, and is the state machine's `Observer`.

    Both indexes include aliases. They are copy-on-write, so callers read them without `lock`, which guards the state
    of all pools, breakers and load reports.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard all state. After a fork, another thread may have held the lock, and IDs must not repeat."""
        self.endpoints_by_capability: dict[str, tuple[LocalEndpoint, ...]] = {}
        self.pools_by_capability: dict[str, tuple[LocalPool, ...]] = {}  # one for each deployment
        self.lock = threading.RLock()  # reentrant, because the garbage collector can close a stream at any point
        self.environment = DispatchEnvironment(LocalRouteSource(), self, Random())
        affinity_store = MemoryAffinityStore(self.lock)
        self.async_driver = AsyncDriver(affinity_store=affinity_store, lock=self.lock)
        self.blocking_driver = BlockingDriver(affinity_store=affinity_store, lock=self.lock)
        self._endpoints_by_host: dict[Host, LocalEndpoint] = {}

    def add_endpoint(self, endpoint: LocalEndpoint) -> None:
        with self.lock:
            self._endpoints_by_host[endpoint.host] = endpoint
            self._rebuild_indexes()

    def remove_endpoint(self, endpoint: LocalEndpoint) -> None:
        with self.lock:
            del self._endpoints_by_host[endpoint.host]
            self._rebuild_indexes()

    def apply_snapshot(self, endpoint: LocalEndpoint, snapshot: RouteSnapshot | None) -> None:
        """Store the `snapshot` of `endpoint`. None disables in-process calls to it."""
        with self.lock:
            previous_routes, previous_weight = endpoint.routes, endpoint.host.endpoint.weight
            endpoint.store_snapshot(snapshot)
            if endpoint.routes != previous_routes or endpoint.host.endpoint.weight != previous_weight:
                self._rebuild_indexes()

    def record_attempt(self, call: BaseCall, attempt: Attempt) -> None:
        """Do nothing. A load report marks a call's last attempt, so attempts are reported when their call ends."""

    def record_breaker_transition(self, host: Host, channel_type: str, status: BreakerStatus) -> None:
        if endpoint := self._endpoints_by_host.get(host):
            endpoint.report_breaker_transition(status)

    def _rebuild_indexes(self) -> None:
        endpoints_by_name: defaultdict[str, list[LocalEndpoint]] = defaultdict(list)
        routes_by_pool: defaultdict[LocalPool, list[tuple[LocalEndpoint, RouteConfig]]] = defaultdict(list)
        known_pools = {name: list(pools) for name, pools in self.pools_by_capability.items()}
        for endpoint in self._endpoints_by_host.values():
            names = set(endpoint.registration.capabilities)
            for route in endpoint.routes:
                names.update((route.capability, *route.aliases))
                local_pool = _get_or_add_pool(known_pools.setdefault(route.capability, []), route.capability, endpoint)
                routes_by_pool[local_pool].append((endpoint, route))
            for name in names:
                endpoints_by_name[name].append(endpoint)

        pools_by_name: defaultdict[str, list[LocalPool]] = defaultdict(list)
        for local_pool, routes in routes_by_pool.items():
            local_pool.set_routes(routes)
            for name in (local_pool.pool.name, *local_pool.pool.aliases):
                pools_by_name[name].append(local_pool)
        self.environment.subsets.clear()
        self.pools_by_capability = {name: tuple(pools) for name, pools in pools_by_name.items()}
        self.endpoints_by_capability = {name: tuple(endpoints) for name, endpoints in endpoints_by_name.items()}


def _get_or_add_pool(pools: list[LocalPool], capability: str, endpoint: LocalEndpoint) -> LocalPool:
    """Return the one of `pools` for `endpoint`. Endpoints with a relay URL in common are in the same deployment."""
    for local_pool in pools:
        if local_pool.pool.name == capability and not local_pool.relay_urls.isdisjoint(endpoint.relay_urls):
            local_pool.relay_urls |= endpoint.relay_urls
            return local_pool
    pools.append(LocalPool(capability, endpoint.relay_urls))
    return pools[-1]


local_dispatcher = LocalDispatcher()
fork.register_reset_hook(local_dispatcher.reset)
