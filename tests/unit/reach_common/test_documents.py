"""Reading and writing YAML and JSON documents."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach_common.documents import yaml_codec
from reach_common.documents.loader import Document
from reach_common.errors import Problem

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.text(" \n:#-?'\"01.e<~\x85\u2028")
    | st.sampled_from(["<<", "null", "True", "on", "0x1f", "1_000", "2027-01-15", "long words " * 30]),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.sampled_from(["<<", "200", "k" * 200]), inner),
    max_leaves=12,
)


def load_values(text):
    return Document(text, "test.yaml", 2**20).values


@given(JSON_VALUES)
def test_values_round_trip_through_yaml_and_json(value):
    for text in (yaml_codec.dump_yaml({"a": value}), json.dumps({"a": value})):
        assert repr(load_values(text)) == repr({"a": value})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[on, off, no, 1:30, 007, .inf]", ["on", "off", "no", "1:30", "007", ".inf"]),
        ("[2027-01-15, 2027-01-15T10:00:00Z]", ["2027-01-15", "2027-01-15T10:00:00Z"]),
        ("[True, ~, 0x1f, 1e3, -.5, 120_000, !!str 1]", [True, None, 31, 1000.0, -0.5, 120000, "1"]),
        ("{200: a, 1.10: b, null: c}", {"200": "a", "1.10": "b", "null": "c"}),
        ("- &a {x: 1, y: 1}\n- {y: 2, <<: [*a, {x: 3, z: 3}]}", [{"x": 1, "y": 1}, {"x": 1, "y": 2, "z": 3}]),
        ("{url: http://a:1/b}", {"url": "http://a:1/b"}),
        ("a: |\n  \tb\n", {"a": "\tb\n"}),
        ("# 灯\n[/b?c=1]", ["/b?c=1"]),
        ('%YAML 1.2\n---\n"\\ud83d\\ude00"', "\N{GRINNING FACE}"),
    ],
)
def test_document_is_read_as_yaml_1_2(text, expected):
    assert load_values(text) == expected


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ('{"a": 1,\n"a": 2}', "line 2: .* the key a is repeated"),
        ('{"a": "1"\n"b": 2}', "line 2: not valid YAML or JSON"),
        ("200: a\n'200': b", "line 2: .* repeated"),
        ("a:\n\tb: 1", "Line 2 has a tab"),
        ("a: 1\nb:\xa02\nc: 3", "Line 2 has a no-break space"),
        ("```yaml\na: 1\n```", "line 1: .* Markdown code fence"),
        ("a: &a [*a]", "no anchor &a"),
        ("a: 1\n---\nb: 2", "line 2: .* second document"),
        ("a: 1\nb: \0", "line 2: .* U\\+0000"),
        ('a: "\\UFFFFFFFF"', "an escape"),
        ("a: 1\nb: 灯".encode("gbk"), "line 2: .* Save it as UTF-8"),
        ('{"a":' * 100_000, "deeper than 100"),
        (f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a{']' * 60}", "line 2: .* deeper than 100"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "aliases expand to more than 200,000 values or 16 MiB"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_document_reports_line_and_cause(text, message_pattern):
    with pytest.raises(Problem, match=message_pattern):
        load_values(text)


NESTED_DOCUMENT = """\
first: {tools: [1, 2]}
tools:
  - name: a
    tags: [[x], {auth: y}]
  - name: b
    auth: token
dotted.name: 1
"""


@pytest.mark.parametrize(
    ("field", "expected_line"),
    [
        ("", 1),
        ("absent", 1),
        ("tools", 2),
        ("tools[0].tags[1].auth", 4),
        ("tools[1].auth", 6),
        ("tools[1].absent", 5),
        ("tools[2]", 2),
        ("dotted.name", 7),
    ],
)
def test_field_line_is_that_of_the_field_or_its_nearest_ancestor(field, expected_line):
    assert yaml_codec.find_field_line(NESTED_DOCUMENT, field) == expected_line
