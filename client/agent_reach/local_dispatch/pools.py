"""The pools of in-process calls, and the conditions under which a call may bypass the relay."""

from functools import cached_property
from typing import TYPE_CHECKING, get_args, get_type_hints

from agent_reach.call_context import Call
from agent_reach.dispatch.pool import Pool, PoolMember, VersionSchemas
from agent_reach.local_dispatch.endpoint import CHANNEL_TYPE, AcceptedCalls, LocalEndpoint
from agent_reach.transports.in_process import InProcessTransport
from agent_reach.wire.heartbeat import CallerGrants, RouteConfig
from agent_reach.wire.policy import BackoffConfig, Policy, TimeoutConfig
from agent_reach.wire.types import MAX_HOPS, ReachRequest

if TYPE_CHECKING:  # jsonschema is slow to import, so it is loaded on demand
    from agent_reach.json_schema.validator import CompiledSchema

BALANCERS = get_args(get_type_hints(Policy)["balancer"])
_ALL_CALLS = AcceptedCalls.ALL  # avoids a slow enum lookup on every call


class LocalMember(PoolMember):
    """A local endpoint's membership in the pool of `route.capability`. Its statistics outlive a change of `route`."""

    def __init__(self, endpoint: LocalEndpoint, route: RouteConfig) -> None:
        self.endpoint, self.route = endpoint, route
        self.transport = InProcessTransport(endpoint.handler, endpoint.active_attempts, self._get_result_schema)
        super().__init__(endpoint.host, {CHANNEL_TYPE: self.transport})
        self.update_route(route)

    def update_route(self, route: RouteConfig) -> None:
        if route is not self.route:
            vars(self).pop("schemas_by_version", None)
        self.route, self.tag, self.versions = route, route.tag, frozenset(route.versions)
        self.weight = self.host.endpoint.weight

    @cached_property
    def schemas_by_version(self) -> dict[str, VersionSchemas]:
        """The enforced schemas. They are compiled by the first call that needs them."""
        if not self.route.schemas:
            return {}
        from agent_reach.json_schema.validator import CompiledSchema

        return {
            version: VersionSchemas(CompiledSchema(payload), None if result is None else CompiledSchema(result))
            for version, (payload, result) in self.route.schemas.items()
        }

    def _get_result_schema(self, version: str) -> "CompiledSchema | None":
        schemas = self.schemas_by_version.get(version)
        return schemas.result if schemas else None

    def authorize_call(self, request: ReachRequest, key_digest: str, parent: Call | None) -> CallerGrants | None:
        """Return the caller's grants if `request` may use this member without the relay, and otherwise None.

        The relay then uses another channel or reports the error, so that each error is worded in one place.
        """
        endpoint, route = self.endpoint, self.route
        snapshot = endpoint.snapshot
        caller = snapshot.callers.get(key_digest) if snapshot else None
        if not (snapshot and caller and route.capability in caller.reaches):
            return None
        if endpoint.is_dormant and endpoint.is_snapshot_expired():
            return None
        accepted_calls = endpoint.accepted_calls
        if accepted_calls is not _ALL_CALLS and not (parent and accepted_calls is AcceptedCalls.NESTED):
            return None
        if parent and parent.hops >= MAX_HOPS:
            return None
        if request.channels and snapshot.channel not in request.channels and CHANNEL_TYPE not in request.channels:
            return None
        version = request.schema_version or route.default_version
        if version and version not in self.versions:  # only an endpoint's own versions have schemas in its snapshot
            return None
        # Only the relay knows the usage of limits, and the sessions and metadata of endpoints in other processes.
        if endpoint.has_relay_channel and (caller.is_limited or endpoint.has_limits):
            return None
        if route.is_relayed and (request.session or route.sticky_session):
            return None
        if route.is_relayed and request.prefer and not self.has_labels(request.prefer):
            return None
        return caller


class LocalPool:
    """The local endpoints of one capability, in the deployment of `relay_urls`. `members` is copy-on-write."""

    def __init__(self, capability: str, relay_urls: frozenset[str]) -> None:
        self.pool = Pool(capability)
        self.relay_urls = relay_urls
        self.members: dict[str, LocalMember] = {}  # by agent_id

    def set_routes(self, routes: list[tuple[LocalEndpoint, RouteConfig]]) -> None:
        """Replace the members with the endpoints in `routes`. The route of the last one supplies the policy."""
        previous_members = {member.endpoint: member for member in self.members.values()}
        members = {}
        for endpoint, route in routes:
            member = members[endpoint.host.agent_id] = previous_members.get(endpoint) or LocalMember(endpoint, route)
            member.update_route(route)
        self.members = members
        pool, route = self.pool, routes[-1][1]
        pool.members = dict(members)
        pool.aliases, pool.idempotent = tuple(route.aliases), route.idempotent
        pool.default_version, pool.policy = route.default_version, _build_policy(route)


def _build_policy(route: RouteConfig) -> Policy:
    """Settings that `route` lacks keep their defaults, as does a balancer that this release does not know."""
    defaults = Policy()
    return Policy(
        balancer=route.balancer if route.balancer in BALANCERS else defaults.balancer,  # type: ignore[arg-type]
        sticky_session=route.sticky_session,
        max_attempts=route.max_attempts,
        retry_backoff=BackoffConfig(*route.retry_backoff) if route.retry_backoff else defaults.retry_backoff,
        circuit_breaker=route.breaker,
        timeout=TimeoutConfig(base_timeout_ms=route.base_timeout_ms),
    )
