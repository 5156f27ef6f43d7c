"""Admin base classes and form fields, shared by every app."""

import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import msgspec
from django import forms
from django.contrib import admin, messages
from django.db.models import Model, QuerySet
from django.forms.fields import InvalidJSONInput
from django.http import HttpRequest, HttpResponseRedirect
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from agent_reach.wire import json_validation
from reach_common import validation
from reach_common.errors import Problem, ValidationError
from registry import journal
from registry.admin.locking import OptimisticLockAdmin, OptimisticLockMixin


def get_actor(request: HttpRequest) -> str:
    """Return the journal actor of the signed-in user."""
    return f"user {request.user.get_username()}"


def format_admin_link(row: Model, text: object = None) -> str:
    url = reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])
    return format_html('<a href="{}">{}</a>', url, text or row)


@admin.display(description="time", ordering="at")
def format_timestamp(row: Any) -> str:
    return f"{timezone.localtime(row.at):%Y-%m-%d %H:%M:%S %Z}"


def add_problem_to_form(form: forms.BaseForm, problem: Problem) -> None:
    """Add `problem` as an error of the field that it names, or else as a non-field error."""
    if isinstance(problem, ValidationError) and (field := re.sub(r"\[.*", "", problem.field)) in form.fields:
        form.add_error(field, problem.message[0].upper() + problem.message[1:])
    else:
        form.add_error(None, problem.detail)


class StringListField(forms.CharField):
    """A list of strings, entered with commas or spaces between them."""

    widget = forms.TextInput(attrs={"class": "vTextField"})
    is_comma_separated = True  # concurrent edits are merged item by item

    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, **options)

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list | tuple) else value

    def clean(self, value: Any) -> list[str]:
        return str(super().clean(self.prepare_value(value))).replace(",", " ").split()


class JsonField(forms.JSONField):
    """A JSON field with the same validation as API request bodies."""

    widget = forms.Textarea(attrs={"rows": 8, "class": "vLargeTextField"})

    def to_python(self, value: Any) -> Any:
        if self.disabled or not value or not value.strip():
            return value if self.disabled else None
        try:
            parsed_value = msgspec.json.decode(json_validation.validate_json(value.encode()))
            validation.reject_nul_characters(parsed_value)
        except (ValueError, msgspec.DecodeError, Problem) as error:
            raise forms.ValidationError(f"Invalid JSON value: {error}") from None
        return parsed_value

    def bound_data(self, data: Any, initial: Any) -> Any:
        return initial if self.disabled else InvalidJSONInput(data or "")  # redisplay the text exactly as entered


class ActionForm(OptimisticLockMixin, forms.ModelForm):  # type: ignore[type-arg]
    """Validates by a dry run of its action, so that admin and the API reject the same input with the same messages."""

    def run_action(self, actor: str) -> Model:
        raise NotImplementedError

    def clean(self) -> None:
        super().clean()  # also enables the uniqueness checks, since an action would replace a row of the same name
        if self.errors:
            return
        try:
            with journal.dry_run_transaction():
                self.run_action("dry run")
        except Problem as problem:
            add_problem_to_form(self, problem)


class ReadOnlyAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    show_full_result_count = False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class ActionAdmin(OptimisticLockAdmin):
    """Saves through `ActionForm.run_action`, and deletes through `delete_row`."""

    def delete_row(self, row: Any, actor: str) -> None:
        raise NotImplementedError

    def save_model(self, request: HttpRequest, obj: Model, form: ActionForm, change: bool) -> None:
        obj.pk = form.run_action(get_actor(request)).pk

    def delete_model(self, request: HttpRequest, obj: Model) -> None:
        self.delete_row(obj, get_actor(request))

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        with journal.write_transaction():
            for row in queryset:
                self.delete_row(row, get_actor(request))

    def get_deleted_objects(self, objs: Iterable[Any], request: HttpRequest) -> Any:
        # Cascaded rows, such as a capability's policy, need no delete permission of their own.
        rows, counts, _, protected = super().get_deleted_objects(objs, request)  # type: ignore[arg-type]
        return rows, counts, set(), protected

    def get_urls(self) -> Any:
        patterns = super().get_urls()
        for pattern in patterns:
            pattern.callback = _wrap_with_problem_handler(pattern.callback)
        return patterns


def _wrap_with_problem_handler(view: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `view` so that a Problem becomes an error message and a redirect to the same page."""

    @wraps(view)
    def call_view(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return view(request, *args, **kwargs)
        except Problem as problem:
            messages.error(request, problem.detail)
            return HttpResponseRedirect(request.get_full_path())

    return call_view
