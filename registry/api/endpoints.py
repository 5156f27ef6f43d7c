"""API views for listing, updating and deregistering endpoints."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.utils import timezone
from msgspec import Struct
from rest_framework.request import Request

from agent_reach.wire.types import Name, RegistrationStatus, StrictStruct
from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from registry.actions import endpoints
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin
from registry.config import HealthCheckConfig
from registry.models import Endpoint, RelayInstance, Settings


class EndpointResponse(Struct, kw_only=True):
    """An endpoint. `health` is the last known status, and is out of date while `health_stale` is true.

    `breakers` has the circuit breaker state of each channel. `breaker` is the state for the first of http, mq and
    in_process that the endpoint supports.
    """

    agent_id: str
    owner: str
    capabilities: list[str]
    pending_capabilities: list[str]
    rejected_capabilities: dict[str, str]
    schema_versions: dict[str, list[str]]
    url: str | None
    health_check_url: str | None
    protocol: str
    supported_channels: list[str]
    metadata: dict[str, Any]
    weight: int
    drained: bool
    max_concurrency: int | None
    rate_per_second: float | None
    backlog: int
    health: str
    health_reason: str
    health_stale: bool
    checked_at: datetime | None
    breaker: str
    breaker_reason: str
    breaker_since: datetime | None
    breaker_trial_at: datetime | None
    breakers: dict[str, str]


class InstanceQuery(StrictStruct, frozen=True):
    instance_id: Name | None = None


def _serialize_endpoints(rows: Sequence[Endpoint]) -> list[EndpointResponse]:
    health_config, backlogs = Settings.load_current().health_check, RelayInstance.sum_backlogs()
    statuses = endpoints.get_registration_statuses(rows, health_config)
    return [_build_response(row, statuses[row.agent_id], health_config, backlogs) for row in rows]


def _serialize_endpoint(endpoint: Endpoint) -> EndpointResponse:
    return _serialize_endpoints([endpoint])[0]


def _build_response(
    endpoint: Endpoint, status: RegistrationStatus, health_config: HealthCheckConfig, backlogs: Counter[str]
) -> EndpointResponse:
    now = timezone.now()
    advertised_rows = endpoint.advertised_capabilities.all()
    derived_fields: dict[str, Any] = {
        "capabilities": [row.tag for row in advertised_rows if row.capability_id],
        "pending_capabilities": status.pending_capabilities,
        "rejected_capabilities": status.rejected_capabilities,
        "schema_versions": {row.tag: row.schema_versions for row in advertised_rows},
        "url": endpoint.url or None,
        "health_check_url": endpoint.health_check_url or None,
        "health_stale": endpoint.is_health_stale(health_config, now),
        "backlog": backlogs[endpoint.agent_id] + endpoint.backlog,
        "breaker": endpoint.get_primary_breaker_state(now),
        "breakers": endpoint.get_breaker_states(now),
    }
    stored_fields = {
        name: getattr(endpoint, name) for name in EndpointResponse.__struct_fields__ if name not in derived_fields
    }
    return EndpointResponse(**stored_fields, **derived_fields)


class EndpointsView(ApiView):
    def get(self, request: Request, query: PageQuery) -> Page[EndpointResponse]:
        """List this API key's endpoints, or all endpoints for an admin API key."""
        rows = Endpoint.objects.filter(registered=True).prefetch_related("advertised_capabilities")
        visible_rows = rows if self.caller.is_admin else rows.filter(owner=self.caller.name)
        page = paginate_queryset(visible_rows, query, lambda row: row)
        return Page(page.count, _serialize_endpoints(page.results))


class EndpointView(ApiView):
    def get_permissions(self) -> list[IsAdmin]:
        return [IsAdmin()] if self.request.method == "PATCH" else []

    def get(self, request: Request, agent_id: str) -> EndpointResponse:
        """Get an endpoint."""
        return _serialize_endpoint(endpoints.get_owned_endpoint(agent_id, self.caller))

    def patch(self, request: Request, agent_id: str, body: endpoints.EndpointUpdate) -> EndpointResponse:
        """Drain, resume or reweight an endpoint. These settings persist across registrations."""
        endpoints.get_owned_endpoint(agent_id, self.caller)
        return _serialize_endpoint(endpoints.update_endpoint(agent_id, body, self.caller.actor))

    def delete(self, request: Request, agent_id: str, query: InstanceQuery) -> None:
        """Deregister an endpoint. Calls in flight finish. If `instance_id` is given, it must be the registered one."""
        endpoints.deregister_endpoint(agent_id, query.instance_id, self.caller)
