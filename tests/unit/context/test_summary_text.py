"""Parsing of a summarizer's result."""

import json

import pytest

from context.summarization.summary_text import InvalidSummary, parse_summary
from tests.support.clients.contexts import generate_text


@pytest.mark.parametrize("result", [b'" They agreed. "', b'{"summary": "They agreed."}'])
def test_summary_may_be_string_or_object(result):
    assert parse_summary(result, 200, "agent").text_json == '"They agreed."'


@pytest.mark.parametrize("result", [b'{"summary": " "}', b'{"summary": 7}', b"{}", b"null", b"not JSON"])
def test_result_without_text_is_rejected(result):
    with pytest.raises(InvalidSummary) as raised:
        parse_summary(result, 200, "agent")
    assert raised.value.code == "blank"


def test_summary_may_exceed_requested_tokens():
    assert parse_summary(json.dumps(generate_text(300)).encode(), 200, "agent").token_count > 300


@pytest.mark.parametrize("word_count", [500, 50_000])
def test_summary_over_twice_requested_tokens_is_rejected_without_being_quoted(word_count):
    with pytest.raises(InvalidSummary) as raised:
        parse_summary(json.dumps(generate_text(word_count, "private")).encode(), 200, "agent")
    assert raised.value.code == "too_long"
    assert "private" not in str(raised.value)
