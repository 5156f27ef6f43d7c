import re

from hypothesis import given
from hypothesis import strategies as st

from console.live.fragments import Fragments, make_placeholder

ROWS = st.dictionaries(st.sampled_from("abc"), st.sampled_from("xyz"))


def build_table(rows):
    return Fragments({"table": "".join(map(make_placeholder, rows)), **rows})


@given(ROWS, ROWS)
def test_applying_changes_to_old_page_gives_new_page(old_rows, new_rows):
    html = build_table(old_rows)["table"]
    changes = build_table(new_rows).render_changes(build_table(old_rows))
    if 'id="table"' in changes:
        html = changes
    else:
        assert changes.count("<live-fragment") == sum(old_rows[name] != text for name, text in new_rows.items())
        for change, name in re.findall(r'(<live-fragment id="(\w)">\w</live-fragment>)', changes):
            html = re.sub(rf'<live-fragment id="{name}">\w</live-fragment>', change, html)
    assert html == build_table(new_rows)["table"]


def test_changed_child_is_sent_without_its_parent():
    changes = build_table({"a": "x", "b": "z"}).render_changes(build_table({"a": "x", "b": "y"}))
    assert changes == '<live-fragment id="b">z</live-fragment>'
