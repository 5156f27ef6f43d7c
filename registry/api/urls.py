"""The registry's routes under /api/."""

from django.urls import path

from registry.api import capabilities, endpoints, keys, schema

urlpatterns = [
    path("endpoints", endpoints.EndpointsView.as_view()),
    path("endpoints/<str:agent_id>", endpoints.EndpointView.as_view()),
    path("capabilities", capabilities.CapabilitiesView.as_view()),
    path("capabilities/<str:name>", capabilities.CapabilityView.as_view()),
    path("capabilities/<str:name>/approve", capabilities.ApproveView.as_view()),
    path("capabilities/<str:name>/merge", capabilities.MergeView.as_view()),
    path("capabilities/<str:name>/reject", capabilities.RejectView.as_view()),
    path("capabilities/<str:name>/schemas", capabilities.VersionsView.as_view()),
    path("capability-requests", capabilities.RequestsView.as_view()),
    path("policy", capabilities.PolicyView.as_view()),
    path("keys", keys.KeysView.as_view()),
    path("keys/<int:key_id>", keys.KeyView.as_view()),
    path("schema", schema.SchemaView.as_view()),
]
