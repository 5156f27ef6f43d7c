"""Admin pages for capabilities and their schema versions."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html, format_html_join

from reach_common import validation
from registry.actions import capabilities
from registry.admin.base import ActionAdmin, ActionForm, JsonField, StringListField, format_admin_link
from registry.config import CapabilitySpec
from registry.models import Capability, SchemaVersion


class CapabilityForm(ActionForm):
    aliases = StringListField(help_text="Alternative names of this capability, separated by commas.")

    class Meta:
        model = Capability
        fields = ["name", "description", "idempotent", "fallback", "default_version"]
        widgets = {"description": forms.Textarea(attrs={"rows": 2, "class": "vLargeTextField"})}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["aliases"] = [alias.name for alias in self.instance.aliases.filter(set_by_file=False)]

    def run_action(self, actor: str) -> Capability:
        values = {"name": self.instance.name, **self.cleaned_data}
        if values.get("fallback"):
            values["fallback"] = values["fallback"].name
        if values.get("default_version") == "":
            values["default_version"] = None
        return capabilities.define_capability(validation.convert_value(values, CapabilitySpec), actor)


@admin.register(Capability)
class CapabilityAdmin(ActionAdmin):
    form = CapabilityForm
    list_display = ["name", "description", "idempotent", "format_aliases", "count_endpoints"]
    search_fields = ["name", "description", "aliases__name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Capability]:
        endpoint_count = Count(
            "endpoint_capabilities__endpoint", filter=Q(endpoint_capabilities__endpoint__registered=True), distinct=True
        )
        return Capability.objects.annotate(endpoint_count=endpoint_count).prefetch_related("aliases").order_by("name")

    def get_fields(self, request: HttpRequest, obj: Capability | None = None) -> list[Any]:
        fields = ["name", "description", "idempotent", "aliases", "fallback", "default_version"]
        return [*fields, "format_policy", "format_versions", "format_file_fields"] if obj else fields

    def get_readonly_fields(self, request: HttpRequest, obj: Capability | None = None) -> list[str]:
        return ["name", *obj.set_by_file, "format_policy", "format_versions", "format_file_fields"] if obj else []

    def has_delete_permission(self, request: HttpRequest, obj: Capability | None = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and capabilities.is_set_by_file(obj))

    def delete_row(self, row: Capability, actor: str) -> None:
        capabilities.delete_capability(row.name, actor)

    @admin.display(description="aliases")
    def format_aliases(self, capability: Capability) -> str:
        return ", ".join(capability.alias_names)

    @admin.display(description="endpoints", ordering="endpoint_count")
    def count_endpoints(self, capability: Any) -> int:
        return int(capability.endpoint_count)

    @admin.display(description="policy")
    def format_policy(self, capability: Capability) -> str:
        overrides = ", ".join(f"{name} = {value}" for name, value in capability.policy.effective_values.items())
        return format_admin_link(capability.policy, overrides or "The relay-wide policy, with no overrides")

    @admin.display(description="schema versions")
    def format_versions(self, capability: Capability) -> str:
        version_links = format_html_join(
            "", "{}, ", ((format_admin_link(row, row.version),) for row in capability.versions.all())
        )
        add_url = f"{reverse('admin:registry_schemaversion_add')}?capability={capability.pk}"
        return format_html('{}<a href="{}">add a version</a>', version_links, add_url)

    @admin.display(description="set by relay.yaml")
    def format_file_fields(self, capability: Capability) -> str:
        aliases = [f"the alias {alias}" for alias in capability.aliases.all() if alias.set_by_file]
        return ", ".join([*capability.set_by_file, *aliases]) or "Nothing"


class SchemaVersionForm(ActionForm):
    class Meta:
        model = SchemaVersion
        fields = ["capability", "version", "input_schema", "output_schema"]
        field_classes = {"input_schema": JsonField, "output_schema": JsonField}

    def run_action(self, actor: str) -> SchemaVersion:
        values = {"version": self.instance.version, **self.cleaned_data}
        capability = values.pop("capability", None) or self.instance.capability
        return capabilities.publish_version(
            capability.name, validation.convert_value(values, capabilities.SchemaVersionSpec), actor
        )


@admin.register(SchemaVersion)
class SchemaVersionAdmin(ActionAdmin):
    form = SchemaVersionForm
    list_display = ["__str__", "created_at"]
    list_select_related = ["capability"]
    search_fields = ["capability__name"]

    def get_readonly_fields(self, request: HttpRequest, obj: SchemaVersion | None = None) -> list[str]:
        return ["capability", "version"] if obj else []

    def get_fields(self, request: HttpRequest, obj: SchemaVersion | None = None) -> list[Any]:
        return SchemaVersionForm.Meta.fields

    def delete_row(self, row: SchemaVersion, actor: str) -> None:
        capabilities.delete_version(row.capability.name, row.version, actor)
