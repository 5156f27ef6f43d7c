import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from reach_common.redaction import TextKind, may_contain_secret, redact_secrets
from reach_common.secret_forms import collect_token_secrets, collect_url_secrets

JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
TOKENS = st.text(st.characters(codec="utf-8", min_codepoint=32), min_size=2, max_size=20).map("Zq9{}Xw7".format)
ENCODERS = st.sampled_from(
    [
        str,
        quote,
        quote_plus,
        html.escape,
        lambda text: quote(quote(text, safe=""), safe=""),
        lambda text: json.dumps(text)[1:-1],
        lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    ]
)


def encode_json(value, **options):
    return Raw(json.dumps(value, **options).encode())


@given(TOKENS, ENCODERS, st.sampled_from(TextKind), st.booleans())
def test_encoded_secret_is_redacted_from_json(token, encode, kind, ensure_ascii):
    document = encode_json({"seen": f"got {encode(token)} here"}, ensure_ascii=ensure_ascii)
    redacted = redact_secrets(document, collect_token_secrets(token), kind)
    assert json.loads(bytes(redacted)) == {"seen": "got (hidden) here"}


@given(JSON_VALUES, TOKENS)
def test_result_without_secret_is_unchanged(value, token):
    document = encode_json([value, "Zq9", "\N{SNOWMAN}"], indent=1)
    assert bytes(redact_secrets(document, collect_token_secrets(token), TextKind.RESULT)) == bytes(document)


@given(JSON_VALUES, st.text('"\\,:[]nu01 ', min_size=1, max_size=9), st.sampled_from(TextKind))
def test_redacted_json_stays_valid_for_any_secret(value, token, kind):
    redacted = redact_secrets(encode_json([value, token, 10]), collect_token_secrets(token), kind)
    assert len(json.loads(bytes(redacted))) == 3


def test_escapes_and_part_of_secret_do_not_cause_parsing():
    document = json.dumps(["my token \N{SNOWMAN}", 'a "quoted" C:\\path\\']).encode()
    assert not may_contain_secret(document, collect_token_secrets("my-dev-token"))


@given(st.lists(st.sampled_from([1.5, "a,b", 'a"', "a\\", {}]), min_size=1, max_size=5), st.integers(0, 300), TOKENS)
def test_secret_is_redacted_at_any_index_of_large_result(items, index, token):
    before, after = (items * 300)[:index], items * 100
    redacted = redact_secrets(encode_json([*before, token, *after]), collect_token_secrets(token), TextKind.RESULT)
    assert bytes(redacted) == bytes(encode_json([*before, "(hidden)", *after]))


def test_oversized_error_is_kept_whole_without_its_secret():
    items = ["a"] * 300_000
    redacted = redact_secrets(
        encode_json([*items, "my-dev-token"]), collect_token_secrets("my-dev-token"), TextKind.ERROR
    )
    assert json.loads(bytes(redacted)) == [*items, "(hidden)"]


@given(st.integers(12, 40))
def test_truncated_secret_is_redacted_from_error(length):
    token = "sk-0123456789abcdefghijklmnopqrstuvwxyz0"
    assert redact_secrets(f"{token[:length]} is bad", collect_token_secrets(token), TextKind.ERROR) == "(hidden) is bad"


@pytest.mark.parametrize("document", [b'"\\u0031\\u00323456789"', b"123456789"])
def test_secret_as_escapes_or_number_is_redacted(document):
    assert bytes(redact_secrets(Raw(document), collect_token_secrets("123456789"), TextKind.RESULT)) == b'"(hidden)"'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('http://h/p?a=1&b="2"&c=&wsdl', "http://h/p?a=(hidden)&b=(hidden)&c=&wsdl"),
        ("https://h/{id}?q={query}&0123456789", "https://h/{id}?q={query}&(hidden)"),
        ("No route to redis://:p@ss@h:1/0.", "No route to redis://(hidden)@h:1/0."),
        ("Failed (url: '/p?code=abc'), twice", "Failed (url: '/p?code=(hidden)'), twice"),
        ("{'Authorization': 'Bearer abcdefg1'}", "{'Authorization': 'Bearer (hidden)'}"),
        ("Is agent@host at http://h/a@b? Yes", "Is agent@host at http://h/a@b? Yes"),
    ],
)
def test_diagnostic_has_no_userinfo_or_query_value(text, expected):
    assert redact_secrets(text) == expected
    assert redact_secrets(expected) == expected


@pytest.mark.parametrize(
    ("query", "result", "expected"),
    [
        ("api-key=abcdefgh", "abcdefgh", "(hidden)"),
        ("accessToken=a%2Fb+cdefgh", "a/b cdefgh", "(hidden)"),
        ("t=0123456789abcdef", "/?t=0123456789abcdef", "/?t=(hidden)"),
        ("sheet=0123456789abcdef", "0123456789abcdef", "0123456789abcdef"),
        ("api-version=2024-02-15-preview", "?api-version=2024-02-15-preview", "?api-version=2024-02-15-preview"),
        ("code=US", "US", "US"),
        ("code=EUR", "/rates?code=EUR", "/rates?code=EUR"),
        ("code=SECRET", "TOP SECRET /run?code=SECRET", "TOP SECRET /run?code=(hidden)"),
    ],
)
def test_only_query_value_like_credential_is_redacted_from_result(query, result, expected):
    assert redact_secrets(result, collect_url_secrets(f"http://h/?{query}"), TextKind.RESULT) == expected
