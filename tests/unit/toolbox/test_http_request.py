"""How the REST adapter maps arguments to a request."""

from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tools import parse_tool
from toolbox.error_messages import ArgumentError


@given(st.text(), st.text(), st.dictionaries(st.text(), st.text(), max_size=2))
def test_arguments_cannot_change_host_path_or_header_names(segment, header_value, extra_arguments):
    adapter = parse_tool(
        method="GET",
        endpoint="http://127.0.0.1:1/a/{id}/b?fixed=1",
        input_schema={"type": "object", "properties": {"id": {}, "h": {}}},
        parameters={"h": "header"},
    ).adapter
    try:
        request = adapter.prepare_request(extra_arguments | {"id": segment, "h": header_value})
    except ArgumentError:
        assert not segment.strip(".") or not header_value.isprintable() or "fixed" in extra_arguments
        return
    path, _, query = request.target.partition("?")
    assert request.origin == "http://127.0.0.1:1"
    assert set(request.headers) == {"Accept", "h"}
    assert list(map(unquote, path.split("/"))) == ["", "a", segment, "b"]
    assert dict(parse_qsl(query))["fixed"] == "1"


@pytest.fixture
def search_adapter():
    input_schema = {"where": "object", "limit": "integer", "ids": ["string"]}
    parameters = {"ids": {"in": "query", "explode": False}}
    return parse_tool(method="GET", input_schema=input_schema, parameters=parameters).adapter


def test_exploded_object_cannot_set_another_argument(search_adapter):
    with pytest.raises(ArgumentError) as raised:
        search_adapter.prepare_request({"where": {"limit": "all"}, "limit": 1})
    assert raised.value.extensions["field"] == "arguments.where"


def test_list_item_cannot_contain_the_separator(search_adapter):
    with pytest.raises(ArgumentError) as raised:
        search_adapter.prepare_request({"ids": ["a,b"]})
    assert raised.value.extensions["field"] == "arguments.ids"
