"""The admin form for a tool. Only edited fields are written, so the rest of the definition stays exactly as given."""

import re
from typing import Any

import msgspec
from django import forms
from django.utils.html import format_html, format_html_join

from reach_common.documents.loader import Document
from reach_common.errors import Problem, ValidationError
from toolbox import actions
from toolbox.adapters import adapter_classes
from toolbox.admin.base import WIDE_INPUT_ATTRS, ValuesForm, format_yaml, get_credential_choices, make_choices
from toolbox.models import Tool
from toolbox.specs import ToolSpec

COMMON_KEYS = ToolSpec.__struct_fields__
PROTOCOL_KEYS_FIELD = "protocol_keys"
YAML_FIELDS = ("input_schema", "output_schema", "policy", PROTOCOL_KEYS_FIELD)


class TextareaField(forms.CharField):
    def __init__(self, rows: int, help_text: str, label: str | None = None) -> None:
        widget = forms.Textarea({"rows": rows, "class": "vLargeTextField", "spellcheck": "false"})
        super().__init__(required=False, strip=False, label=label, help_text=help_text, widget=widget)

    def to_python(self, value: Any) -> str:
        return re.sub("\r\n?", "\n", super().to_python(value) or "")  # browsers submit line breaks as CRLF


class ToolForm(ValuesForm):
    description = TextareaField(3, "Shown to the model: what the tool does, and when not to use it.")
    protocol = forms.ChoiceField(choices=lambda: make_choices(adapter_classes))
    endpoint = forms.CharField(widget=forms.TextInput({"class": "vLargeTextField"}))
    auth = forms.ChoiceField(required=False, choices=get_credential_choices)
    protocol_keys = TextareaField(5, "", "Protocol options")
    input_schema = TextareaField(
        8, "YAML or JSON: the short form, such as <code>quantity: integer</code>, or JSON Schema."
    )
    output_schema = TextareaField(8, "Same format. Describe each field, so that a model can interpret it.")
    output_filter = TextareaField(3, "The result fields to keep, one per line, such as items.price. Empty keeps all.")
    idempotent = forms.NullBooleanField(
        required=False,
        widget=forms.Select(choices=[("", "Protocol default"), (True, "Yes"), (False, "No")]),
        help_text="Whether a call that may have run can be retried.",
    )
    fallback = forms.CharField(
        required=False, widget=forms.TextInput(WIDE_INPUT_ATTRS), help_text="The name of another tool."
    )
    max_concurrency = forms.IntegerField(required=False)
    rate_per_second = forms.FloatField(required=False)
    policy = TextareaField(3, "Overrides reach_policy, such as <code>timeout: {deadline_ms: 5000}</code>.")

    # The remaining fields together determine where a credential is sent, so a concurrent edit always conflicts.
    mergeable_fields = tuple(name for name in COMMON_KEYS if name not in ("protocol", "endpoint", "auth"))

    class Meta:
        model = Tool
        fields: list[str] = []

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields[PROTOCOL_KEYS_FIELD].help_text = _render_protocol_keys_help()
        if self.instance.pk:
            self.initial.update(_build_initial_data(self.instance.values))

    def run_action(self, actor: str) -> Tool:
        name = self.validate_name()
        changes = {key: self._parse_field(key) for key in self.changed_data}
        if PROTOCOL_KEYS_FIELD in changes:
            old_protocol_values = _select_protocol_values(self.instance.values) if self.instance.pk else {}
            new_protocol_values = _validate_protocol_values(changes.pop(PROTOCOL_KEYS_FIELD))
            changes |= dict.fromkeys(old_protocol_values) | new_protocol_values
        try:
            if self.instance.pk:
                return actions.update_tool(name, changes, actor)
            return actions.define_tool(changes, actor)
        except ValidationError as error:  # attach the error to the form field that contains its path
            key = re.split(r"[.\[]", error.field)[0]
            if key == error.field and key in ("", *COMMON_KEYS):
                raise
            raise ValidationError(key if key in COMMON_KEYS else PROTOCOL_KEYS_FIELD, f"at {error.detail}") from None

    def _parse_field(self, key: str) -> Any:
        """Return the definition value for the form field `key`. None removes the key."""
        value = self.cleaned_data[key]
        if key == "output_filter":
            return [path for line in value.split("\n") if (path := line.strip())] or None
        if key not in YAML_FIELDS:
            return None if value == "" else value
        try:
            return Document(value, "This text", 4 * actions.MAX_DEFINITION_BYTES).values
        except Problem as problem:
            raise ValidationError(key, problem.detail) from None


def _build_initial_data(values: dict[str, Any]) -> dict[str, Any]:
    initial = {
        "protocol": "http",
        **{key: values[key] for key in COMMON_KEYS if key in values},
        PROTOCOL_KEYS_FIELD: _select_protocol_values(values),
    }
    initial |= {key: format_yaml(initial.get(key)) for key in YAML_FIELDS}
    if "idempotent" in values:  # it may be stored as the string "true"
        initial["idempotent"] = msgspec.convert(values["idempotent"], bool, strict=False)
    return initial | {"output_filter": "\n".join(values.get("output_filter", ()))}


def _select_protocol_values(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in COMMON_KEYS}


def _validate_protocol_values(values: Any) -> dict[str, Any]:
    if not isinstance(values, dict | None):
        raise ValidationError(PROTOCOL_KEYS_FIELD, "must be a mapping, such as method: GET.")
    for key in values or ():
        if key in (*COMMON_KEYS, PROTOCOL_KEYS_FIELD):
            raise ValidationError(PROTOCOL_KEYS_FIELD, f"{key} has its own field on this page. Set it there.")
    return values or {}


def _render_protocol_keys_help() -> str:
    keys_by_protocol = {
        protocol: [field.encode_name for field in msgspec.structs.fields(adapter.Spec) if field.name not in COMMON_KEYS]
        for protocol, adapter in adapter_classes.items()
    }
    lines = ((protocol, ", ".join(names) or "none") for protocol, names in keys_by_protocol.items())
    return format_html("YAML or JSON.{}", format_html_join("", "<br><b>{}</b>: {}", lines))
