"""The Prometheus scrape endpoint, `GET /metrics`."""

from rest_framework.request import Request

from console.metrics.exporter import MetricsExporter
from reach_common.http.asgi import ApiResponse
from reach_common.services import Inject
from registry.api.base import ApiView
from registry.auth.drf import IsViewerOrAdmin


class MetricsView(ApiView):
    permission_classes = [IsViewerOrAdmin]
    schema = None  # omitted from the OpenAPI schema, because the response is not JSON

    exporter = Inject(MetricsExporter)

    async def get(self, request: Request) -> ApiResponse:
        content = await self.exporter.render_metrics()
        headers = [
            (b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),
            (b"content-length", b"%d" % len(content)),
        ]
        return ApiResponse(200, headers, content)
