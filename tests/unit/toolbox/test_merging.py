from hypothesis import given
from hypothesis import strategies as st

from toolbox.import_export.merging import find_differences, merge_edits

FIELD_NAMES = st.sampled_from("abc")
JSON_OBJECTS = st.dictionaries(
    FIELD_NAMES, st.recursive(st.none() | st.integers(2, 4), lambda inner: st.dictionaries(FIELD_NAMES, inner))
)


def find_changed_fields(before, after):
    return {difference.field for difference in find_differences(before, after)}


@given(JSON_OBJECTS, JSON_OBJECTS)
def test_merge_with_one_unchanged_side_returns_the_other(base, changed):
    assert merge_edits(base, base, changed) == changed
    assert merge_edits(base, changed, base) == changed


@given(JSON_OBJECTS, JSON_OBJECTS, JSON_OBJECTS)
def test_merge_keeps_every_edited_scalar(base, edited, incoming):
    overwritten_fields = find_changed_fields(edited, merge_edits(base, edited, incoming))
    assert not overwritten_fields & find_changed_fields(base, edited)
