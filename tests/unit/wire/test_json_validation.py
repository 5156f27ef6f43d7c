import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.wire import json_validation

bracket_strings = st.text('[]{}"\\a', max_size=6)
json_values = st.recursive(
    bracket_strings | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(bracket_strings, inner)
)


def compute_depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(compute_depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


@given(json_values, bracket_strings, st.integers(97, 103))
def test_depth_check_is_exact_for_any_string_content(value, text, target_depth):
    for level in range(target_depth - compute_depth(value)):
        value = [text, value, []] if level % 2 else {text + "[": value}
    assert json_validation.is_too_deep(json.dumps(value).encode()) == (compute_depth(value) > 100)


def test_sibling_and_quoted_brackets_add_no_depth():
    assert json_validation.validate_json(json.dumps([[], {}] * 5000 + ["[" * 5000]).encode())


@pytest.mark.parametrize("padding", range(5))
def test_depth_check_is_exact_for_long_text(padding):
    def build_nested_text(levels):
        return b"[" * 50 + b'"%s",' % (b"[" * padding) + b'["[[]"],' * 40_000 + b"[" * levels + b"]" * (levels + 50)

    assert not json_validation.is_too_deep(build_nested_text(50))
    assert json_validation.is_too_deep(build_nested_text(51))


@pytest.mark.parametrize("text", [b'{"secret": ', b'"secret\xff"', b"secret", b'["secret"] x'])
def test_error_does_not_quote_text(text):
    with pytest.raises(ValueError, match=r"^not (JSON|UTF-8)") as raised:
        json_validation.validate_json(text)
    assert "secret" not in str(raised.value)
