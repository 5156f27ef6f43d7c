"""Forms that let an operator make one real call to a capability or a tool."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from asgiref.sync import async_to_sync
from django import forms
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from agent_reach.wire import json_validation
from agent_reach.wire.types import ReachRequest
from console import actions
from console.permissions import page_view
from console.queries import tool_arguments
from reach_common import validation
from reach_common.db.executor import DatabaseUnavailable
from reach_common.errors import Problem, ValidationError
from reach_common.services import get_service
from registry.admin.base import add_problem_to_form, get_actor
from registry.auth.grants import ALL_GRANTS
from registry.auth.key_cache import Caller
from registry.models import TOOL_PREFIX, Capability
from routing.call import Call, create_call
from routing.dispatcher import Dispatcher
from routing.observability import call_log
from routing.observability.recorder import Recorder
from toolbox.definition import ToolDefinition
from toolbox.models import Tool

CONSOLE_CALLER = Caller("(console)", "admin", ALL_GRANTS)  # no API key can have this name
MAX_SHOWN_BYTES = 100_000


class CallResult(NamedTuple):
    trace_id: str
    attempt_count: int
    agent_id: str  # empty if the call failed
    problem: Problem | None
    body_text: str


class CapabilityCallForm(forms.Form):
    capability = forms.CharField(widget=forms.TextInput({"list": "capabilities", "autocomplete": "off"}))
    schema_version = forms.CharField(required=False, label="Version")
    timeout_ms = forms.IntegerField(initial=30_000, min_value=1, max_value=300_000, label="Deadline (ms)")
    payload = forms.CharField(initial="{}", widget=forms.Textarea({"rows": 8, "spellcheck": "false"}))

    def build_call(self) -> Call:
        values = {name: value for name, value in self.cleaned_data.items() if value}
        body = validation.convert_value(values | {"payload": _parse_json_field(values, "payload")}, ReachRequest)
        options: dict[str, Any] = {"timeout_ms": body.timeout_ms, "schema_version": body.schema_version}
        return create_call(
            CONSOLE_CALLER, body.capability, body.payload, call_log.generate_sampled_trace_id(), **options
        )


class ToolCallForm(forms.Form):
    timeout_ms = forms.IntegerField(
        required=False, min_value=1, max_value=300_000, label="Deadline (ms)", help_text="Default: the tool's deadline."
    )
    arguments = forms.CharField(widget=forms.Textarea({"rows": 10, "spellcheck": "false"}))

    def build_call(self, tool: Tool) -> Call:
        arguments, timeout_ms = _parse_json_field(self.cleaned_data, "arguments"), self.cleaned_data["timeout_ms"]
        return create_call(
            CONSOLE_CALLER,
            TOOL_PREFIX + tool.name,
            arguments,
            call_log.generate_sampled_trace_id(),
            timeout_ms=timeout_ms,
        )


@page_view
def call_capability(request: HttpRequest) -> HttpResponse:
    initial = {"capability": request.GET.get("capability", "")}
    form = CapabilityCallForm(request.POST if request.method == "POST" else None, initial=initial, label_suffix="")
    context = {
        "form": form,
        "tool": None,
        "capability_names": Capability.objects.values_list("name", flat=True),
        "result": _submit_call(request, form, form.build_call),
    }
    return render(request, "console/manual_call.html", context)


@page_view
def call_tool(request: HttpRequest, name: str) -> HttpResponse:
    tool = get_object_or_404(Tool, name=name)
    definition = ToolDefinition(tool.values)
    initial = {"arguments": tool_arguments.build_skeleton(definition.input_schema)}
    form = ToolCallForm(request.POST if request.method == "POST" else None, initial=initial, label_suffix="")
    context = {
        "form": form,
        "tool": tool,
        "is_idempotent": definition.idempotent,
        "arguments": tool_arguments.list_arguments(definition.input_schema),
        "result": _submit_call(request, form, lambda: form.build_call(tool)),
    }
    return render(request, "console/manual_call.html", context)


def _parse_json_field(values: dict[str, Any], name: str) -> msgspec.Raw:
    try:
        return json_validation.validate_json(values[name].encode())
    except ValueError as error:
        raise ValidationError(name, f"the value is {error}.") from None


def _submit_call(request: HttpRequest, form: forms.Form, build_call: Callable[[], Call]) -> CallResult | None:
    """Make the call if `form` is valid."""
    if not form.is_valid():
        return None
    try:
        call = build_call()
    except Problem as problem:
        add_problem_to_form(form, problem)
        return None
    actions.record_manual_call(call.capability, call.trace_id, get_actor(request))
    close_old_connections()  # do not hold a pooled database connection during the call
    return async_to_sync(_dispatch_call)(get_service(request, Dispatcher), get_service(request, Recorder), call)


async def _dispatch_call(dispatcher: Dispatcher, recorder: Recorder, call: Call) -> CallResult:
    agent_id, error = "", None
    try:
        attempt = await dispatcher.dispatch_call(call)
        agent_id, body = attempt.agent_id, bytes(attempt.result)
    except Problem as problem:
        error, body = problem, msgspec.json.encode(problem.to_problem_details(call.trace_id))
    with suppress(DatabaseUnavailable):
        await recorder.flush()  # so that the linked trace page already has this call
    if len(body) > MAX_SHOWN_BYTES:
        body_text = body[:MAX_SHOWN_BYTES].decode(errors="replace") + "…"
    else:
        body_text = msgspec.json.format(body, indent=2).decode(errors="replace")
    return CallResult(call.trace_id, len(call.state.attempts), agent_id, error, body_text)
