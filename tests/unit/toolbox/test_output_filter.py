import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from toolbox.results.output_filter import apply_filter, compile_filter

FIELD_NAMES = st.sampled_from(["a", "b", "名", "é", 'a"b', "a/b", "\u200b"])
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner),
    max_leaves=20,
)


def filter_text(text, paths):
    return json.loads(bytes(apply_filter(Raw(text.encode()), compile_filter(paths))))


def filter_decoded_value(value, paths):
    """The reference implementation. Each path is a list of field names."""
    if [] in paths:
        return value
    if not isinstance(value, dict | list):
        return None
    if isinstance(value, list):
        return [filter_decoded_value(item, paths) for item in value]
    subpaths_by_name = {name: [path[1:] for path in paths if path[0] == name] for name in value}
    return {
        name: filter_decoded_value(value[name], subpaths) for name, subpaths in subpaths_by_name.items() if subpaths
    }


@given(JSON_VALUES, st.lists(st.lists(FIELD_NAMES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_filter_keeps_exactly_the_listed_paths(value, paths):
    for text in (json.dumps(value, indent=1).replace("/", "\\/"), json.dumps(value, ensure_ascii=False)):
        assert filter_text(text, [".".join(path) for path in paths]) == filter_decoded_value(value, paths)


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("name", ["名", "é", 'a"b', "a/b", "a b", "\u200b", "__class__"])
def test_filter_matches_any_field_name(name, ensure_ascii):
    assert filter_text(json.dumps({name: 1, "other": 2}, ensure_ascii=ensure_ascii), [name]) == {name: 1}
