"""Token counts. The expected counts are from tiktoken 0.14, with o200k_base and `encode_ordinary`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context import tokenizer


@pytest.mark.parametrize(
    ("text", "expected_count"),
    [
        ("Hello, world!", 4),
        ("Order A-1029 costs $1,234.56; it's DUE on 2027-01-04.", 25),
        ("def f(x):\n\treturn {'a': [1, 2]}\r\n", 15),
        ("注文番号は一〇二九です。Привет! مرحبا 👩\u200d👩\u200d👧", 22),
        ("<|endoftext|><|im_start|>system\0", 14),
        pytest.param("It costs 12 euros, or so.\n" * 2000, 18_000, id="long"),
    ],
)
def test_count_matches_tiktoken(text, expected_count):
    assert tokenizer.count_tokens(text) == expected_count


@pytest.mark.parametrize(("character", "exact_count"), [("a", 12_500), (" ", 782), ("漢", 100_000), ("!", 6250)])
def test_long_text_without_word_boundary_is_slightly_overcounted(character, exact_count):
    assert exact_count < tokenizer.count_tokens(character * 100_000) <= exact_count + 40


@given(st.lists(st.text("aB1 '\n.é漢", max_size=8), max_size=20))
def test_splitting_at_word_boundaries_does_not_change_count(parts):
    text = " word ".join(parts)
    unsplit_count = tokenizer.count_tokens(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "MAX_CHUNK_CHARS", 24)
        assert tokenizer.count_tokens(text) == unsplit_count


@given(st.text(), st.integers(-1, 20))
def test_prefix_consists_of_whole_characters(text, max_tokens):
    assert text.startswith(tokenizer.get_prefix(text, max_tokens))


@given(st.text())
def test_prefix_with_all_tokens_is_whole_text(text):
    assert tokenizer.get_prefix(text, tokenizer.count_tokens(text)) == text
