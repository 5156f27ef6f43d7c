"""Views for messages that need manual handling: dead letters and timed-out requests."""

from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Model, Q, QuerySet
from django.db.models.functions import Left
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from console import formatting
from console.permissions import action_view, page_view, redirect_back
from console.queries import id_ranges
from console.queries.id_ranges import IdRange
from console.queries.routing_table import PAGE_SIZE
from messaging import actions
from messaging.models import DeadLetter, PendingRequest
from reach_common.errors import Problem
from registry.admin.base import get_actor

MAX_SCANNED_ROWS, MAX_BULK_ROWS = 50_000, 10_000
MAX_PREVIEW_CHARACTERS = 2000  # per payload in a list
REPLAY_FAILURE_CAUSES = "no subscription matches, the subscription is full or suspended, or the request timed out"


class CursorForm(forms.Form):
    up_to = forms.IntegerField(required=False, min_value=0, max_value=2**62, widget=forms.HiddenInput)


class DeadLetterSearchForm(CursorForm):
    down_to = forms.IntegerField(required=False, min_value=0, max_value=2**62, widget=forms.HiddenInput)
    topic = forms.CharField(required=False, max_length=200)
    subscription = forms.CharField(
        required=False, max_length=257, widget=forms.TextInput({"placeholder": "owner/name"})
    )
    publisher = forms.CharField(required=False, max_length=128)
    reason = forms.ChoiceField(
        required=False,
        choices=[("", "Any"), *((reason, reason.replace("_", " ")) for reason in DeadLetter.Reason.values)],
    )

    def filter_dead_letters(self) -> tuple[QuerySet[DeadLetter], IdRange]:
        """Return the matching dead letters and the id range that was searched."""
        if not self.is_valid():
            return DeadLetter.objects.none(), IdRange(0, 0, False)
        criteria = self.cleaned_data
        lookups = {"topic": "message__topic", "publisher": "message__publisher", "reason": "reason"}
        condition = Q(**{lookup: criteria[name] for name, lookup in lookups.items() if criteria[name]})
        if criteria["down_to"]:
            condition &= Q(pk__gte=criteria["down_to"])
        if criteria["subscription"]:
            owner, _, name = criteria["subscription"].partition("/")
            condition &= Q(subscription__owner=owner, subscription__name=name)
        id_range = id_ranges.get_latest_range(DeadLetter, MAX_SCANNED_ROWS, criteria["up_to"])
        return DeadLetter.objects.filter(condition, id_range.condition), id_range


@page_view
def list_dead_letters(request: HttpRequest) -> HttpResponse:
    form = DeadLetterSearchForm(request.GET, label_suffix="")
    matches, id_range = form.filter_dead_letters()
    rows = matches.select_related("message", "subscription").defer("message__payload")
    match_count = matches.count()
    context = {
        "form": form,
        "match_count": match_count,
        "bulk_scope": _describe_bulk_scope(match_count, id_range),
        **_paginate_newest_first(rows, id_range),
    }
    return render(request, "console/dead_letters.html", context)


@page_view
def handle_dead_letter(request: HttpRequest, dead_letter_id: int) -> HttpResponse:
    """Show one dead letter on GET. Replay or drop it on POST."""
    queryset = DeadLetter.objects.filter(pk=dead_letter_id)
    if request.method != "POST":
        dead_letter = get_object_or_404(queryset.select_related("message", "subscription"))
        return render(request, "console/dead_letter.html", {"dead_letter": dead_letter})
    if not queryset.exists():
        messages.error(request, f"Dead letter {dead_letter_id} was already replayed or dropped.")
    elif not _replay_or_drop(request, queryset):
        return redirect_back(request)
    return redirect("dead-letters")


@require_POST
@page_view
def resolve_selected_dead_letters(request: HttpRequest) -> HttpResponse:
    _replay_or_drop(request, DeadLetter.objects.filter(pk__in=_parse_selected_ids(request)))
    return redirect_back(request)


@page_view
def resolve_matching_dead_letters(request: HttpRequest) -> HttpResponse:
    """Replay or drop up to `MAX_BULK_ROWS` search results on POST, oldest first. A GET asks for confirmation of a drop.

    The `up_to` parameter excludes dead letters that arrived after the search.
    """
    form = DeadLetterSearchForm(request.GET)
    dead_letters = form.filter_dead_letters()[0].order_by("pk")[:MAX_BULK_ROWS]
    if request.method != "POST":
        filters = [(name, value) for name, value in form.cleaned_data.items() if value and not form[name].is_hidden]
        # The button submits the first and last id. Otherwise a second click would drop the next batch too.
        ids = list(dead_letters.values_list("pk", flat=True))
        return render(request, "console/drop_dead_letters.html", {"dead_letter_ids": ids, "filters": filters})
    _replay_or_drop(request, dead_letters)
    query = request.GET.copy()
    for field in form.hidden_fields():
        query.pop(field.name, None)
    return redirect(f"{reverse('dead-letters')}?{query.urlencode()}")


@page_view
def list_timed_out_requests(request: HttpRequest) -> HttpResponse:
    form = CursorForm(request.GET)
    id_range = id_ranges.get_latest_range(
        PendingRequest, MAX_SCANNED_ROWS, form.cleaned_data["up_to"] if form.is_valid() else None
    )
    timed_out_requests = PendingRequest.filter_timed_out().filter(id_range.condition).select_related("message", "reply")
    context = _paginate_newest_first(timed_out_requests.defer("message__payload", "reply__payload"), id_range)
    # A separate query, so that only the payloads on this page are read.
    page_requests = PendingRequest.objects.filter(pk__in=[row.pk for row in context["rows"]])
    payload_rows = page_requests.values_list(
        "pk", Left("message__payload", MAX_PREVIEW_CHARACTERS + 1), Left("reply__payload", MAX_PREVIEW_CHARACTERS + 1)
    )
    payloads = {pk: previews for pk, *previews in payload_rows}
    context["rows"] = [(row, *payloads[row.pk]) for row in context["rows"] if row.pk in payloads]
    return render(
        request, "console/timed_out_requests.html", context | {"max_preview_characters": MAX_PREVIEW_CHARACTERS}
    )


@action_view
def acknowledge_timed_out_requests(request: HttpRequest) -> str:
    count = actions.acknowledge_timed_out_requests(
        PendingRequest.filter_timed_out().filter(pk__in=_parse_selected_ids(request)), get_actor(request)
    )
    return f"Acknowledged {formatting.format_count(count, 'timed-out request')}."


def _describe_bulk_scope(match_count: int, id_range: IdRange) -> str:
    """Describe which matches a bulk action covers. There may be older matches outside `id_range`."""
    if match_count <= MAX_BULK_ROWS:
        return f"{'these' if id_range.has_older else 'all'} {match_count:,}"
    return f"the oldest {MAX_BULK_ROWS:,}{' of these' if id_range.has_older else ''}"


def _paginate_newest_first(queryset: QuerySet[Any], id_range: IdRange) -> dict[str, Any]:
    """Return the template context for one page of `queryset`, with the cursor of the next page."""
    rows: list[Model] = list(queryset.order_by("-pk")[: PAGE_SIZE + 1])
    next_cursor = id_range.first_id - 1 if id_range.has_older else None
    if len(rows) > PAGE_SIZE:
        next_cursor = rows[PAGE_SIZE].pk
    return {"rows": rows[:PAGE_SIZE], "next_cursor": next_cursor, "id_range": id_range}


def _parse_selected_ids(request: HttpRequest) -> list[int]:
    ids = [int(value) for value in request.POST.getlist("id") if value.isdecimal() and len(value) < 19]
    if not ids:
        raise Problem("invalid_request", "Select at least one row.")
    return ids


def _replay_or_drop(request: HttpRequest, dead_letters: QuerySet[DeadLetter]) -> bool:
    """Apply the posted `verb` to `dead_letters` and add a result message. Return whether none remain."""
    verb, remaining_count = request.POST.get("verb"), 0
    if verb == "replay":
        resolved_count, remaining_count = actions.replay_dead_letters(dead_letters, get_actor(request))
    elif verb == "drop":
        resolved_count = actions.drop_dead_letters(dead_letters, get_actor(request))
    else:
        raise Problem("invalid_request", 'verb must be "replay" or "drop".')
    if resolved_count or not remaining_count:
        verb_text = "Replayed" if verb == "replay" else "Dropped"
        messages.success(request, f"{verb_text} {formatting.format_count(resolved_count, 'dead letter')}.")
    if remaining_count:
        remaining_text = formatting.format_count(remaining_count, "dead letter was", "dead letters were")
        messages.error(request, f"{remaining_text} not replayed: {REPLAY_FAILURE_CAUSES}.")
    return not remaining_count
