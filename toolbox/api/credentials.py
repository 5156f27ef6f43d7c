"""API views that manage credentials."""

from typing import Any

from rest_framework.request import Request

from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin
from toolbox import actions
from toolbox.models import Credential
from toolbox.specs import CredentialSpec


def _serialize_credential(credential: Credential) -> dict[str, Any]:
    return {"name": credential.name, **credential.values, "set_by_file": credential.set_by_file}


class CredentialsView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request, query: PageQuery) -> Page[dict[str, Any]]:
        """List the credentials, without their secrets."""
        return paginate_queryset(Credential.objects.all(), query, _serialize_credential)


class CredentialView(ApiView):
    permission_classes = [IsAdmin]

    def put(self, request: Request, name: str, body: CredentialSpec) -> dict[str, Any]:
        """Create or replace a credential. If `secret` is omitted, the stored secret is kept."""
        return _serialize_credential(actions.define_credential(name, body, self.caller.actor))

    def delete(self, request: Request, name: str) -> None:
        """Delete a credential that no tool uses."""
        actions.delete_credential(name, self.caller.actor)
