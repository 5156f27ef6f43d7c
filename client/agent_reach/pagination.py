"""Iterates over the relay's paginated lists."""

from collections.abc import Callable, Iterator
from typing import Any


def iterate_rows(fetch_page: Callable[[int], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the rows of every page. `fetch_page` takes an offset, and is called only when its rows are needed."""
    offset = 0
    while True:
        page = fetch_page(offset)
        yield from page["results"]
        offset += len(page["results"])
        if not page["results"] or offset >= page["count"]:
            return
