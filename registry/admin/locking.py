"""Optimistic locking for forms that edit stored values.

A form carries a snapshot of the values that it displayed. On submission the snapshot is compared with the stored
values, so a change is detected whatever made it, and a column that the form does not edit never causes a conflict. The
caller must hold `journal.write_transaction()` from loading the row until saving it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.http import HttpRequest, HttpResponse, QueryDict
from django.template.response import TemplateResponse
from django.utils.html import format_html
from django.utils.text import Truncator, capfirst

from registry import journal

SNAPSHOT_INPUT = "_snapshot"
CHECKED_VALUES = ["on"]  # an unchecked box is absent from a submission
MAX_QUOTED_LENGTH = 2000
CONFLICT_MESSAGE = (
    "Conflict: someone else changed this after you opened the page, so nothing was saved. "
    "The form now has their changes and yours. Check it, and submit it again."
)

Snapshot = dict[str, list[str]]  # by input name, as a browser would submit them


class OptimisticLockMixin(forms.BaseForm):
    """Fails validation if a stored value has changed since the page was rendered, and merges that change into `data`.

    The template must render `form.snapshot_input`, and a subclass's `clean` must call this one first. A request with
    no snapshot did not come from a page, and is unconditional.
    """

    unlocked_fields: tuple[str, ...] = ()  # their initial values are defaults, not stored values
    mergeable_fields: tuple[str, ...] = ()  # a concurrent change is no conflict unless this user edited it too

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conflicts: list[str] = []
        self.merged_changes: list[str] = []

    def get_stored_state(self) -> dict[str, str]:
        """Return stored values, by label, that a save depends on but that no field displays."""
        return {}

    def snapshot_input(self) -> str:
        if not (snapshot := self._take_snapshot()):
            return ""
        encoded = msgspec.json.encode(snapshot).decode()
        return format_html('<input type="hidden" name="{}" value="{}">', SNAPSHOT_INPUT, encoded)

    def full_clean(self) -> None:
        if self.is_bound and isinstance(self.data, QueryDict) and SNAPSHOT_INPUT in self.data:
            self.data = self._merge_changes(self.data)
        super().full_clean()

    def clean(self) -> Any:
        if self.conflicts:
            for message in (CONFLICT_MESSAGE, *self.conflicts, *self.merged_changes):
                self.add_error(None, message)
        return super().clean()

    def _get_inputs(self) -> Iterator[tuple[str, forms.BoundField, list[str]]]:
        """Yield the name, field and stored values of each editable input."""
        for bound_field in self:
            field = bound_field.field
            widget: Any = getattr(field.widget, "widget", field.widget)  # admin wraps a relation's widget
            if field.disabled or bound_field.name in self.unlocked_fields or isinstance(widget, forms.PasswordInput):
                continue
            for name, values in _format_value(widget, bound_field.html_name, field.prepare_value(bound_field.initial)):
                yield name, bound_field, _normalize_values(field, values)

    def _take_snapshot(self) -> Snapshot:
        if isinstance(self, forms.ModelForm) and self.instance._state.adding:
            return {}
        state = {label: [value] for label, value in self.get_stored_state().items()}
        return state | {name: values for name, _, values in self._get_inputs()}

    def _merge_changes(self, submitted_data: QueryDict) -> QueryDict:
        """Return `submitted_data` with the concurrent changes applied, and describe each of them."""
        snapshot, merged_data = _parse_snapshot(submitted_data), submitted_data.copy()
        for name, bound_field, stored_values in self._get_inputs():
            field = bound_field.field
            was_editable, original_values = name in snapshot, snapshot.pop(name, [])
            entered_values = _normalize_values(field, submitted_data.getlist(name))
            if stored_values in (original_values, entered_values):
                continue
            was_edited = entered_values != original_values
            # A setting's label is only the last segment of its name.
            label = name if "." in name else str(capfirst(bound_field.label))
            if _is_list(field):
                description = _describe_list_change(label, field, original_values, stored_values)
                values = _merge_lists(original_values, stored_values, entered_values)
            else:
                before, after = _quote_values(field, original_values), _quote_values(field, stored_values)
                description = f"{label} changed from {before} to {after}."
                values = submitted_data.getlist(name) if was_edited else stored_values
                if was_edited:
                    description += " The form has your value, which will replace it."
            merged_data.setlist(name, [", ".join(values)] if _is_text_list(field) else values)
            is_mergeable = was_editable and not was_edited and bound_field.name in self.mergeable_fields
            (self.merged_changes if is_mergeable else self.conflicts).append(description)
        for label, value in self.get_stored_state().items():
            if snapshot.pop(label, [value]) != [value]:  # state that is new was not displayed, and is not overwritten
                self.conflicts.append(self.describe_state_change(label, value))
        for name, text in get_edited_values(submitted_data, snapshot).items():
            self.conflicts.append(f"{name} can no longer be edited here. You entered “{text}”.")
        return merged_data

    def describe_state_change(self, label: str, value: str) -> str:
        return f"{label} is now {value}."


class OptimisticLockAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Runs each submission of a form with `OptimisticLockMixin` under the journal's lock."""

    read_only_cause = "made read-only"

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if request.method != "POST":
            return super().changeform_view(request, object_id, form_url, extra_context)
        with journal.write_transaction():
            if object_id and SNAPSHOT_INPUT in request.POST and self.has_change_permission(request):
                row = self.get_object(request, unquote(object_id))
                if row is None or not self.has_change_permission(request, row):
                    cause = f"{row} was {self.read_only_cause}" if row else f"this {self.opts.verbose_name} was deleted"
                    context = self.admin_site.each_context(request) | get_unsaved_context(request, cause)
                    return TemplateResponse(request, "admin/conflict.html", context, status=409)
            return super().changeform_view(request, object_id, form_url, extra_context)

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        if change and form.merged_changes:
            changes = " ".join(Truncator(description).chars(200) for description in form.merged_changes)
            messages.warning(request, f"Someone else changed this while you edited it. Both edits are kept. {changes}")
        return super().save_form(request, form, change)


def get_unsaved_context(request: HttpRequest, cause: str, unlocked_fields: Iterable[str] = ()) -> dict[str, Any]:
    """Return the template context for a submission whose row can no longer be edited."""
    snapshot: Snapshot = {name: [] for name in unlocked_fields}
    edited_values = get_edited_values(request.POST, snapshot | _parse_snapshot(request.POST))
    return {"title": "Conflict", "cause": cause, "edited_values": list(edited_values.items())}


def get_edited_values(submitted_data: QueryDict, snapshot: Snapshot) -> dict[str, str]:
    """Return the submitted text of each input in `snapshot` that the user edited."""

    def split_words(values: list[str]) -> list[str]:
        return " ".join(values).replace(",", " ").split()

    return {
        name: ", ".join(submitted_data.getlist(name))
        for name, original_values in snapshot.items()
        if (name in submitted_data or original_values == CHECKED_VALUES)
        and split_words(submitted_data.getlist(name)) != split_words(original_values)
    }


def _parse_snapshot(submitted_data: QueryDict) -> Snapshot:
    """Decode the submitted snapshot. A malformed one is read as empty, so every stored value counts as changed."""
    try:
        return msgspec.json.decode(str(submitted_data.get(SNAPSHOT_INPUT, "")), type=Snapshot)
    except msgspec.DecodeError:
        return {}


def _format_value(widget: forms.Widget, name: str, value: Any) -> Iterator[tuple[str, list[str]]]:
    if isinstance(widget, forms.MultiWidget):
        suffixes = widget.widgets_names  # type: ignore[attr-defined]
        for suffix, child, part in zip(suffixes, widget.widgets, widget.decompress(value) or (), strict=True):
            yield from _format_value(child, name + suffix, part)
    elif isinstance(widget, forms.CheckboxInput):
        yield name, CHECKED_VALUES if widget.check_test(value) else []
    else:
        formatted_value = widget.format_value(value)
        yield name, formatted_value if isinstance(formatted_value, list) else [formatted_value or ""]


def _normalize_values(field: forms.Field, values: list[str]) -> list[str]:
    """Remove the differences that a browser introduces: CRLF in a textarea, no newlines in an input, option order."""
    if _is_text_list(field):
        return " ".join(values).replace(",", " ").split()
    newline = "\n" if isinstance(field.widget, forms.Textarea) else ""
    return sorted(re.sub("\r\n?|\n", newline, value) for value in values if value)


def _is_text_list(field: forms.Field) -> bool:
    return getattr(field, "is_comma_separated", False)


def _is_list(field: forms.Field) -> bool:
    return _is_text_list(field) or isinstance(field, forms.MultipleChoiceField | forms.ModelMultipleChoiceField)


def _merge_lists(original_values: list[str], stored_values: list[str], entered_values: list[str]) -> list[str]:
    """Apply to `entered_values` the removals and additions that changed `original_values` into `stored_values`."""
    kept_values = [value for value in entered_values if value in stored_values or value not in original_values]
    added_values = [value for value in stored_values if value not in original_values and value not in entered_values]
    return kept_values + added_values


def _quote_values(field: forms.Field, values: list[str]) -> str:
    if isinstance(field.widget, forms.CheckboxInput):
        return "checked" if values else "unchecked"
    labels = {str(value): str(label) for value, label in getattr(field.widget, "choices", ())}
    text = ", ".join(labels.get(value, value) for value in values)
    return f"“{Truncator(text).chars(MAX_QUOTED_LENGTH)}”" if text else "empty"


def _describe_list_change(label: str, field: forms.Field, original_values: list[str], stored_values: list[str]) -> str:
    differences = {
        "added": [value for value in stored_values if value not in original_values],
        "removed": [value for value in original_values if value not in stored_values],
    }
    summary = " and ".join(f"{verb} {_quote_values(field, values)}" for verb, values in differences.items() if values)
    return f"{label} changed: they {summary or 'reordered it'}."
