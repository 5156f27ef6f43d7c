"""API views for listing, creating and revoking API keys."""

from datetime import datetime

from msgspec import Struct
from rest_framework.request import Request

from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from registry.actions.keys import ApiKeySpec, create_api_key, revoke_api_key
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin
from registry.auth.grants import GRANT_KINDS
from registry.models import ApiKey


class ApiKeyResponse(Struct, omit_defaults=True):
    """An API key. The secret, `key`, is present only in the response that creates it."""

    id: int
    name: str
    role: str
    max_concurrency: int | None
    rate_per_second: float | None
    created_at: datetime
    provides: list[str]
    reaches: list[str]
    tools: list[str]
    subscribes: list[str]
    produces: list[str]
    context_owners: list[str]
    key: str | None = None


def _serialize_api_key(api_key: ApiKey, secret: str | None = None) -> ApiKeyResponse:
    grants = {kind: api_key.grants.get(kind, []) for kind in GRANT_KINDS}
    limits = api_key.max_concurrency, api_key.rate_per_second
    return ApiKeyResponse(api_key.pk, api_key.name, api_key.role, *limits, api_key.created_at, **grants, key=secret)


class KeysView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request, query: PageQuery) -> Page[ApiKeyResponse]:
        """List the active API keys."""
        return paginate_queryset(ApiKey.objects.filter(revoked_at=None), query, _serialize_api_key)

    def post(self, request: Request, body: ApiKeySpec) -> ApiKeyResponse:
        """Create an API key. Its secret is returned only in this response."""
        return _serialize_api_key(*create_api_key(body, self.caller.actor))


class KeyView(ApiView):
    permission_classes = [IsAdmin]

    def delete(self, request: Request, key_id: int) -> None:
        """Revoke an API key."""
        revoke_api_key(key_id, self.caller.actor)
