"""Read-only views of contexts, for operators only: the history beside the window that a token budget produces."""

from typing import NamedTuple

import msgspec
from django import forms
from django.contrib.auth.decorators import permission_required
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from console.permissions import OPERATE_PERMISSION, page_view
from console.views.listing import get_page, get_search_text
from context import key_state
from context.api.window import MAX_WINDOW_TOKENS
from context.formats.openai import ChatMessage, count_message_tokens
from context.models import Context, Message
from context.window.builder import Window
from context.window.dispositions import MessageDisposition, get_dispositions
from context.window.retention_rules import RetentionRules
from reach_common.errors import Problem
from registry.models import Settings

MAX_WINDOW_MESSAGES = 200  # half from the start of the window and half from its end
MAX_PREVIEW_CHARACTERS = 600
DEFAULT_TOKEN_BUDGET = 8000

require_operator = permission_required(OPERATE_PERMISSION, raise_exception=True)


class BudgetForm(forms.Form):
    max_tokens = forms.IntegerField(min_value=1, max_value=MAX_WINDOW_TOKENS)


class MessageRow(NamedTuple):
    """A message as displayed. `row` and `disposition` are set for history messages, and not for window messages."""

    role: str
    text: str
    token_count: int
    row: Message | None = None
    disposition: MessageDisposition | None = None


@page_view
@require_operator
def list_contexts(request: HttpRequest) -> HttpResponse:
    search_text = get_search_text(request)
    rows = Context.objects.filter(name__isnull=False).order_by("-used_at")
    if search_text:
        rows = rows.filter(name__icontains=search_text) | rows.filter(owner=search_text)
    template_context = {"page": get_page(request, rows), "search_text": search_text}
    return render(
        request, "console/contexts.html", template_context | {"context_settings": Settings.load_current().context}
    )


@page_view
@require_operator
def show_context(request: HttpRequest, name: str) -> HttpResponse:
    matches = list(Context.objects.filter(name=name))
    if owner := request.GET.get("owner"):
        matches = [candidate for candidate in matches if candidate.owner == owner]
    if len(matches) > 1:
        return redirect(reverse("contexts", query={"q": name}))
    if not matches:
        raise Http404
    context = matches[0]
    form = BudgetForm(
        request.GET
        if "max_tokens" in request.GET
        else {"max_tokens": context.window_max_tokens or DEFAULT_TOKEN_BUDGET}
    )
    window, window_error = None, None
    try:
        window = Window(context, form.cleaned_data["max_tokens"]) if form.is_valid() else None
    except Problem as problem:
        window_error = problem

    # Page 1 has the newest messages, because windows are built from those.
    positions = get_page(request, range(context.length - 1, -1, -1))
    rows = list(Message.objects.filter(context=context, position__in=list(positions)).order_by("position"))
    disposition_by_position = get_dispositions(window, rows) if window else {}
    history = [
        MessageRow(
            row.role, _format_preview(_decode_message(row)), row.tokens, row, disposition_by_position.get(row.position)
        )
        for row in rows
    ]
    window_messages = window.messages if window else []
    hidden_count = max(len(window_messages) - MAX_WINDOW_MESSAGES, 0)
    head, tail = window_messages[: MAX_WINDOW_MESSAGES // 2], window_messages[MAX_WINDOW_MESSAGES // 2 + hidden_count :]
    template_context = {
        "context": context,
        "form": form,
        "window": window,
        "window_error": window_error,
        "page": positions,
        "history": history,
        "window_sections": [
            [MessageRow(message.role, _format_preview(message), count_message_tokens(message)) for message in section]
            for section in (head, tail)
        ],
        "hidden_count": hidden_count,
        "locked_values": key_state.get_current_values(context).order_by("key").defer("text"),
        "rules": msgspec.convert(context.rules, RetentionRules),
        "summarizer": Settings.load_current().context.summarizer,
    }
    return render(request, "console/context.html", template_context)


def _decode_message(row: Message) -> ChatMessage:
    return msgspec.json.decode(row.normalized_body or row.body, type=ChatMessage)


def _format_preview(message: ChatMessage) -> str:
    tool_call_texts = (f"{call.function.name}({call.function.arguments})" for call in message.tool_calls or ())
    text = "\n".join([*message.texts, *tool_call_texts]).replace("\0", "\N{SYMBOL FOR NULL}")
    if len(text) <= MAX_PREVIEW_CHARACTERS:
        return text
    return f"{text[:MAX_PREVIEW_CHARACTERS]}… ({len(text) - MAX_PREVIEW_CHARACTERS:,} more characters)"
