"""Predicts which callers would break if an endpoint were drained or a schema version retired.

The dispatcher's fallback selection needs a live call, its payload and the relay's pools, and a prediction has only
database rows. So `_get_fallback_chain` mirrors `find_next_pool`, and `_iter_eligible_pools` mirrors the version choice
of `TableRouteSource.validate_for_fallback`.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import Max, Sum
from django.utils import timezone

from console import formatting
from console.queries.providers import (
    Provider,
    Providers,
    build_tool_provider,
    find_breaker_blocked_ids,
    load_providers,
    load_tool_providers,
)
from protocols.mcp.models import ReplicaTool
from registry.models import TOOL_OWNER, TOOL_PREFIX, Capability, Endpoint
from routing.observability import stats_queries
from routing.observability.stats_queries import Kind, Period
from toolbox.models import Tool

RECENT_CALLER_WINDOW = timedelta(days=7)  # callers inactive for longer are not reported as affected


Fallbacks = dict[str, tuple[str, str]]  # capability -> (its fallback, the fallback's default version)


class CallerRoute(NamedTuple):
    """One caller's recent calls to one version of a capability, and the effect of a proposed change on them."""

    caller: str
    capability: str
    version: str
    call_count: int
    last_at: datetime
    would_break: bool = True
    impact: str = ""


def load_recent_routes(**filters: Any) -> list[CallerRoute]:
    """Return the routes with successful calls within `RECENT_CALLER_WINDOW`, busiest first."""
    rows = stats_queries.query_rows(
        Kind.ROUTE, Period.HOUR, timezone.now() - RECENT_CALLER_WINDOW, outcome="ok", **filters
    )
    grouped_rows = rows.values_list("caller", "capability", "version").annotate(calls=Sum("count"), last=Max("start"))
    return [CallerRoute(*row) for row in grouped_rows.order_by("-calls")]


def predict_drain_impact(endpoint: Endpoint) -> list[CallerRoute]:
    """Return the recent routes that `endpoint` serves, directly or as an active fallback.

    Each has the effect of draining the endpoint. Routes that would break come first.
    """
    served_capabilities = (
        {endpoint.agent_id}
        if endpoint.owner == TOOL_OWNER
        else set(ReplicaTool.list_served_pool_names(endpoint.agent_id))
    )
    served_capabilities.update(
        Capability.objects.filter(endpoint_capabilities__endpoint=endpoint).values_list("name", flat=True)
    )
    fallbacks = _load_fallbacks()
    requested_capabilities = served_capabilities | {
        name for name in fallbacks if served_capabilities.intersection(_get_fallback_chain(name, fallbacks))
    }
    reachable_capabilities = {link for name in requested_capabilities for link in _get_fallback_chain(name, fallbacks)}
    providers = load_providers(capability__name__in=reachable_capabilities)
    providers |= load_tool_providers(agent_id__in=reachable_capabilities)
    if endpoint.owner == TOOL_OWNER:  # draining a tool also removes its replicas from the pool
        providers[endpoint.agent_id] = [build_tool_provider(endpoint.agent_id)]
    routes = []
    for route in load_recent_routes(capability__in=requested_capabilities):
        own_pool = providers.get(route.capability, [])
        # Calls that a fallback served are recorded under its version, and return to the primary pool once it is ready.
        if (
            route.version
            and _get_ready_agent_ids(own_pool, endpoint)
            and not any(route.version in provider.versions for provider in own_pool)
        ):
            continue
        uses_endpoint, alternatives_text = False, ""
        for name, eligible_providers in _iter_eligible_pools(route, providers, fallbacks):
            uses_endpoint |= any(provider.agent_id == endpoint.agent_id for provider in eligible_providers)
            if other_ready_ids := _get_ready_agent_ids(eligible_providers, endpoint):
                alternatives_text = (
                    formatting.format_list(other_ready_ids, 3) if name == route.capability else f"the fallback {name}"
                )
                break
        if uses_endpoint and alternatives_text:
            routes.append(route._replace(would_break=False, impact=f"Calls will go to {alternatives_text}."))
        elif uses_endpoint:
            version_text = f" for version {route.version}" if route.version else ""
            routes.append(route._replace(impact=f"No other healthy provider{version_text}."))
    return sorted(routes, key=lambda route: not route.would_break)


def find_unique_metadata(endpoint: Endpoint) -> dict[str, Any]:
    """Return the metadata labels of `endpoint` that no healthy peer has."""
    peers = Endpoint.objects.filter(
        advertised_capabilities__capability__endpoint_capabilities__endpoint=endpoint, registered=True, drained=False
    )
    healthy_peers = peers.exclude(health=Endpoint.Health.UNREACHABLE).exclude(pk=endpoint.pk)
    blocked_ids = find_breaker_blocked_ids()
    peer_metadata = [
        metadata
        for agent_id, metadata in healthy_peers.values_list("agent_id", "metadata")
        if agent_id not in blocked_ids
    ]
    labels: dict[str, Any] = endpoint.metadata
    return {
        name: value
        for name, value in labels.items()
        if all((name, value) not in peer_labels.items() for peer_labels in peer_metadata)
    }


def _load_fallbacks() -> Fallbacks:
    capability_fallbacks = Capability.objects.exclude(fallback=None).values_list(
        "name", "fallback__name", "fallback__default_version"
    )
    tool_fallbacks = Tool.objects.exclude(fallback="").values_list("name", "fallback")
    return {name: (fallback, default_version) for name, fallback, default_version in capability_fallbacks} | {
        TOOL_PREFIX + name: (TOOL_PREFIX + fallback, "") for name, fallback in tool_fallbacks
    }


def _get_fallback_chain(name: str, fallbacks: Fallbacks) -> list[str]:
    """Return the capability `name` followed by its fallbacks, in the order in which a call tries them."""
    chain = [name]
    while chain[-1] in fallbacks and fallbacks[chain[-1]][0] not in chain:
        chain.append(fallbacks[chain[-1]][0])
    return chain


def _iter_eligible_pools(
    route: CallerRoute, providers: Providers, fallbacks: Fallbacks
) -> Iterator[tuple[str, list[Provider]]]:
    """Yield each capability in the fallback chain of `route`, with its providers that accept the call's version."""
    default_versions = dict(fallbacks.values())
    for name in _get_fallback_chain(route.capability, fallbacks):
        pool, version = providers.get(name, []), route.version
        if name != route.capability and not any(version in provider.versions for provider in pool):
            version = default_versions[name]
        yield name, [provider for provider in pool if version in {"", *provider.versions}]


def _get_ready_agent_ids(providers: list[Provider], excluded_endpoint: Endpoint) -> list[str]:
    return [
        provider.agent_id
        for provider in providers
        if not provider.unavailable_reason and provider.agent_id != excluded_endpoint.agent_id
    ]
