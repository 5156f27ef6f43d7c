"""Formatting of numbers, times and lists, shared by pages and alerts."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from django.utils import timezone

NO_VALUE = "\N{EN DASH}"


def format_latency(seconds: float | None) -> str:
    if seconds is None:
        return NO_VALUE
    value, unit = (seconds * 1000, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.{1 if value < 9.95 else 0}f} {unit}"


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return NO_VALUE
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.{0 if 0.1 <= fraction <= 0.99 else 1}%}".replace(".0%", "%")


def format_rate(count: int, seconds: float) -> str:
    if not count:
        return NO_VALUE
    value, unit = (count / seconds, "s") if 10 * count >= seconds else (60 * count / seconds, "min")
    return f"{value:,.{1 if value < 9.95 else 0}f}/{unit}"


def format_duration(duration: timedelta) -> str:
    seconds = max(0, round(duration.total_seconds()))
    minutes, hours = seconds // 60, seconds // 3600
    if minutes < 1:
        return f"{seconds} s"
    if hours < 1:
        return f"{minutes} min"
    if hours < 48:
        return f"{hours} h {minutes % 60} min".removesuffix(" 0 min")
    return f"{hours // 24} days"


def format_time(timestamp: datetime, with_seconds: bool = False) -> str:
    """Format `timestamp` as a local time of day, preceded by the date unless that is today."""
    local_time = timezone.localtime(timestamp)
    date_prefix = "" if local_time.date() == timezone.localdate() else f"{local_time:%b} {local_time.day}, "
    return f"{date_prefix}{local_time:%H:%M:%S}" if with_seconds else f"{date_prefix}{local_time:%H:%M}"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, such as `1 call` or `1,200 calls`. `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(names: Iterable[str], max_items: int = 4) -> str:
    """Format `names` as `a, b and c`, or as `a, b and 7 more` if there are more than `max_items`."""
    items = list(names)
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_counts(counts: Counter[str], max_items: int = 4) -> str:
    """Format `counts` as `a (1,200) and b (3)`, largest first."""
    return format_list((f"{name} ({count:,})" for name, count in counts.most_common()), max_items)
