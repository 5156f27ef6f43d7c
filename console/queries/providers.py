"""The providers of each capability and tool according to the database, and whether each can receive calls."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from protocols.mcp.models import ReplicaTool
from protocols.mcp.wire import SERVER_PREFIX
from registry.models import TOOL_OWNER, TOOL_PREFIX, Endpoint, EndpointCapability


class Provider(NamedTuple):
    agent_id: str
    owner: str
    weight: int
    versions: frozenset[str]  # the schema versions that it accepts
    unavailable_reason: str  # empty if it is available


Providers = dict[str, list[Provider]]  # by capability


def load_providers(**filters: Any) -> Providers:
    """Return the registered providers of each capability.

    This runs on the whole table every few seconds, so it creates no model instances.
    """
    endpoint_fields = ("agent_id", "owner", "operator_weight", "reported_weight", "drained", "leaving", "health")
    capability_fields = ("name", "default_version", "retired_versions")
    columns = *(f"endpoint__{name}" for name in endpoint_fields), *(f"capability__{name}" for name in capability_fields)
    rows = EndpointCapability.objects.filter(endpoint__registered=True, capability__isnull=False, **filters).order_by()
    providers_by_capability: defaultdict[str, dict[str, Provider]] = defaultdict(dict)
    blocked_ids = find_breaker_blocked_ids()
    for *endpoint_values, name, default_version, retired_versions, declared_versions in rows.values_list(
        *columns, "schema_versions"
    ):
        agent_id, owner, operator_weight, reported_weight, drained, leaving, health = endpoint_values
        unavailable_reason = _get_unavailable_reason(drained, leaving, health, agent_id in blocked_ids)
        versions = frozenset(declared_versions or [default_version]) - {"", *retired_versions}
        provider = Provider(agent_id, owner, operator_weight or reported_weight, versions, unavailable_reason)
        providers_by_capability[name][agent_id] = provider
    return {name: sorted(providers.values()) for name, providers in providers_by_capability.items()}


def load_tool_providers(**filters: Any) -> Providers:
    """Return the providers of each tool: the replicas of its MCP server, or else the tool itself."""
    tool_endpoints = Endpoint.objects.filter(owner=TOOL_OWNER, **filters).order_by()
    replica_tools = ReplicaTool.filter_active().filter(tool__endpoint__in=tool_endpoints)
    replicas: defaultdict[str, list[Provider]] = defaultdict(list)
    for row in replica_tools.select_related("replica__endpoint").defer("definition"):
        endpoint = row.replica.endpoint
        unavailable_reason = _get_unavailable_reason(
            endpoint.drained, endpoint.leaving, endpoint.health, endpoint.breaker != "closed"
        )
        provider = Provider(endpoint.agent_id, endpoint.owner, endpoint.weight, frozenset(), unavailable_reason)
        replicas[TOOL_PREFIX + row.name].append(provider)
    providers_by_tool = {}
    for agent_id, url, drained, breaker in tool_endpoints.values_list("agent_id", "url", "drained", "breaker"):
        if replicas[agent_id] and not drained:
            providers_by_tool[agent_id] = sorted(replicas[agent_id], key=lambda replica: replica.unavailable_reason)
        elif url.startswith(SERVER_PREFIX) and not drained:
            providers_by_tool[agent_id] = [build_tool_provider(agent_id, "has no replica")]
        else:
            unavailable_reason = _get_unavailable_reason(drained, False, "", breaker != "closed")
            providers_by_tool[agent_id] = [build_tool_provider(agent_id, unavailable_reason)]
    return providers_by_tool


def build_tool_provider(agent_id: str, unavailable_reason: str = "") -> Provider:
    return Provider(agent_id, TOOL_OWNER, 1, frozenset(), unavailable_reason)


def count_ready(pool: list[Provider]) -> int:
    return sum(not provider.unavailable_reason for provider in pool)


def find_breaker_blocked_ids() -> set[str]:
    """Return the agent ids of endpoints with no closed breaker on any channel.

    The in-process channel is ignored, because only the endpoint's own process can use it.
    """
    tripped_endpoints = Endpoint.objects.filter(registered=True).exclude(breaker="closed").defer("metadata")
    return {
        endpoint.agent_id
        for endpoint in tripped_endpoints
        if all(
            endpoint.breaker_statuses[channel].state != "closed"
            for channel in endpoint.supported_channels
            if channel != "in_process"
        )
    }


@cache
def _get_unavailable_reason(drained: bool, leaving: bool, health: str, is_blocked: bool) -> str:
    if drained or leaving:
        return "is drained" if drained else "is shutting down"
    if health == Endpoint.Health.UNREACHABLE:
        return "is unreachable"
    return "has an open breaker" if is_blocked else ""
