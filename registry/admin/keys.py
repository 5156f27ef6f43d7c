"""Admin pages for API keys."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from reach_common import validation
from registry.actions.keys import ApiKeySpec, create_api_key, revoke_api_key, update_api_key
from registry.admin.base import ActionAdmin, ActionForm, StringListField, get_actor
from registry.auth.grants import GRANT_KINDS, Grants
from registry.models import ApiKey, Settings


class ApiKeyForm(ActionForm):
    provides = StringListField(help_text="Capabilities that it may provide without approval. * is a wildcard.")
    reaches = StringListField(help_text="Capabilities that it may call.")
    tools = StringListField()
    subscribes = StringListField()
    produces = StringListField()
    context_owners = StringListField(help_text="API key names whose shared contexts it accepts.")

    class Meta:
        model = ApiKey
        fields = ["name", "role", "max_concurrency", "rate_per_second"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial.update(self.instance.grants)

    def run_action(self, actor: str) -> ApiKey:
        spec = validation.convert_value({"name": self.instance.name, **self.cleaned_data}, ApiKeySpec)
        if self.instance.pk:
            return update_api_key(self.instance.pk, spec, actor)
        api_key, self.instance.secret = create_api_key(spec, actor)
        return api_key


@admin.register(ApiKey)
class ApiKeyAdmin(ActionAdmin):
    form = ApiKeyForm
    list_display = ["name", "id", "role", "format_grants", "created_at", "revoked_at"]
    list_filter = ["role", ("revoked_at", admin.EmptyFieldListFilter)]
    search_fields = ["name"]
    actions = ["revoke_selected"]
    read_only_cause = "revoked"

    def get_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> list[Any]:
        if obj and not self.has_change_permission(request, obj):
            return ["name", "role", "format_grants", "format_file_grants", "created_at", "revoked_at"]
        fields = ["name", "role", *GRANT_KINDS, "max_concurrency", "rate_per_second"]
        return [*fields, "format_file_grants"] if obj else fields

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> list[str]:
        return ["name", "format_grants", "format_file_grants", "created_at", "revoked_at"] if obj else []

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return super().has_change_permission(request, obj) and not (obj and obj.revoked_at)

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: str | None = None) -> HttpResponse:
        # Render a page instead of a message, which would put the secret in a cookie.
        context = {
            **self.admin_site.each_context(request),
            "title": f"New API key for {obj.name}",
            "secret": obj.secret,
        }
        return TemplateResponse(request, "admin/registry/new_key.html", context)

    @admin.display(description="grants")
    def format_grants(self, api_key: ApiKey) -> str:
        return "everything" if api_key.role == ApiKey.Role.ADMIN else _describe_grants(Grants(**api_key.grants))

    @admin.display(description="also granted by relay.yaml")
    def format_file_grants(self, api_key: ApiKey) -> str:
        file_grants = (agent for agent in Settings.load_current().agents if agent.name == api_key.name)
        return _describe_grants(next(file_grants, Grants()))

    @admin.action(description="Revoke selected API keys", permissions=["change"])
    def revoke_selected(self, request: HttpRequest, api_keys: QuerySet[ApiKey]) -> None:
        for api_key in api_keys.filter(revoked_at=None):
            revoke_api_key(api_key.pk, get_actor(request))
            self.message_user(request, f"Revoked {api_key}.")


def _describe_grants(grants: Grants) -> str:
    descriptions = [f"{kind} {', '.join(patterns)}" for kind in GRANT_KINDS if (patterns := getattr(grants, kind))]
    return "; ".join(descriptions) or "nothing"
