"""Views for the call log, a single trace and the call graph."""

from datetime import UTC, datetime, timedelta

from django import forms
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone

from agent_reach.wire.types import HTTP_STATUS_BY_CODE
from console import formatting
from console.permissions import action_view, page_view
from console.queries.component_health import SystemHealth
from console.queries.routing_table import MAX_CAPABILITY_LENGTH, PAGE_SIZE
from console.views.listing import get_search_text
from console.visualization import call_graph
from console.visualization.trace_waterfall import build_waterfall
from reach_common.errors import ValidationError
from registry.actions.settings import log_every_call
from registry.admin.base import get_actor
from registry.models import Settings
from routing.models import CallLogEntry

FULL_LOGGING_MINUTES = (15, 60, 240, 1440)
OUTCOME_GROUP_FILTERS = {"failed": Q(status__gt=200), "in_doubt": Q(in_doubt=True)}
UNLOGGED_ERROR_CODES = {
    "unauthenticated",
    "not_found",
    "method_not_allowed",
    "request_timeout",
    "headers_too_large",
    "in_progress",
    "lease_lost",
    "too_large",
    "idempotency_mismatch",
}
OUTCOME_CHOICES = [
    ("", "Any"),
    ("failed", "Any failure"),
    ("in_doubt", "Unknown outcome"),
    *((code, code) for code in ("ok", *sorted({"abandoned", *HTTP_STATUS_BY_CODE} - UNLOGGED_ERROR_CODES))),
]


class CallSearchForm(forms.Form):
    caller = forms.CharField(required=False, max_length=128)
    capability = forms.CharField(required=False, max_length=MAX_CAPABILITY_LENGTH)
    endpoint = forms.CharField(required=False, max_length=128)
    outcome = forms.ChoiceField(required=False, choices=OUTCOME_CHOICES)
    before = forms.DateTimeField(required=False, widget=forms.DateTimeInput({"type": "datetime-local"}))
    trace = forms.RegexField(
        "^[0-9a-f]{32}$",
        required=False,
        strip=True,
        label="Trace ID",
        error_messages={"invalid": "A trace ID must be 32 hexadecimal digits."},
    )
    after_row = forms.IntegerField(required=False, widget=forms.HiddenInput)
    newer_than_row = forms.IntegerField(required=False, widget=forms.HiddenInput)

    def clean_before(self) -> datetime | None:
        before: datetime | None = self.cleaned_data["before"]
        try:
            return before and before.astimezone(UTC)
        except OverflowError:
            raise forms.ValidationError("The date is out of range.") from None

    def filter_calls(self) -> QuerySet[CallLogEntry]:
        criteria = {name: value for name, value in self.cleaned_data.items() if value}
        lookups = {"caller": "caller", "capability": "capability", "endpoint": "agent_id", "before": "at__lt"}
        lookups["newer_than_row"] = "id__gt"
        rows = CallLogEntry.objects.filter(
            **{lookup: criteria[name] for name, lookup in lookups.items() if name in criteria}
        )
        if outcome := criteria.get("outcome"):
            rows = rows.filter(OUTCOME_GROUP_FILTERS.get(outcome) or Q(outcome=outcome))
        if "after_row" in criteria and (cursor_row := CallLogEntry.objects.filter(pk=criteria["after_row"]).first()):
            rows = rows.filter(Q(at__lt=cursor_row.at) | Q(id__lt=cursor_row.pk), at__lte=cursor_row.at)
        return rows.order_by("-at", "-id")


@page_view
def list_calls(request: HttpRequest) -> HttpResponse:
    form = CallSearchForm(request.GET, label_suffix="")
    if form.is_valid() and form.cleaned_data["trace"]:
        return redirect("trace", form.cleaned_data["trace"])
    rows = list(form.filter_calls().defer("passed_over")[: PAGE_SIZE + 1]) if form.is_valid() else []
    log_all_until = Settings.objects.get().log_all_until
    context = {
        "form": form,
        "calls": rows[:PAGE_SIZE],
        "next_cursor": rows[PAGE_SIZE - 1].pk if rows[PAGE_SIZE:] else None,
        "sample_rate": Settings.load_current().log_sample_rate,
        "log_all_until": log_all_until if log_all_until and log_all_until > timezone.now() else None,
        "full_logging_choices": [
            (minutes, formatting.format_duration(timedelta(minutes=minutes))) for minutes in FULL_LOGGING_MINUTES
        ],
    }
    return render(request, "console/calls.html", context)


@action_view
def set_full_logging(request: HttpRequest) -> str:
    """Log every call for the posted number of `minutes`. Zero returns to sampling."""
    minutes = request.POST.get("minutes", "")
    if minutes not in map(str, (0, *FULL_LOGGING_MINUTES)):
        raise ValidationError("minutes", f"must be one of 0, {', '.join(map(str, FULL_LOGGING_MINUTES))}.")
    log_every_call(timedelta(minutes=int(minutes)), get_actor(request))
    return ""


@page_view
def show_trace(request: HttpRequest, trace_id: str) -> HttpResponse:
    waterfall = build_waterfall(trace_id)
    return render(
        request, "console/trace.html", {"trace_id": trace_id, "waterfall": waterfall}, status=200 if waterfall else 404
    )


@page_view
def show_call_graph(request: HttpRequest) -> HttpResponse:
    search_text = get_search_text(request)
    context = {
        "graph": call_graph.build_call_graph(search_text),
        "search_text": search_text,
        "is_stale": SystemHealth.load(timezone.now()).is_celery_down,
    }
    return render(request, "console/call_graph.html", context)
