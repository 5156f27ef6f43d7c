"""Admin pages for endpoints."""

import json

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from agent_reach.wire.types import Weight
from reach_common import validation
from reach_common.redaction import redact_secrets
from registry import journal
from registry.actions.endpoints import (
    EndpointUpdate,
    purge_endpoint,
    remove_endpoint,
    restore_endpoint,
    update_endpoint,
)
from registry.admin.base import ActionAdmin, ActionForm, get_actor
from registry.models import Endpoint

REPORTED_FIELDS = [
    "owner",
    "registered",
    "removed",
    "format_capabilities",
    "format_url",
    "format_health_check_url",
    "protocol",
    "supported_channels",
    "reported_weight",
    "format_metadata",
    "max_concurrency",
    "rate_per_second",
    "has_auth_token",
    "heartbeat_at",
]
OPERATOR_FIELDS_DESCRIPTION = (
    "These persist across registrations. The endpoint's console page shows which callers a drain would affect."
)
OBSERVED_FIELDS = [
    "health",
    "health_reason",
    "health_since",
    "checked_at",
    "format_breaker_state",
    "breaker_reason",
    "breaker_since",
]


class EndpointForm(ActionForm):
    class Meta:
        model = Endpoint
        fields = ["drained", "operator_weight"]

    def run_action(self, actor: str) -> Endpoint:
        weight = self.cleaned_data["operator_weight"]
        if weight is not None:
            validation.convert_value(weight, Weight, path="operator_weight")
        return update_endpoint(self.instance.agent_id, EndpointUpdate(self.cleaned_data["drained"], weight), actor)


@admin.register(Endpoint)
class EndpointAdmin(ActionAdmin):
    form = EndpointForm
    list_display = [
        "agent_id",
        "owner",
        "format_capabilities",
        "health",
        "format_breaker_state",
        "weight",
        "format_state",
    ]
    list_filter = ["registered", "health", "breaker", "drained", "removed"]
    search_fields = ["agent_id", "owner", "advertised_capabilities__tag"]
    actions = ["drain_selected", "resume_selected", "remove_selected", "restore_selected"]
    readonly_fields = REPORTED_FIELDS + OBSERVED_FIELDS
    fieldsets = [
        ("Operator settings", {"fields": ["drained", "operator_weight"], "description": OPERATOR_FIELDS_DESCRIPTION}),
        ("Reported by the agent", {"fields": [*REPORTED_FIELDS]}),
        ("Observed by the relay", {"fields": [*OBSERVED_FIELDS]}),
    ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Endpoint]:
        return Endpoint.objects.prefetch_related("advertised_capabilities")

    def view_on_site(self, endpoint: Endpoint) -> str:
        return f"/endpoints/{endpoint.agent_id}/"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def delete_row(self, row: Endpoint, actor: str) -> None:
        purge_endpoint(row.agent_id, actor)

    @admin.display(description="capabilities")
    def format_capabilities(self, endpoint: Endpoint) -> str:
        rows = endpoint.advertised_capabilities.all()
        return ", ".join(row.tag if row.capability_id else f"{row.tag} (not approved)" for row in rows)

    @admin.display(description="state")
    def format_state(self, endpoint: Endpoint) -> str:
        if endpoint.removed:
            return "removed"
        if not endpoint.registered:
            return "deregistered"
        return "drained" if endpoint.drained else "registered"

    @admin.display(description="breaker", ordering="breaker")
    def format_breaker_state(self, endpoint: Endpoint) -> str:
        return endpoint.get_primary_breaker_state(timezone.now()).replace("_", " ")

    @admin.display(description="url")
    def format_url(self, endpoint: Endpoint) -> str:
        return redact_secrets(endpoint.url)

    @admin.display(description="health check url")
    def format_health_check_url(self, endpoint: Endpoint) -> str:
        return redact_secrets(endpoint.health_check_url)

    @admin.display(description="metadata")
    def format_metadata(self, endpoint: Endpoint) -> str:
        return json.dumps(redact_secrets(endpoint.metadata), ensure_ascii=False)

    @admin.display(boolean=True)
    def has_auth_token(self, endpoint: Endpoint) -> bool:
        return bool(endpoint.encrypted_token)

    @admin.action(description="Drain selected endpoints", permissions=["change"])
    def drain_selected(self, request: HttpRequest, endpoints: QuerySet[Endpoint]) -> None:
        self._set_drained(request, endpoints, True)

    @admin.action(description="Resume selected endpoints", permissions=["change"])
    def resume_selected(self, request: HttpRequest, endpoints: QuerySet[Endpoint]) -> None:
        self._set_drained(request, endpoints, False)

    @admin.action(description="Remove selected endpoints, and refuse their registrations", permissions=["change"])
    def remove_selected(self, request: HttpRequest, endpoints: QuerySet[Endpoint]) -> None:
        with journal.write_transaction():
            for endpoint in endpoints:
                remove_endpoint(endpoint.agent_id, get_actor(request))
        self.message_user(request, f"Removed: {', '.join(map(str, endpoints))}.")

    @admin.action(description="Restore selected endpoints", permissions=["change"])
    def restore_selected(self, request: HttpRequest, endpoints: QuerySet[Endpoint]) -> None:
        for endpoint in endpoints:
            restore_endpoint(endpoint.agent_id, get_actor(request))
        self.message_user(request, f"Restored: {', '.join(map(str, endpoints))}.")

    def _set_drained(self, request: HttpRequest, endpoints: QuerySet[Endpoint], drained: bool) -> None:
        for endpoint in endpoints:
            update_endpoint(endpoint.agent_id, EndpointUpdate(drained=drained), get_actor(request))
        self.message_user(request, f"{'Drained' if drained else 'Resumed'}: {', '.join(map(str, endpoints))}.")
