"""Search and pagination, shared by the list pages."""

from collections.abc import Sequence
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

from console.queries.routing_table import PAGE_SIZE, TableFilter


def get_search_text(request: HttpRequest) -> str:
    """Return the query parameter `q`, or "" if it is invalid."""
    return TableFilter.from_query(request.GET).q


def get_page(request: HttpRequest, items: Sequence[Any] | QuerySet[Any], page_size: int = PAGE_SIZE) -> "Page[Any]":
    """Return the page of `items` that the query parameter `page` selects, or the nearest valid page."""
    return Paginator(items, page_size).get_page(request.GET.get("page"))
