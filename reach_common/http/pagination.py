"""Limit and offset pagination for list APIs."""

from collections.abc import Callable
from typing import Annotated, Generic, TypeVar

from django.db.models import Model, QuerySet
from msgspec import Meta, Struct

from agent_reach.wire.types import StrictStruct

M = TypeVar("M", bound=Model)
T = TypeVar("T")


class PageQuery(StrictStruct, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: Annotated[int, Meta(ge=0, le=1_000_000_000)] = 0


class Page(Struct, Generic[T]):
    count: int
    results: list[T]


def paginate_queryset(rows: QuerySet[M], query: PageQuery, serialize_row: Callable[[M], T]) -> Page[T]:
    return Page(rows.count(), [serialize_row(row) for row in rows[query.offset : query.offset + query.limit]])
