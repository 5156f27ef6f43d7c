import pytest

from agent_reach import Client
from agent_reach.pagination import iterate_rows


def test_rows_of_every_page_are_returned():
    rows = list(range(5))
    assert list(iterate_rows(lambda offset: {"count": 5, "results": rows[offset : offset + 2]})) == rows


@pytest.mark.parametrize(("limit", "expected_tools"), [(None, ["a", "b"]), (1, ["a"]), (0, [])])
def test_list_tools_ends_at_an_empty_page_or_the_limit(monkeypatch, limit, expected_tools):
    pages = [{"count": 3, "results": ["a", "b"]}, {"count": 3, "results": []}]
    monkeypatch.setattr(Client, "api", lambda *_: pages.pop(0))
    assert Client(key="key").list_tools(limit=limit) == expected_tools
