"""The admin page on which an operator approves, merges or rejects a capability request."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Case, QuerySet, When
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse

from reach_common import validation
from reach_common.errors import Problem, find_similar_names
from registry import journal
from registry.actions import capability_requests, endpoint_capabilities
from registry.actions.capability_requests import ApproveRequest, MergeRequest, RejectRequest
from registry.actions.preview import preview_routing_change
from registry.admin.base import ReadOnlyAdmin, add_problem_to_form, get_actor
from registry.admin.locking import OptimisticLockMixin, get_unsaved_context
from registry.models import Alias, Capability, CapabilityRequest, Endpoint, EndpointCapability

Status = CapabilityRequest.Status


class DecisionForm(OptimisticLockMixin, forms.Form):
    """One form with a submit button per decision. Each decision requires `keys`, plus its own fields."""

    keys = forms.MultipleChoiceField(error_messages={"required": "Select the API keys that this decision applies to."})
    description = forms.CharField(required=False, max_length=2000, widget=forms.TextInput({"class": "vTextField"}))
    idempotent = forms.BooleanField(required=False, label="Its calls are idempotent")
    into = forms.ChoiceField(required=False, label="Capability")
    reason = forms.CharField(required=False, max_length=2000, widget=forms.TextInput({"class": "vTextField"}))
    decision = forms.ChoiceField(choices=[(name, name) for name in ("approve", "merge", "reject")])

    unlocked_fields = ("keys", "into", "reason", "decision")
    request_statuses: dict[str, str]  # by API key name

    def get_stored_state(self) -> dict[str, str]:
        return {f"The request of {owner}": status for owner, status in self.request_statuses.items()}

    def clean(self) -> None:
        super().clean()
        required_field = {"merge": "into", "reject": "reason"}.get(self.cleaned_data.get("decision", ""))
        if required_field and required_field not in self.errors and not self.cleaned_data[required_field]:
            self.add_error(required_field, f"This field is required to {self.cleaned_data['decision']} the request.")

    def apply_decision(self, tag: str, actor: str) -> str:
        """Run the action for the decision, and return a confirmation message."""
        values = self.cleaned_data
        key_names = values["keys"]
        if values["decision"] == "merge":
            capability_requests.merge_request(tag, MergeRequest(values["into"], key_names), actor)
            return f"{tag} is now an alias of {values['into']}, which {', '.join(key_names)} may provide."
        if values["decision"] == "reject":
            capability_requests.reject_request(tag, RejectRequest(values["reason"], key_names), actor)
            return f"Rejected {tag} for {', '.join(key_names)}."
        changed_values = {name: values[name] for name in ("description", "idempotent") if name in self.changed_data}
        approval = validation.convert_value({"keys": key_names, **changed_values}, ApproveRequest)
        capability_requests.approve_request(tag, approval, actor)
        return f"Approved {tag} for {', '.join(key_names)}."


@admin.register(CapabilityRequest)
class CapabilityRequestAdmin(ReadOnlyAdmin):
    list_display = ["tag", "owner", "status", "asked_at", "reason"]
    list_filter = ["status"]
    search_fields = ["tag", "owner"]

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return [Case(When(status=Status.PENDING, then=0), default=1).asc(), "-asked_at"]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm("registry.change_capabilityrequest")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        is_decision = request.method == "POST"
        if not (self.has_change_permission(request) if is_decision else self.has_view_or_change_permission(request)):
            raise PermissionDenied
        with journal.write_transaction() if is_decision else nullcontext():
            return self._review_request(request, self.get_object(request, object_id))

    def _review_request(self, request: HttpRequest, capability_request: CapabilityRequest | None) -> HttpResponse:
        if capability_request is None or capability_request.status == Status.CLOSED:
            if request.method == "POST":
                context = self.admin_site.each_context(request)
                cause = "this request was resolved or withdrawn"
                context |= get_unsaved_context(request, cause, ["description", "reason"])
                return TemplateResponse(request, "admin/conflict.html", context, status=409)
            messages.warning(request, "That request has been resolved or withdrawn.")
            return redirect("admin:registry_capabilityrequest_changelist")
        tag = capability_request.tag
        tag_requests = capability_requests.list_requests(tag)
        capability = endpoint_capabilities.find_capability(tag)
        similar_capabilities = _find_similar_capabilities(tag)
        form = _build_decision_form(request, capability_request, tag_requests, capability, similar_capabilities)
        if request.method == "POST":
            try:
                if form.is_valid():
                    messages.success(request, form.apply_decision(tag, get_actor(request)))
                    return redirect("admin:registry_capabilityrequest_changelist")
            except Problem as problem:
                add_problem_to_form(form, problem)
        endpoints_by_owner = _group_endpoints_by_owner(tag)
        context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "title": f"Request to provide {tag}",
            "tag": tag,
            "requests": [(row, endpoints_by_owner[row.owner]) for row in tag_requests],
            "capability": capability,
            "similar": similar_capabilities,
            "form": form,
            "may_decide": self.has_change_permission(request),
        }
        if context["may_decide"]:
            selected_keys = [row.owner for row in tag_requests if row.owner in form["keys"].value()]
            context["selected_keys"] = selected_keys
            context["previews"] = _preview_decisions(tag, selected_keys, form["into"].value(), get_actor(request))
        return TemplateResponse(request, "admin/registry/review_request.html", context)


def _group_endpoints_by_owner(tag: str) -> defaultdict[str, list[Endpoint]]:
    """Return the endpoints that advertise `tag`, by API key name."""
    endpoints_by_owner = defaultdict(list)
    for row in EndpointCapability.objects.filter(tag=tag).select_related("endpoint"):
        endpoints_by_owner[row.endpoint.owner].append(row.endpoint)
    return endpoints_by_owner


def _preview_decisions(
    tag: str, key_names: list[str], merge_target: str | None, actor: str
) -> dict[str, dict[str, Any]]:
    """Return, by decision, the routing `change` that it would make for `key_names`, or an explanatory `message`."""

    def preview_action(action: Callable[[], object]) -> dict[str, Any]:
        if not key_names:
            return {"message": "Select an API key to see which endpoints gain or lose calls."}
        try:
            return {"change": preview_routing_change(action)}
        except Problem as problem:
            return {"message": problem.detail}

    def run_approval() -> None:
        capability_requests.approve_request(tag, ApproveRequest(key_names), actor)

    def run_merge() -> None:
        merge = validation.convert_value({"into": merge_target, "keys": key_names}, MergeRequest)
        capability_requests.merge_request(tag, merge, actor)

    def run_rejection() -> None:
        capability_requests.reject_request(tag, RejectRequest("preview", key_names), actor)

    no_target_preview = {"message": "Choose a capability to see which endpoints gain calls."}
    return {
        "approve": preview_action(run_approval),
        "merge": preview_action(run_merge) if merge_target else no_target_preview,
        "reject": preview_action(run_rejection),
    }


def _find_similar_capabilities(tag: str) -> list[Capability]:
    """Return capabilities with a name or alias similar to `tag`, then those whose description contains its words."""
    names = [*Capability.objects.values_list("name", flat=True), *Alias.objects.values_list("name", flat=True)]
    similar_names = find_similar_names(tag, names)
    capabilities_by_name = endpoint_capabilities.load_capabilities_by_name(similar_names)
    candidates = [capabilities_by_name[name] for name in similar_names]
    for word in tag.split("_"):
        if len(word) > 3:
            candidates += Capability.objects.filter(description__icontains=word)[:3]
    return list(dict.fromkeys(candidates))[:6]


def _build_decision_form(
    request: HttpRequest,
    capability_request: CapabilityRequest,
    tag_requests: QuerySet[CapabilityRequest],
    capability: Capability | None,
    similar_capabilities: list[Capability],
) -> DecisionForm:
    initial: dict[str, Any] = {
        "keys": [capability_request.owner],
        "into": similar_capabilities[0].name if similar_capabilities else "",
    }
    if "preview" in request.GET:  # review.js sends the current selection
        initial = {"keys": request.GET.getlist("keys"), "into": request.GET.get("into")}
    if capability:
        initial |= {"description": capability.description, "idempotent": capability.idempotent}
    form = DecisionForm(request.POST if request.method == "POST" else None, initial=initial)
    form.request_statuses = {row.owner: row.status for row in tag_requests}
    names = ["", *Capability.objects.values_list("name", flat=True)]
    form.fields["keys"].choices = [(row.owner, row.owner) for row in tag_requests]  # type: ignore[attr-defined]
    form.fields["into"].choices = [(name, name) for name in names]  # type: ignore[attr-defined]
    for name in form.fields.keys() & set(capability.set_by_file if capability else ()):
        form.fields[name].disabled = True
    return form
