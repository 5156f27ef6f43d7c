"""API views for capabilities, schema versions, capability requests and the relay-wide policy."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from rest_framework.request import Request

from agent_reach.wire import policy
from reach_common.errors import Problem
from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from registry import config
from registry.actions import capabilities, capability_requests
from registry.actions.settings import replace_policy
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin, IsAdminOrReadOnly
from registry.auth.grants import is_granted
from registry.auth.key_cache import Caller
from registry.models import Capability, CapabilityRequest, Policy, SchemaVersion


class CapabilityResponse(Struct):
    name: str
    description: str
    idempotent: bool
    aliases: list[str]
    policy: config.PolicyValues
    fallback: str | None
    default_version: str | None
    versions: list[str]
    retired_versions: list[str]


class SchemaVersionResponse(Struct):
    capability: str
    version: str
    input_schema: Any
    output_schema: Any


class CapabilityRequestResponse(Struct):
    tag: str
    key: str
    status: str
    reason: str
    asked_at: datetime


def _serialize_capability(capability: Capability) -> CapabilityResponse:
    return CapabilityResponse(
        capability.name,
        capability.description,
        capability.idempotent,
        capability.alias_names,
        config.unflatten_mapping(capability.policy.effective_values),
        capability.fallback.name if capability.fallback else None,
        capability.default_version or None,
        [version.version for version in capability.versions.all()],
        capability.retired_versions,
    )


def _reload_and_serialize(capability: Capability) -> CapabilityResponse:
    return _serialize_capability(Capability.objects.get(pk=capability.pk))


def _serialize_version(version: SchemaVersion) -> SchemaVersionResponse:
    return SchemaVersionResponse(version.capability.name, version.version, version.input_schema, version.output_schema)


def _is_visible(capability: Capability, caller: Caller) -> bool:
    return is_granted(caller.grants.reaches + caller.grants.provides, capability.name, capability.alias_names)


def _get_visible_capability(name: str, caller: Caller) -> Capability:
    try:
        capability = capabilities.get_capability(name)
    except Problem as problem:
        if not caller.is_admin:
            problem.extensions.clear()  # the suggestions would reveal names from the whole catalog
        raise
    if not _is_visible(capability, caller):
        raise Problem("forbidden", f"This API key has no `reaches` or `provides` grant for {capability}.")
    return capability


class CapabilitiesView(ApiView):
    permission_classes = [IsAdminOrReadOnly]

    def get(self, request: Request, query: PageQuery) -> Page[CapabilityResponse]:
        """List the capabilities that this API key may call or provide."""
        rows = Capability.objects.prefetch_related("aliases")
        visible_rows = rows.filter(pk__in=[row.pk for row in rows if _is_visible(row, self.caller)])
        return paginate_queryset(
            visible_rows.select_related("policy", "fallback").prefetch_related("versions"), query, _serialize_capability
        )

    def post(self, request: Request, body: config.CapabilitySpec) -> CapabilityResponse:
        """Create or update a capability."""
        return _reload_and_serialize(capabilities.define_capability(body, self.caller.actor))


class CapabilityView(ApiView):
    permission_classes = [IsAdminOrReadOnly]

    def get(self, request: Request, name: str) -> CapabilityResponse:
        """Get a capability."""
        return _serialize_capability(_get_visible_capability(name, self.caller))

    def delete(self, request: Request, name: str) -> None:
        """Delete a capability from the catalog."""
        capabilities.delete_capability(name, self.caller.actor)


class VersionsView(ApiView):
    permission_classes = [IsAdminOrReadOnly]

    def get(self, request: Request, name: str, query: PageQuery) -> Page[SchemaVersionResponse]:
        """List a capability's schema versions."""
        return paginate_queryset(_get_visible_capability(name, self.caller).versions.all(), query, _serialize_version)

    def post(self, request: Request, name: str, body: capabilities.SchemaVersionSpec) -> SchemaVersionResponse:
        """Add a schema version, or replace its schemas."""
        return _serialize_version(capabilities.publish_version(name, body, self.caller.actor))


class RequestsView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request, query: PageQuery) -> Page[CapabilityRequestResponse]:
        """List the pending capability requests."""
        pending_requests = CapabilityRequest.objects.filter(status=CapabilityRequest.Status.PENDING)
        return paginate_queryset(
            pending_requests,
            query,
            lambda row: CapabilityRequestResponse(row.tag, row.owner, row.status, row.reason, row.asked_at),
        )


class ApproveView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, name: str, body: capability_requests.ApproveRequest) -> CapabilityResponse:
        """Approve a requested tag for the API keys that requested it."""
        return _reload_and_serialize(capability_requests.approve_request(name, body, self.caller.actor))


class MergeView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, name: str, body: capability_requests.MergeRequest) -> CapabilityResponse:
        """Make a requested tag an alias of an existing capability."""
        return _reload_and_serialize(capability_requests.merge_request(name, body, self.caller.actor))


class RejectView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, name: str, body: capability_requests.RejectRequest) -> None:
        """Reject a requested tag. The requesting agents receive the reason."""
        capability_requests.reject_request(name, body, self.caller.actor)


class PolicyView(ApiView):
    permission_classes = [IsAdmin]

    def get(self, request: Request) -> policy.Policy:
        """Get the effective relay-wide policy."""
        relay_wide_policy = Policy.load_relay_wide()
        return relay_wide_policy.merge_over(relay_wide_policy)

    def put(self, request: Request, body: config.PolicyValues) -> policy.Policy:
        """Replace the relay-wide values that operators have set."""
        replace_policy(None, body, self.caller.actor)
        return self.get(request)
