"""DRF authentication and permission classes for API keys."""

from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from reach_common.errors import Problem
from reach_common.http.asgi import ApiRequest
from registry.auth.key_cache import ApiKeyCache, Caller


class ApiKeyAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller]:
        api_request: ApiRequest = request._request  # type: ignore[assignment]
        scheme, _, api_key = api_request.raw_headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Problem("unauthenticated", "Send an API key in the header `Authorization: Bearer API_KEY`.")
        caller = api_request.services.get(ApiKeyCache).get_by_api_key(api_key.strip())
        if caller is None:
            raise Problem("unauthenticated", "This API key is unknown or revoked. Ask an operator for a new one.")
        return None, caller


class IsAdmin(BasePermission):
    message = "This request requires an API key with the role admin."

    def has_permission(self, request: Request, view: object) -> bool:
        return isinstance(request.auth, Caller) and request.auth.is_admin


class IsAdminOrReadOnly(IsAdmin):
    def has_permission(self, request: Request, view: object) -> bool:
        return request.method == "GET" or super().has_permission(request, view)


class IsViewerOrAdmin(BasePermission):
    message = "This request requires an API key with the role viewer or admin."

    def has_permission(self, request: Request, view: object) -> bool:
        return isinstance(request.auth, Caller) and request.auth.role in ("viewer", "admin")
