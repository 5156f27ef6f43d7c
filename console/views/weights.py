"""The form and view that set an endpoint's weight."""

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from console.permissions import page_view
from reach_common import validation
from reach_common.errors import Problem
from registry import journal
from registry.actions.endpoints import EndpointUpdate, update_endpoint
from registry.admin.base import add_problem_to_form, get_actor
from registry.admin.locking import OptimisticLockMixin
from registry.models import Endpoint


class WeightForm(OptimisticLockMixin, forms.Form):
    weight = forms.IntegerField(required=False, help_text="Leave empty to use the weight that the endpoint reports.")


def build_weight_form(endpoint: Endpoint, request: HttpRequest | None = None) -> WeightForm:
    data = request.POST if request else None
    return WeightForm(data, initial={"weight": endpoint.operator_weight}, label_suffix="")


@require_POST
@page_view
def set_weight(request: HttpRequest, agent_id: str) -> HttpResponse:
    with journal.write_transaction():
        endpoint = get_object_or_404(Endpoint, agent_id=agent_id)
        form = build_weight_form(endpoint, request)
        if form.is_valid():
            try:
                endpoint = update_endpoint(
                    agent_id, validation.convert_value(form.cleaned_data, EndpointUpdate), get_actor(request)
                )
            except Problem as problem:
                add_problem_to_form(form, problem)
    if form.errors:
        return render(request, "console/set_weight.html", {"form": form, "endpoint": endpoint})
    messages.success(request, f"Set the weight of {agent_id} to {endpoint.weight}.")
    return redirect("endpoint", agent_id)
