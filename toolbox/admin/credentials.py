"""Admin pages for credentials."""

from typing import Any, get_args

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.decorators import method_decorator
from django.utils.html import format_html_join
from django.views.decorators.debug import sensitive_post_parameters

from reach_common import crypto, validation
from registry.admin.base import StringListField, format_admin_link
from toolbox import actions
from toolbox.admin.base import WIDE_INPUT_ATTRS, ValuesAdmin, ValuesForm, make_choices
from toolbox.models import Credential, Tool
from toolbox.specs import CredentialSpec

MAX_LISTED_TOOLS = 20


def _make_text_field(help_text: str = "", label: str | None = None) -> forms.CharField:
    return forms.CharField(required=False, label=label, help_text=help_text, widget=forms.TextInput(WIDE_INPUT_ATTRS))


class CredentialForm(ValuesForm):
    type = forms.ChoiceField(choices=make_choices(get_args(CredentialSpec.__annotations__["type"])))
    secret = forms.CharField(
        required=False,
        strip=False,
        widget=forms.PasswordInput({**WIDE_INPUT_ATTRS, "autocomplete": "new-password"}, render_value=False),
        help_text="The token, API key, password or client secret. It is stored encrypted, and never shown again.",
    )
    header = _make_text_field("Defaults to X-API-Key, unless a query parameter is set.")
    query = _make_text_field(label="Query parameter")
    username = _make_text_field()
    token_url = _make_text_field(label="Token URL")
    client_id = _make_text_field()
    scopes = StringListField()
    client_auth = forms.ChoiceField(
        choices=make_choices(get_args(CredentialSpec.__annotations__["client_auth"])),
        help_text="How the token request carries the client ID and secret.",
    )

    class Meta:
        model = Credential
        fields: list[str] = []

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial.update(self.instance.values)
        if self.instance.pk:
            self.fields["secret"].help_text = "The stored secret is never shown. Leave this empty to keep it."

    def get_stored_state(self) -> dict[str, str]:
        """Return a digest of the secret's ciphertext, which detects a change and reveals nothing about the secret."""
        return {"Secret": crypto.hash_api_key(self.instance.encrypted_secret.encode())}

    def describe_state_change(self, label: str, value: str) -> str:
        return f"{label} was replaced."

    def clean(self) -> None:
        super().clean()
        if self.errors and self.cleaned_data.get("secret"):  # or a resubmission would silently keep the old secret
            self.add_error("secret", "Enter the secret again. It is never sent back to the browser.")

    def run_action(self, actor: str) -> Credential:
        values = {key: value for key, value in self.cleaned_data.items() if value and key != "name"}
        return actions.define_credential(self.validate_name(), validation.convert_value(values, CredentialSpec), actor)


@admin.register(Credential)
class CredentialAdmin(ValuesAdmin):
    form = CredentialForm
    list_display = ["name", "get_type", "set_by_file"]
    search_fields = ["name"]
    readonly_fields = ["used_by"]

    @method_decorator(sensitive_post_parameters("secret"))
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return super().changeform_view(request, *args, **kwargs)

    def get_fieldsets(self, request: HttpRequest, obj: Credential | None = None) -> list[Any]:
        if obj and not self.has_change_permission(request, obj):
            return self.get_read_only_fieldsets(obj, "used_by")
        return [
            (None, {"fields": ["name", "type", "secret", *(["used_by"] if obj else [])]}),
            ("For api_key", {"fields": ["header", "query"]}),
            ("For basic", {"fields": ["username"]}),
            ("For oauth2", {"fields": ["token_url", "client_id", "scopes", "client_auth"]}),
        ]

    def delete_row(self, row: Credential, actor: str) -> None:
        actions.delete_credential(row.name, actor)

    @admin.display(description="type")
    def get_type(self, credential: Credential) -> str:
        return str(credential.values["type"])

    def used_by(self, credential: Credential) -> str:
        tools = Tool.objects.filter(auth=credential.name).only("name")
        items: list[str] = [format_admin_link(tool) for tool in tools[:MAX_LISTED_TOOLS]]
        if (unlisted_count := tools.count() - MAX_LISTED_TOOLS) > 0:
            items.append(f"and {unlisted_count:,} more")
        return format_html_join(", ", "{}", ((item,) for item in items)) or "No tool"
