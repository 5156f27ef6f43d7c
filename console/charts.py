"""SVG charts. Paths use bucket indexes for x and 0 to `HEIGHT` for y, and are stretched to fit. Text is positioned in
percent, so it is not distorted.

`data-tooltips` holds one tooltip per equal-width column, which tooltips.js shows under the pointer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil, floor, log10
from typing import NamedTuple

from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from console.severity import Severity
from routing.observability.stats_queries import DAY, TimeBuckets

HEIGHT = 100
DEFAULT_TICK_COUNT = 4


class Tick(NamedTuple):
    position: str  # a percentage, such as "25%"
    label: str


class EventMarker(NamedTuple):
    position: str
    severity: Severity
    tooltip: str


@dataclass(frozen=True)
class TimeAxis(TimeBuckets):
    tick_interval: timedelta

    def get_offset(self, timestamp: datetime) -> float:
        """Return the position of `timestamp` on the axis, in buckets."""
        return (timestamp - self.since) / self.step

    def format_position(self, timestamp: datetime) -> str:
        """Return the position of `timestamp` as a percentage of the axis length."""
        return f"{100 * self.get_offset(timestamp) / self.count:.2f}%"

    def format_bucket_labels(self) -> list[str]:
        """Return the local start time of each bucket, for its tooltip."""
        time_format = "%H:%M" if self.step * self.count <= DAY else "%b %d, %H:%M"
        return [f"{timezone.localtime(self.since + self.step * index):{time_format}}" for index in range(self.count)]

    def build_ticks(self) -> list[Tick]:
        """Return a tick at each multiple of `tick_interval` from local midnight."""
        tick_time, ticks = timezone.localtime(self.since).replace(hour=0, minute=0), []
        while (offset := self.get_offset(tick_time)) < self.count * 0.98:
            if offset > self.count * 0.02:
                label = f"{tick_time:%H:%M}" if self.tick_interval < DAY else f"{tick_time:%b} {tick_time.day}"
                ticks.append(Tick(self.format_position(tick_time), label))
            tick_time += self.tick_interval
        return ticks


class Chart(NamedTuple):
    """The data that `partials/chart.html` renders."""

    axis: TimeAxis
    shapes: list[tuple[str, str]]  # (CSS class, SVG path)
    y_ticks: list[Tick]
    tooltips: str
    markers: Sequence[EventMarker] = ()

    @property
    def is_empty(self) -> bool:
        return not any(path for _, path in self.shapes)


def build_line_chart(
    axis: TimeAxis,
    series: dict[str, list[float | None]],
    markers: Sequence[EventMarker],
    format_value: Callable[[float | None], str],
) -> Chart:
    y_max, y_ticks = _build_y_scale(
        max((value for values in series.values() for value in values if value), default=0), format_value
    )
    tooltips = (
        "\n".join(
            [label, *(f"{name} {format_value(values[index])}" for name, values in series.items() if values[index])]
        )
        for index, label in enumerate(axis.format_bucket_labels())
    )
    shapes = [(f"line {name}", _build_line_path(values, y_max)) for name, values in series.items()]
    return Chart(axis, shapes, y_ticks, "|".join(tooltips), markers)


def build_bar_chart(axis: TimeAxis, series: dict[str, list[int]]) -> Chart:
    """Build a stacked bar chart, with the first of `series` at the bottom."""
    y_max, y_ticks = _build_y_scale(
        max(*map(sum, zip(*series.values(), strict=True)), 2), _format_si_count, tick_count=2
    )
    shapes, stack_heights = [], [0.0] * axis.count
    for name, values in series.items():
        path = ""
        for index, value in enumerate(values):
            if value:
                height = max(HEIGHT * value / y_max, 2)  # a single failure must be visible
                stack_heights[index] += height
                path += f"M{index + 0.1:.1f} {HEIGHT - stack_heights[index]:.1f}h.8v{height:.1f}h-.8z"
        shapes.append((f"bar {name}", path))
    tooltips = (
        "\n".join([label, *(f"{values[index]:,} {name}" for name, values in series.items())])
        for index, label in enumerate(axis.format_bucket_labels())
    )
    return Chart(axis, shapes, y_ticks, "|".join(tooltips))


def render_sparkline(values: Sequence[float | None], tooltips: Iterable[str], label: str) -> SafeString:
    """Render `values` as a small line chart. The y axis starts at zero, so that noise is not exaggerated."""
    path = _build_line_path(values, 1.1 * max(filter(None, values), default=1))
    return _render_inline_svg("sparkline", len(values), tooltips, label, [("line", path)])


def render_status_strip(
    axis: TimeAxis, severities: Sequence[Severity], outages: Iterable[tuple[float, float]], tooltips: Iterable[str]
) -> SafeString:
    """Render one cell per bucket, overlaid with the exact `outages`, given as (start, end) Unix timestamps."""
    paths: defaultdict[str, str] = defaultdict(str)
    for index, severity in enumerate(severities):
        paths[severity] += f"M{index} 0h.84v{HEIGHT}h-.84z"
    axis_start, bucket_seconds = axis.since.timestamp(), axis.step.total_seconds()
    for outage_start, outage_end in outages:
        if outage_end > axis_start:
            x_offset = max(0, (outage_start - axis_start) / bucket_seconds)
            width = max((outage_end - axis_start) / bucket_seconds - x_offset, 0.25)
            paths["outage"] += f"M{x_offset:.2f} -18h{width:.2f}v{HEIGHT + 36}h-{width:.2f}z"
    return _render_inline_svg("status-strip", axis.count, tooltips, "Last 24 hours", paths.items())


def _render_inline_svg(
    css_class: str, bucket_count: int, tooltips: Iterable[str], label: str, paths: Iterable[tuple[str, str]]
) -> SafeString:
    return format_html(
        '<svg class="{}" viewBox="0 0 {} {}" preserveAspectRatio="none" role="img" aria-label="{}" '
        'data-tooltips="{}">{}</svg>',
        css_class,
        bucket_count,
        HEIGHT,
        label,
        "|".join(tooltips),
        format_html_join("", '<path class="{}" d="{}"/>', paths),
    )


def _build_line_path(values: Sequence[float | None], y_max: float) -> str:
    """Return the SVG path through `values`. None leaves a gap, and an isolated value is drawn as a dot."""
    path, is_drawing = "", False
    for index, value in enumerate(values):
        if value is not None:
            coordinates = f"{index}.5 {HEIGHT - HEIGHT * value / y_max:.1f}"
            path += f"L{coordinates}" if is_drawing else f"M{coordinates}h0"
        is_drawing = value is not None
    return path


def _build_y_scale(
    max_value: float, format_value: Callable[[float], str], tick_count: int = DEFAULT_TICK_COUNT
) -> tuple[float, list[Tick]]:
    """Return a round maximum for the y axis that is at least `max_value`, and the axis ticks."""
    if not max_value:
        return 1, []
    magnitude = 10 ** floor(log10(max_value / tick_count))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * tick_count >= max_value)
    interval_count = ceil(max_value / step)
    y_ticks = [
        Tick(f"{100 - 100 * index / interval_count:.1f}%", format_value(step * index) if index else "0")
        for index in range(interval_count + 1)
    ]
    return step * interval_count, y_ticks


def _format_si_count(value: float) -> str:
    prefix_index = min(int(log10(max(value, 1))) // 3, 3)
    return f"{value / 1000**prefix_index:g}{' kMG'[prefix_index]}".strip()
