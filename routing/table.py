"""The routing table: a relay's in-memory copy of the registry data that calls need."""

from collections.abc import Callable
from typing import Any

from agent_reach.dispatch.pool import EndpointInfo, Host, Pool, PoolMember, VersionSchemas
from agent_reach.json_schema import discriminators
from agent_reach.json_schema.validator import CompiledSchema
from reach_common import crypto
from reach_common.http.ssrf import Network
from reach_common.secret_forms import collect_endpoint_secrets
from registry import config
from registry.journal import Topic
from registry.models import Capability, CapabilityRequest, Endpoint, Policy, Settings
from registry.replication.follower import ChangedSubjects
from routing.transports.registry import TransportRegistry

RELAYED_CHANNEL_TYPES = ("http", "mq")  # calls on the in_process channel never pass through a relay


class RoutingTable:
    def __init__(self, transports: TransportRegistry) -> None:
        self.transports = transports
        self.pools: dict[str, Pool] = {}  # by capability name and by alias
        self.hosts: dict[str, Host] = {}
        self.pending_tags: set[str] = set()
        self.log_all_until = 0.0
        self.denied_networks: list[Network] = []
        self.new_endpoint_listeners: list[Callable[[Endpoint], None]] = []  # called if a first health check is due
        self.apply_settings(config.Settings())

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        """Read the changed rows, or all rows if given None. Return a function that applies them on the event loop."""
        if changed_subjects is not None:
            return self._load_rows(changed_subjects[Topic.ENDPOINT], changed_subjects[Topic.CAPABILITY])
        settings, log_all_until = Settings.load_current(), Settings.objects.get().log_all_until
        apply_rows = self._load_rows(None, None)

        def apply_all() -> None:
            self.apply_settings(settings)
            self.log_all_until = log_all_until.timestamp() if log_all_until else 0
            apply_rows()

        return apply_all

    def _load_rows(self, agent_ids: set[str] | None, tags: set[str] | None) -> Callable[[], None]:
        """Read the endpoints in `agent_ids` and the capabilities in `tags`. None means all of them."""
        endpoints = [] if agent_ids == set() else _read_endpoints(agent_ids)
        pools, pending_tags = ([], set[str]()) if tags == set() else (_read_pools(tags), _read_pending_tags(tags))

        def apply_rows() -> None:
            if tags is None:
                self._replace_pools(pools, {pool.name for pool in self.pools.values() if not pool.validator})
                self.pending_tags = pending_tags
            else:
                self._replace_pools(pools, tags)
                self.pending_tags = (self.pending_tags - tags) | pending_tags
            affected_agent_ids = set(self.hosts) if agent_ids is None else agent_ids
            for agent_id in affected_agent_ids - {endpoint.agent_id for endpoint, _ in endpoints}:
                if host := self.hosts.pop(agent_id, None):
                    self._remove_from_pools(host, set(host.members))
            for endpoint, token in endpoints:
                self._upsert_host(endpoint, token)

        return apply_rows

    def apply_settings(self, settings: config.Settings) -> None:
        self.settings = settings
        supported_channels = (channel for channel in settings.channels if channel.type in RELAYED_CHANNEL_TYPES)
        self.channels = sorted(supported_channels, key=lambda channel: -channel.priority)
        self.channels_by_type: dict[str, config.ChannelSpec] = {channel.type: channel for channel in self.channels}
        if (denied_networks := settings.parse_deny_networks()) != self.denied_networks:
            self.denied_networks = denied_networks

    def _replace_pools(self, new_pools: list[Pool], names: set[str]) -> None:
        """Replace the pools in `names` with `new_pools`. A pool that remains keeps its members and runtime state."""
        old_pools = {name: pool for name in names if (pool := self.pools.get(name)) and pool.name == name}
        for pool in old_pools.values():
            for name in (pool.name, *pool.aliases):
                if self.pools.get(name) is pool:
                    del self.pools[name]
        for pool in new_pools:
            if old_pool := old_pools.get(pool.name):
                pool.members, pool.has_served_calls = old_pool.members, old_pool.has_served_calls
                pool.retry_budgets, pool.channel_latency = old_pool.retry_budgets, old_pool.channel_latency
            self.pools.update(dict.fromkeys((pool.name, *pool.aliases), pool))

    def _upsert_host(self, endpoint: Endpoint, token: str | None) -> None:
        host = self.hosts.get(endpoint.agent_id)
        info = _build_endpoint_info(endpoint, token)
        is_new = host is None or host.endpoint.registered_at != info.registered_at
        if host is None or host.endpoint.row_id != info.row_id:
            if host:  # the endpoint was purged, and its agent_id reused
                self._remove_from_pools(host, set(host.members))
            host = self.hosts[endpoint.agent_id] = Host(info)
        else:
            host.update_endpoint(info)
        host.token, host.secrets = token, collect_endpoint_secrets(token, endpoint.url, endpoint.health_check_url)
        transports = self.transports.get_transports(info)

        endpoint_capabilities = endpoint.advertised_capabilities.all()
        host.pending_tags = [entry.tag for entry in endpoint_capabilities if not entry.capability]
        approved_entries = {entry.capability.name: entry for entry in endpoint_capabilities if entry.capability}
        self._remove_from_pools(host, host.members.keys() - approved_entries.keys())
        for name, entry in approved_entries.items():
            # The rows can be newer than the journal position. The capability is then loaded by the next poll.
            pool = self.pools.setdefault(name, Pool(name))
            member = host.members.setdefault(name, PoolMember(host, transports, needs_slow_start=pool.has_served_calls))
            member.tag, member.weight, member.transports = entry.tag, info.weight, transports
            member.versions = frozenset(entry.schema_versions)
            pool.members[endpoint.agent_id] = member
        if is_new and endpoint.health_check_url and not endpoint.checked_at:
            for listener in self.new_endpoint_listeners:
                listener(endpoint)

    def _remove_from_pools(self, host: Host, capabilities: set[str]) -> None:
        for name in capabilities:
            del host.members[name]
            if pool := self.pools.get(name):
                pool.members.pop(host.agent_id, None)


def _build_endpoint_info(endpoint: Endpoint, token: str | None) -> EndpointInfo:
    return EndpointInfo(
        agent_id=endpoint.agent_id,
        supported_channels=tuple(endpoint.supported_channels),
        primary_channel=endpoint.primary_channel,
        protocol=endpoint.protocol,
        url=endpoint.url,
        weight=endpoint.weight,
        metadata=endpoint.metadata,
        max_concurrency=endpoint.max_concurrency,
        rate_per_second=endpoint.rate_per_second,
        drained=endpoint.drained,
        leaving=endpoint.leaving,
        health=endpoint.health,
        has_health_check=bool(endpoint.health_check_url),
        is_token_unreadable=bool(endpoint.encrypted_token) and token is None,
        breaker_statuses=endpoint.breaker_statuses,
        row_id=endpoint.pk,
        key_id=endpoint.key_id,
        registered_at=endpoint.registered_at.timestamp(),
    )


def _read_endpoints(agent_ids: set[str] | None) -> list[tuple[Endpoint, str | None]]:
    """Return each registered endpoint with its decrypted token."""
    rows = Endpoint.objects.filter(registered=True).prefetch_related("advertised_capabilities__capability")
    rows = rows if agent_ids is None else rows.filter(agent_id__in=agent_ids)
    return [(row, crypto.decrypt_secret(row.encrypted_token)) for row in rows]


def _read_pools(names: set[str] | None) -> list[Pool]:
    rows = Capability.objects.select_related("policy", "fallback").prefetch_related("aliases", "versions")
    capabilities = list(rows if names is None else rows.filter(name__in=names))
    if not capabilities:
        return []
    relay_policy = Policy.load_relay_wide()
    return [
        Pool(
            name=capability.name,
            aliases=tuple(capability.alias_names),
            description=capability.description,
            idempotent=capability.idempotent,
            default_version=capability.default_version or None,
            retired_versions=frozenset(capability.retired_versions),
            policy=capability.policy.merge_over(relay_policy),
            overrides=frozenset(capability.policy.effective_values),
            fallback=capability.fallback.name if capability.fallback else None,
            schemas_by_version={
                row.version: VersionSchemas(
                    _compile_schema(row.input_schema),
                    None if row.output_schema is None else _compile_schema(row.output_schema),
                )
                for row in capability.versions.all()
            },
        )
        for capability in capabilities
    ]


def _read_pending_tags(tags: set[str] | None) -> set[str]:
    rows = CapabilityRequest.objects.filter(status=CapabilityRequest.Status.PENDING)
    return set((rows if tags is None else rows.filter(tag__in=tags)).values_list("tag", flat=True))


def _compile_schema(schema: dict[str, Any] | bool) -> CompiledSchema:
    return CompiledSchema(
        schema if isinstance(schema, bool) else discriminators.guard_unions(schema, detailed_errors=False)
    )
