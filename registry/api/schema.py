"""Serves the OpenAPI document."""

from functools import cache
from typing import Any

from rest_framework.request import Request

from registry.api.base import ApiView


class SchemaView(ApiView):
    def get(self, request: Request) -> dict[str, Any]:
        """Return this OpenAPI document."""
        return _generate_document()


@cache
def _generate_document() -> dict[str, Any]:
    from drf_spectacular.generators import SchemaGenerator  # imported lazily: slow, and rarely needed

    document: dict[str, Any] = SchemaGenerator().get_schema(public=True)
    return document
