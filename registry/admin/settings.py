"""Admin forms for settings and policies.

They are generated from the msgspec types, so a new setting needs no code here.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from django import forms
from django.contrib import admin
from django.db.models import F
from django.http import HttpRequest
from django.utils.html import escape
from msgspec import inspect

from agent_reach.wire import policy
from reach_common.validation import join_path
from registry import config
from registry.actions.settings import replace_policy, replace_settings
from registry.admin.base import ActionAdmin, ActionForm, JsonField, StringListField
from registry.models import LayeredSettings, Policy, Settings


class LayeredSettingsForm(ActionForm):
    def run_action(self, actor: str) -> LayeredSettings:
        row = self.instance
        entered_values = {name: value for name, value in self.cleaned_data.items() if value not in (None, "", [])}
        values = config.unflatten_mapping(
            {name: value for name, value in entered_values.items() if name not in row.set_by_file}
        )
        if isinstance(row, Policy):
            replace_policy(row.capability.name if row.capability else None, values, actor)
        else:
            replace_settings(values, actor)
        return row  # type: ignore[no-any-return]


class LayeredSettingsAdmin(ActionAdmin):
    def get_inherited_values(self, row: Any) -> msgspec.Struct:
        """Return the values that apply where `row` sets none."""
        raise NotImplementedError

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        meta = type("Meta", (), {"model": self.model, "fields": []})
        return type("Form", (LayeredSettingsForm,), {"Meta": meta, **self._build_fields(obj)})

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        if not self.has_change_permission(request, obj):
            return [(None, {"fields": ["set_by_operator", "set_by_file"]})]
        groups: dict[str, list[str]] = {}
        for name in self._build_fields(obj):
            groups.setdefault(name.rpartition(".")[0], []).append(name)
        help_options = {"description": "Leave a value empty to inherit it. Changes take effect without a restart."}
        return [
            (group or None, {"fields": names, **({} if group else help_options)})
            for group, names in sorted(groups.items())
        ]

    def _build_fields(self, row: LayeredSettings) -> dict[str, forms.Field]:
        inherited_values = self.get_inherited_values(row)
        defaults = config.flatten_mapping(msgspec.json.decode(msgspec.json.encode(inherited_values)))
        fields = {}
        for name, field_type in _iter_leaf_types(inspect.type_info(type(inherited_values))):
            field = fields[name] = _build_form_field(field_type)
            field.label, field.initial = name.rpartition(".")[2], row.effective_values.get(name)
            # Only relay.yaml sets `agents`. In admin, grants are edited on the API key.
            field.disabled = name in row.set_by_file or name == "agents"
            default = msgspec.json.encode(defaults[name]).decode()
            field.help_text = "Set by relay.yaml." if field.disabled else escape(f"If empty: {default}")
        return fields


@admin.register(Policy)
class PolicyAdmin(LayeredSettingsAdmin):
    list_display = ["__str__", "format_overrides"]
    list_select_related = ["capability"]
    ordering = [F("capability__name").asc(nulls_first=True)]  # type: ignore[list-item]
    search_fields = ["capability__name"]

    def get_inherited_values(self, row: Policy) -> policy.Policy:
        return Policy().merge_over(Policy.load_relay_wide()) if row.capability else policy.Policy()

    @admin.display(description="overrides")
    def format_overrides(self, row: Policy) -> str:
        return ", ".join(f"{name} = {value}" for name, value in row.effective_values.items())


@admin.register(Settings)
class SettingsAdmin(LayeredSettingsAdmin):
    def get_inherited_values(self, row: Settings) -> config.Settings:
        return config.Settings()


def _iter_leaf_types(node: inspect.Type, path: str = "") -> Iterator[tuple[str, inspect.Type]]:
    if isinstance(node, inspect.StructType):
        for field in node.fields:
            yield from _iter_leaf_types(field.type, join_path(path, field.name))
    else:
        yield path, node


def _build_form_field(field_type: inspect.Type) -> forms.Field:
    match field_type:
        case inspect.UnionType(types=(inner_type, inspect.NoneType())):
            return _build_form_field(inner_type)
        case inspect.BoolType():
            return forms.NullBooleanField(
                required=False, widget=forms.Select(choices=[("", ""), (True, "true"), (False, "false")])
            )
        case inspect.LiteralType(values=values):
            return forms.ChoiceField(required=False, choices=[(value, value) for value in ("", *values)])
        case inspect.StrType() | inspect.Metadata(type=inspect.StrType()):
            return forms.CharField(required=False)
        case inspect.IntType():
            return forms.IntegerField(required=False)
        case inspect.FloatType():
            return forms.FloatField(required=False)
        case inspect.VarTupleType(item_type=inspect.StrType()):
            return StringListField()
    return JsonField(required=False)
