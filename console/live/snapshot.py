"""The state of the live pages at one instant.

Each region is queried and rendered once, however many connections show it.
"""

from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

from django.template.loader import render_to_string
from django.utils import timezone

from console import charts
from console.live.fragments import Fragments
from console.permissions import Permissions
from console.queries import routing_table
from console.queries.fleet_status import FleetStatus
from console.queries.overview_stats import OverviewStats
from console.queries.recent_activity import MAX_ITEMS_PER_KIND, RecentActivity
from console.queries.routing_table import TableFilter
from console.queries.status_summary import summarize_status
from registry.models import Settings

MAX_SHOWN_ITEMS = 6  # per list of recent activity or pending requests
MAX_SHOWN_FINDINGS = 8


class ViewState(NamedTuple):
    """The parameters that determine what one live page shows."""

    table_filter: TableFilter
    permissions: Permissions = Permissions()
    new_since: datetime | None = None  # set only for the overview, which lists recent activity

    def format_new_since(self) -> str:
        """Return `new_since` as the string that the page sends back for `parse_new_since`."""
        return str(self.new_since.timestamp()) if self.new_since else ""

    def get_websocket_url(self) -> str:
        since_parameter = f"&since={self.format_new_since()}" if self.new_since else ""
        return f"/live?{self.table_filter.to_query_string()}{since_parameter}"


def parse_new_since(text: str) -> datetime | None:
    """Parse `text` as a Unix timestamp. Return None if it is invalid."""
    try:
        return datetime.fromtimestamp(float(text), UTC)
    except (ValueError, OverflowError, OSError):
        return None


class Snapshot:
    def __init__(self, stats: OverviewStats | None = None) -> None:
        """Load the fleet status. Passing the `stats` of an earlier snapshot skips the expensive statistics queries."""
        self.stats = stats or OverviewStats()
        self.fleet = FleetStatus.load(Settings.load_current())
        self._regions: dict[Hashable, dict[str, str]] = {}

    def render_fragments(self, view: ViewState) -> Fragments:
        fleet, stats = self.fleet, self.stats
        with timezone.override(fleet.settings.get_time_zone()):
            build_table_context = partial(routing_table.build_table_context, fleet, stats, view.table_filter)
            regions = [
                self._render_region("stale_banner", None, dict),
                self._render_region("routing_table", view.table_filter, build_table_context),
            ]
            if view.new_since:
                activity = self._recent_activity.filter_since(view.new_since)
                activity_context = {"activity": activity, "max_loaded_items": MAX_ITEMS_PER_KIND}
                action_context = {"permissions": view.permissions, "max_shown_findings": MAX_SHOWN_FINDINGS}
                regions += [
                    self._render_region("status", None, self._build_status_context),
                    self._render_region("action_items", view.permissions, lambda: action_context),
                    self._render_region("activity", tuple(map(len, activity)), lambda: activity_context),
                ]
        return Fragments(*regions)

    @cached_property
    def _recent_activity(self) -> RecentActivity:
        return RecentActivity.load()

    def _build_status_context(self) -> dict[str, Any]:
        failover_stats = self.stats.failover_stats
        series = {"failed": failover_stats.failed_by_hour, "recovered": failover_stats.recovered_by_hour}
        chart = charts.build_bar_chart(self.stats.day_axis, series)
        return {
            "status_summary": summarize_status(self.fleet),
            "stats_loaded_at": self.stats.now,
            "failover_stats": failover_stats,
            "chart": chart,
        }

    def _render_region(
        self, name: str, variant: Hashable, build_context: Callable[[], dict[str, Any]]
    ) -> dict[str, str]:
        """Render the template of the region `name` and return its fragments, cached by `name` and `variant`."""
        if (name, variant) not in self._regions:
            region = self._regions[name, variant] = {}
            common_context = {"region": region, "fleet": self.fleet, "max_shown_items": MAX_SHOWN_ITEMS}
            render_to_string(f"console/live/{name}.html", common_context | build_context())
        return self._regions[name, variant]
