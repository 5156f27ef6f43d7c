"""The call graph: edges run from API keys to the capabilities that they call, and from those to the API keys that
provide them.
"""

from collections import Counter
from math import log10
from typing import NamedTuple

from django.db.models import Q, Sum
from django.urls import reverse
from django.utils import timezone

from agent_reach.dispatch.outcome import FAILED_CALL_CODES
from console import formatting, page_urls
from console.queries.providers import count_ready, load_providers, load_tool_providers
from console.severity import Severity
from console.visualization import graph_layout
from console.visualization.graph_layout import GraphLayout, Link, Node
from registry.models import TOOL_PREFIX
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, Kind, Period

MAX_ROUTES, MAX_OWNERS_PER_CAPABILITY = 40, 4
CRITICAL_FAILURE_RATE = 0.01


class RouteStats(NamedTuple):
    caller: str
    capability: str
    call_count: int
    failed_count: int


class CallGraph(NamedTuple):
    routes: list[RouteStats]
    is_truncated: bool
    layout: GraphLayout


def build_call_graph(search_text: str) -> CallGraph:
    """Build the graph of the last day's busiest routes whose caller or capability name contains `search_text`."""
    rows = stats_queries.query_rows(Kind.ROUTE, Period.HOUR, timezone.now() - DAY).exclude(capability="")
    if search_text:
        rows = rows.filter(Q(caller__icontains=search_text) | Q(capability__icontains=search_text))
    aggregates = {"calls": Sum("count"), "failed": Sum("count", filter=Q(outcome__in=FAILED_CALL_CODES), default=0)}
    route_rows = list(
        rows.values_list("caller", "capability").annotate(**aggregates).order_by("-calls", "caller")[: MAX_ROUTES + 1]
    )
    routes = [RouteStats(*row) for row in route_rows[:MAX_ROUTES]]
    called_capabilities = {route.capability for route in routes}
    providers = load_providers(capability__name__in=called_capabilities)
    providers |= load_tool_providers(agent_id__in=called_capabilities)

    nodes: dict[tuple[str, str], Node] = {}
    links: list[Link] = []

    def add_link(start: tuple[str, str], end: tuple[str, str], css_class: str, width: float, tooltip: str) -> None:
        start_node, end_node = (nodes.setdefault(name, _build_node(*name)) for name in (start, end))
        links.append(Link(start_node, end_node, css_class, width, tooltip))

    for route in routes:
        counts_text = f"{formatting.format_count(route.call_count, 'call')}, {route.failed_count:,} failed"
        tooltip = f"{route.caller} calls {route.capability}\n{counts_text}"
        css_class = Severity.CRITICAL if route.failed_count >= CRITICAL_FAILURE_RATE * route.call_count else "solid"
        width = 1.2 + 0.7 * log10(route.call_count)
        add_link(("api-key", route.caller), ("capability", route.capability), css_class, width, tooltip)
    for name in dict.fromkeys(route.capability for route in routes):
        pool, node = providers.get(name, []), nodes["capability", name]
        node.caption = f"{count_ready(pool)} of {len(pool)} up"
        node.severity = Severity.from_pool(count_ready(pool), len(pool))
        if name.startswith(TOOL_PREFIX):  # a tool has no owning API key
            node.caption = f"tool, {pool[0].unavailable_reason or 'ready'}" if pool else "tool, deleted"
            continue
        for owner, count in Counter(provider.owner for provider in pool).most_common(MAX_OWNERS_PER_CAPABILITY):
            tooltip = f"{owner} provides {name}\n{formatting.format_count(count, 'endpoint')}"
            add_link(("capability", name), ("api-key", owner), "dashed", 1.2, tooltip)

    return CallGraph(routes, len(route_rows) > MAX_ROUTES, graph_layout.lay_out_graph(list(nodes.values()), links))


def _build_node(kind: str, name: str) -> Node:
    url = reverse("calls", query={"caller": name}) if kind == "api-key" else page_urls.get_capability_url(name)
    return Node(kind, name, url, "API key")
