"""Admin pages for tools, including import and export."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import path, reverse

from reach_common.errors import Problem
from registry.admin.base import ActionForm, add_problem_to_form, get_actor
from toolbox import actions
from toolbox.admin.base import ValuesAdmin, get_credential_choices
from toolbox.admin.tool_form import PROTOCOL_KEYS_FIELD, TextareaField, ToolForm
from toolbox.definition import ToolDefinition
from toolbox.import_export import service
from toolbox.import_export.results import ImportResult
from toolbox.models import Tool

MAX_LISTED_FIELDS = 5


class ImportForm(forms.Form):
    file = forms.FileField(required=False)
    text = TextareaField(12, "A document of more than about 1 MB must be uploaded.", "Or paste it")
    base_url = forms.CharField(
        required=False,
        label="Base URL",
        widget=forms.TextInput({"class": "vLargeTextField"}),
        help_text="OpenAPI only: overrides the document's servers.",
    )
    auth = forms.ChoiceField(
        required=False, choices=get_credential_choices, help_text="OpenAPI only: the credential for all imported tools."
    )
    overwrite_edits = forms.BooleanField(
        required=False, help_text="OpenAPI only: replace edited descriptions, schemas and URLs with the document's."
    )

    def clean(self) -> None:
        if not self.errors and bool(self.cleaned_data["file"]) == bool(self.cleaned_data["text"].strip()):
            raise forms.ValidationError("Either choose a file or paste its text.")

    def run_import(self, actor: str, dry_run: bool) -> ImportResult:
        form_data = self.cleaned_data
        text = form_data["file"].read(service.MAX_DOCUMENT_BYTES + 1) if form_data["file"] else form_data["text"]
        base_url, auth = form_data["base_url"] or None, form_data["auth"] or None
        return service.import_tools(
            text, actor, base_url=base_url, auth=auth, overwrite_edits=form_data["overwrite_edits"], dry_run=dry_run
        )


@admin.register(Tool)
class ToolAdmin(ValuesAdmin):
    form = ToolForm
    list_display = ["name", "summarize_undescribed_fields", "get_protocol", "auth"]
    list_filter = ["endpoint__protocol", "set_by_file"]
    list_select_related = ["endpoint"]
    search_fields = ["name", "definition"]
    readonly_fields = ["list_undescribed_fields"]
    actions = ["export_tools"]

    def get_urls(self) -> Any:
        import_url = path("import/", self.admin_site.admin_view(self.import_view), name="toolbox_tool_import")
        return [import_url, *super().get_urls()]

    def get_fieldsets(self, request: HttpRequest, obj: Tool | None = None) -> list[Any]:
        if obj and not self.has_change_permission(request, obj):
            return self.get_read_only_fieldsets(obj, "list_undescribed_fields")
        schema_fields = [
            "input_schema",
            "output_schema",
            *(["list_undescribed_fields"] if obj else []),
            "output_filter",
        ]
        return [
            (None, {"fields": ["name", "description"]}),
            ("Connection", {"fields": ["protocol", "endpoint", "auth", PROTOCOL_KEYS_FIELD]}),
            ("Arguments and result", {"fields": schema_fields}),
            ("Limits", {"fields": ["idempotent", "fallback", "max_concurrency", "rate_per_second", "policy"]}),
        ]

    def view_on_site(self, tool: Tool) -> str:
        return reverse("tool", args=[tool.name])

    def save_model(self, request: HttpRequest, obj: Any, form: ActionForm, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if undescribed_summary := self.summarize_undescribed_fields(obj):
            messages.warning(request, f"These result fields of {obj} have no description: {undescribed_summary}.")

    def delete_row(self, row: Tool, actor: str) -> None:
        actions.delete_tools([row.name], actor)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Tool]) -> None:
        """Delete the tools in one action, because one may be the fallback of another."""
        actions.delete_tools(list(queryset.values_list("name", flat=True)), get_actor(request))

    @admin.display(description="protocol", ordering="endpoint__protocol")
    def get_protocol(self, tool: Tool) -> str:
        return tool.endpoint.protocol

    @admin.display(description="undescribed output")
    def summarize_undescribed_fields(self, tool: Tool) -> str:
        paths = ToolDefinition(tool.values).undescribed_fields
        overflow_suffix = f" and {len(paths) - MAX_LISTED_FIELDS} more" if paths[MAX_LISTED_FIELDS:] else ""
        return ", ".join(paths[:MAX_LISTED_FIELDS]) + overflow_suffix

    @admin.display(description="output fields with no description")
    def list_undescribed_fields(self, tool: Tool) -> str:
        return ", ".join(ToolDefinition(tool.values).undescribed_fields) or "None"

    @admin.action(description="Export selected tools as YAML", permissions=["change"])
    def export_tools(self, request: HttpRequest, tools: QuerySet[Tool]) -> HttpResponse:
        text = service.export_tools(list(tools.values_list("name", flat=True)))
        headers = {"Content-Disposition": 'attachment; filename="tools.yaml"'}
        return HttpResponse(text, content_type="application/yaml; charset=utf-8", headers=headers)

    def import_view(self, request: HttpRequest) -> HttpResponse:
        if not (self.has_add_permission(request) and self.has_change_permission(request)):
            raise PermissionDenied
        form = ImportForm(request.POST, request.FILES) if request.method == "POST" else ImportForm()
        is_preview = "preview" in request.POST
        context = {"title": "Import tools", "opts": self.opts, "form": form, "is_preview": is_preview}
        if form.is_valid():
            try:
                result = form.run_import(get_actor(request), dry_run=is_preview)
                # Lists of pairs: in a template, a tool named `items` would shadow the dict method.
                context |= {
                    "imported": result,
                    "skipped": list(result.skipped.items()),
                    "warnings": list(result.warnings.items()),
                    "changes": list(result.format_changes().items()),
                    "kept_edits": list(result.format_kept_edits().items()),
                }
            except Problem as problem:
                add_problem_to_form(form, problem)
        return TemplateResponse(request, "admin/toolbox/import.html", self.admin_site.each_context(request) | context)
