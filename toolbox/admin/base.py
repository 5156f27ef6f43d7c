"""Base classes for the tool and credential pages. A form edits a row's `values`. Rows from relay.yaml are read-only."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from reach_common.documents import yaml_codec
from reach_common.errors import ValidationError
from reach_common.redaction import redact_secrets
from registry.admin.base import ActionAdmin, ActionForm
from toolbox.models import Credential

WIDE_INPUT_ATTRS = {"class": "vTextField"}
SET_BY_FILE_NOTICE = "Defined in relay.yaml. Edit it there."


class ValuesForm(ActionForm):
    name = forms.CharField(widget=forms.TextInput(WIDE_INPUT_ATTRS), help_text="Up to 64 letters, digits, _ and -.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["name"] = self.instance.name
        if self.instance.pk:
            self.fields["name"].disabled, self.fields["name"].help_text = True, "The name cannot be changed."

    def validate_name(self) -> str:
        """Return the submitted name. On the add page, reject an existing one, whose row the action would replace."""
        name: str = self.cleaned_data["name"]
        if not self.instance.pk and type(self.instance).objects.filter(name=name).exists():
            raise ValidationError("name", f"{name} already exists.")
        return name

    def _post_clean(self) -> None:
        """Skip model validation: the form's fields are not model fields, although some share their names."""


class ValuesAdmin(ActionAdmin):
    list_per_page = 50
    read_only_cause = "redefined in relay.yaml"

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        return self.form

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_change_permission(request, obj) and not (obj and obj.set_by_file)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.set_by_file)

    def save_model(self, request: HttpRequest, obj: Any, form: ActionForm, change: bool) -> None:
        super().save_model(request, obj, form, change)
        obj.refresh_from_db()

    def get_read_only_fieldsets(self, row: Any, *extra_fields: str) -> list[Any]:
        description = SET_BY_FILE_NOTICE if row.set_by_file else ""
        return [(None, {"fields": ["render_definition", *extra_fields], "description": description})]

    @admin.display(description="definition")
    def render_definition(self, row: Any) -> str:
        return format_html("<pre>{}</pre>", format_yaml(redact_secrets(row.values)))


def format_yaml(values: Any) -> str:
    return yaml_codec.dump_yaml(values) if values else ""


def make_choices(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(name, name) for name in names]


def get_credential_choices() -> list[tuple[str, str]]:
    return [("", "None"), *((row.name, f"{row.name} ({row.values['type']})") for row in Credential.objects.all())]
