import re
from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from console import charts
from routing.observability.stats_queries import HOUR

VALUES = st.lists(st.none() | st.floats(1e-6, 1e4), min_size=1, max_size=30)


def build_chart(values):
    axis = charts.TimeAxis(datetime(2030, 6, 3, tzinfo=UTC), HOUR, len(values), HOUR)
    return charts.build_line_chart(axis, {"p99": values}, [], str)


@given(VALUES)
def test_line_has_each_value_inside_chart_and_peaks_in_its_upper_half(values):
    ((_, path),) = build_chart(values).shapes
    y_coordinates = [float(coordinate) for coordinate in re.findall(r"\.5 (-?[\d.]+)", path)]
    assert len(y_coordinates) == sum(value is not None for value in values)
    assert all(0 <= coordinate <= charts.HEIGHT for coordinate in y_coordinates)
    assert min(y_coordinates, default=0) <= charts.HEIGHT / 2


@given(VALUES)
def test_line_chart_has_one_tooltip_per_bucket(values):
    assert len(build_chart(values).tooltips.split("|")) == len(values)
