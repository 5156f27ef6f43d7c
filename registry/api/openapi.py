"""drf-spectacular extensions that generate the OpenAPI schema from the msgspec annotations of handlers."""

from types import UnionType
from typing import Any, get_args, get_origin

import msgspec
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent
from drf_spectacular.utils import OpenApiParameter

from agent_reach.wire.types import ProblemDetails
from reach_common.http.asgi import ApiResponse
from registry.api.base import ApiView, HandlerSpec
from registry.auth.drf import ApiKeyAuthentication


class ApiKeyScheme(OpenApiAuthenticationExtension):
    target_class = ApiKeyAuthentication
    name = "key"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class HandlerSchema(AutoSchema):
    @property
    def _handler(self) -> HandlerSpec:
        assert isinstance(self.view, ApiView)
        return self.view.handlers[self.method]

    def get_operation_id(self) -> str:
        return f"{self.method.lower()}_{type(self.view).__name__.removesuffix('View')}"

    def get_description(self) -> str:  # type: ignore[override]
        return self._handler.function.__doc__ or ""

    def get_override_parameters(self) -> list[Any]:
        query_type = self._handler.query_type
        fields = msgspec.structs.fields(query_type) if query_type else ()
        headers = getattr(self.view, "request_headers", {}).items()
        return [
            *(
                OpenApiParameter(field.name, self._build_schema(field.type), required=field.required)
                for field in fields
            ),
            *(OpenApiParameter(name, str, "header", description=description) for name, description in headers),
        ]

    def _get_serializer(self) -> None:
        """Skip the serializer lookup. Views have no serializers, and the default lookup logs an error."""

    def _get_request_body(self, direction: str = "request") -> dict[str, Any] | None:
        body_type = self._handler.body_type
        return {"required": True, **self._build_content("application/json", body_type)} if body_type else None

    def _get_response_bodies(self, direction: str = "response") -> dict[str, Any]:
        problem_response = {
            "description": "An error, as problem details",
            **self._build_content("application/problem+json", ProblemDetails),
        }
        if self._handler.result_type is type(None):
            return {"204": {"description": "Success"}, "default": problem_response}
        result_type = self._handler.result_type
        if ApiResponse in get_args(result_type):  # the handler may also return a custom ApiResponse
            result_type, _ = get_args(result_type)
        success_response: dict[str, Any] = {
            "description": "Success",
            **self._build_content("application/json", result_type),
        }
        if getattr(self.view, "may_stream", False):
            success_response["content"]["text/event-stream"] = {}
        return {str(getattr(self.view, "success_status", 200)): success_response, "default": problem_response}

    def _build_content(self, media_type: str, annotation: Any) -> dict[str, Any]:
        return {"content": {media_type: {"schema": self._build_schema(annotation)}}}

    def _build_schema(self, annotation: Any) -> dict[str, Any]:
        members = get_args(annotation) if get_origin(annotation) is UnionType else ()
        if sum(isinstance(member, msgspec.StructMeta) for member in members) > 1:  # msgspec would require tags
            return {"anyOf": [self._build_schema(member) for member in members]}
        (schema,), components = msgspec.json.schema_components([annotation], ref_template="#/components/schemas/{name}")
        for name, component in components.items():
            self.registry.register_on_missing(ResolvedComponent(name, ResolvedComponent.SCHEMA, component, name))
        return schema
