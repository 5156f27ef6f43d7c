"""The call statistics API."""

from datetime import timedelta
from typing import Annotated, Literal

from msgspec import Meta, Struct
from rest_framework.request import Request

from agent_reach.wire.types import StrictStruct
from registry.api.base import ApiView
from registry.auth.drf import IsViewerOrAdmin
from routing.observability.stats_queries import Grouping, summarize_stats


class StatisticsQuery(StrictStruct, frozen=True):
    by: Grouping = "agent_id"
    kind: Literal["call", "attempt"] = "call"
    minutes: Annotated[int, Meta(ge=1, le=90 * 24 * 60)] = 5


class StatisticsResponse(Struct):
    count: int
    outcomes: dict[str, int]
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None


class StatisticsView(ApiView):
    permission_classes = [IsViewerOrAdmin]

    def get(self, request: Request, query: StatisticsQuery) -> dict[str, StatisticsResponse]:
        """Return outcome counts and latency percentiles for the last `minutes`, by endpoint, capability or caller."""
        return {
            name: StatisticsResponse(
                summary.count, dict(summary.outcomes), *map(summary.get_percentile_ms, (50, 95, 99))
            )
            for name, summary in summarize_stats(query.kind, query.by, timedelta(minutes=query.minutes)).items()
        }
