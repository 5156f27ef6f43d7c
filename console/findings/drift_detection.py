"""Pure functions that decide from histograms whether an endpoint's p99 latency has drifted from its baseline.

A p99 is noisy, and most traffic has a daily peak. A recent window is therefore compared with the same hours of earlier
days, and has drifted only if the increase is all of these:

- Large: the window's p99 is well above the baseline.
- Unusual: it is also above that of most earlier days, and of the same day last week.
- Sustained: most sub-windows are slow, so one spike is not enough.
- Significant: the excess of slow calls is too large to be chance.

To detect a step change without waiting for hours, the last minutes are also compared with the hours just before them.
That requires a larger increase than a daily cycle produces in that time.

In both cases a slow period soon becomes part of the history that it is compared with. Once drift is detected, it is
therefore measured against the baseline p99 at the time of detection.
"""

from collections.abc import Sequence
from math import exp, lgamma, log
from statistics import median_low
from typing import NamedTuple

from agent_reach.dispatch.histogram import Histogram

GRADUAL_WINDOW_HOURS = (3, 6, 12)  # the longer windows are for low traffic
GRADUAL_RATIO, STEP_RATIO = 1.5, 2.5
UNUSUAL_RATIO = 1.25
MIN_INCREASE_SECONDS = 0.01
SIGNIFICANCE_LEVEL = 1e-4
MIN_CALLS, MIN_CONCLUSIVE_CALLS = 10, 100
MIN_STEP_MINUTES, MAX_STEP_MINUTES = 2, 15
IDLE_EXPIRY_HOURS = 24  # drift clears after this long with no calls


class Drift(NamedTuple):
    """The p99 over the last `window_minutes` and its baseline, both in seconds."""

    p99: float
    baseline_p99: float
    window_minutes: int


def detect_gradual_drift(hours: Sequence[Histogram]) -> Drift | None:
    """Compare the last hours with the same hours of earlier days. `hours` has one histogram per hour, oldest first."""
    for window_hours in GRADUAL_WINDOW_HOURS:
        earlier_days = _merge_earlier_days(hours, window_hours)
        p99_and_baseline = _compare_with_baseline(hours[-window_hours:], earlier_days, GRADUAL_RATIO)
        last_week_p99 = _get_p99(earlier_days[6]) if len(earlier_days) > 6 else 0
        if p99_and_baseline and p99_and_baseline[0] >= UNUSUAL_RATIO * last_week_p99:
            return Drift(*p99_and_baseline, window_hours * 60)
    return None


def detect_step_change(minutes: Sequence[Histogram], hours: Sequence[Histogram]) -> Drift | None:
    """Compare the last minutes with the minutes before them. With little history, the window is its last third."""
    active_minutes = minutes[next((index for index, minute in enumerate(minutes) if minute.buckets), 0) :]
    window_minutes = min(max(len(active_minutes) // 3, MIN_STEP_MINUTES), MAX_STEP_MINUTES)
    earlier_windows = [
        Histogram.from_histograms(active_minutes[max(0, end - window_minutes) : end])
        for end in range(len(active_minutes) - window_minutes, 0, -window_minutes)
    ]
    p99_and_baseline = _compare_with_baseline(active_minutes[-window_minutes:], earlier_windows, STEP_RATIO)
    # Some agents slow down at the same hour every day.
    same_hour_p99s = sorted(_get_p99(day) for day in _merge_earlier_days(hours, 2)[:7] if day.buckets)
    second_highest_p99 = min(same_hour_p99s[-2:], default=0)
    if p99_and_baseline and p99_and_baseline[0] >= GRADUAL_RATIO * second_highest_p99:
        return Drift(*p99_and_baseline, window_minutes)
    return None


def detect_ongoing_drift(minutes: Sequence[Histogram], hours: Sequence[Histogram], baseline_p99: float) -> Drift | None:
    """Return the current drift, or None if the latest calls are near `baseline_p99` again or there were none for
    `IDLE_EXPIRY_HOURS`.
    """
    windows = _merge_latest_window(minutes, 1), _merge_latest_window(hours[-IDLE_EXPIRY_HOURS:], 60)
    recent, window_minutes = max(windows, key=lambda window: min(window[0].count, MIN_CALLS))
    is_slow = _get_p99(recent) >= max(UNUSUAL_RATIO * baseline_p99, baseline_p99 + MIN_INCREASE_SECONDS)
    return Drift(_get_p99(recent), baseline_p99, window_minutes) if is_slow else None


def _merge_latest_window(histograms: Sequence[Histogram], bucket_minutes: int) -> tuple[Histogram, int]:
    """Return the histogram and length in minutes of the shortest trailing window with enough calls to evaluate. A long
    window (low traffic) requires fewer.
    """
    recent, window_minutes = Histogram(), 0
    for histogram in reversed(histograms):
        recent.merge_from(histogram)
        window_minutes += bucket_minutes
        required_calls = 3 * (MIN_CONCLUSIVE_CALLS if window_minutes < MAX_STEP_MINUTES else MIN_CALLS)
        if window_minutes >= MIN_STEP_MINUTES and recent.count >= required_calls:
            break
    return recent, window_minutes


def _merge_earlier_days(hours: Sequence[Histogram], window_hours: int) -> list[Histogram]:
    """Return one histogram per earlier day, yesterday first, for the same time of day as the last `window_hours`."""
    return [
        Histogram.from_histograms(hours[end - window_hours : end])
        for end in range(len(hours) - 24, window_hours - 1, -24)
    ]


def _compare_with_baseline(
    recent_buckets: Sequence[Histogram], past_windows: Sequence[Histogram], min_ratio: float
) -> tuple[float, float] | None:
    """Return the recent and baseline p99 if the increase is large, unusual, sustained and significant."""
    recent = Histogram.from_histograms(recent_buckets)
    ranked_windows = sorted(
        ((_get_p99(window), window) for window in past_windows if window.count >= MIN_CALLS), key=lambda pair: pair[0]
    )
    if recent.count < MIN_CALLS or not ranked_windows:
        return None
    median_p99 = median_low(p99 for p99, _ in ranked_windows)
    # Excludes past incidents.
    baseline = Histogram.from_histograms(window for p99, window in ranked_windows if p99 <= min_ratio * median_p99)
    recent_p99, baseline_p99 = _get_p99(recent), _get_p99(baseline)
    is_large = recent_p99 >= max(min_ratio * baseline_p99, baseline_p99 + MIN_INCREASE_SECONDS)
    is_unusual = recent_p99 >= UNUSUAL_RATIO * ranked_windows[len(ranked_windows) * 3 // 4][0]
    if not (is_large and is_unusual and _is_sustained(recent_buckets, baseline_p99 * min_ratio**0.5)):
        return None
    p_value = min(_estimate_p_value(recent, baseline, baseline_p99 * factor) for factor in (0.7, 1, min_ratio))
    return (recent_p99, baseline_p99) if p_value < SIGNIFICANCE_LEVEL else None


def _is_sustained(histograms: Sequence[Histogram], threshold_seconds: float) -> bool:
    """Return whether the p99 reaches `threshold_seconds` in each third of the non-empty `histograms`, and has not
    clearly recovered in the last two.
    """
    non_empty = [histogram for histogram in histograms if histogram.buckets]
    latest = Histogram.from_histograms(non_empty[-2:])
    if latest.count >= MIN_CONCLUSIVE_CALLS and _get_p99(latest) < threshold_seconds:
        return False
    thirds = [non_empty[len(non_empty) * third // 3 : len(non_empty) * (third + 1) // 3] for third in range(3)]
    return len(non_empty) > 1 and all(
        _get_p99(Histogram.from_histograms(third)) >= threshold_seconds for third in thirds if third
    )


def _estimate_p_value(recent: Histogram, baseline: Histogram, threshold_seconds: float) -> float:
    """Return an upper bound on the probability that, with unchanged latency, at least this many of the calls above
    `threshold_seconds` would fall in `recent` (a one-sided binomial test).
    """
    recent_slow_count = recent.count_above(threshold_seconds)
    baseline_slow_count = baseline.count_above(threshold_seconds)
    total_slow_count = recent_slow_count + baseline_slow_count
    recent_share = recent.count / (recent.count + baseline.count)
    if recent_slow_count <= total_slow_count * recent_share:
        return 1
    log_combinations = lgamma(total_slow_count + 1) - lgamma(recent_slow_count + 1) - lgamma(baseline_slow_count + 1)
    point_probability = exp(
        log_combinations + recent_slow_count * log(recent_share) + baseline_slow_count * log(1 - recent_share)
    )
    # The ratio between successive terms of the binomial tail decreases, so a geometric series bounds the sum.
    term_ratio = baseline_slow_count / (recent_slow_count + 1) * recent_share / (1 - recent_share)
    return point_probability / (1 - term_ratio)


def _get_p99(latency: Histogram) -> float:
    return latency.get_percentile(99) or 0.0
