"""URL routes of the console."""

from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path, register_converter
from django.urls.converters import StringConverter

from console.views import (
    api_keys,
    calls,
    capabilities,
    contexts,
    dead_letters,
    endpoints,
    manual_calls,
    metrics,
    overview,
    servers,
    subscriptions,
    tool_requests,
    tools,
    weights,
)


class NameConverter(StringConverter):
    regex = "[A-Za-z0-9._:@+-]{1,128}"


register_converter(NameConverter, "name")

urlpatterns = [
    path("", overview.show_overview, name="overview"),
    path("seen/", overview.mark_activity_seen, name="mark-activity-seen"),
    path("findings/", overview.list_findings, name="findings"),
    path("findings/<int:finding_id>/dismiss/<int:last_row_id>/", overview.dismiss_finding, name="dismiss-finding"),
    path("incidents/", overview.list_incidents, name="incidents"),
    path("requests/<int:request_id>/approve/", overview.approve_capability_request, name="approve-capability-request"),
    path("endpoints/<name:agent_id>/", endpoints.show_endpoint, name="endpoint"),
    path("endpoints/<name:agent_id>/probe/", endpoints.handle_probe, name="probe-endpoint"),
    path("endpoints/<name:agent_id>/drain/", endpoints.handle_drain, name="drain-endpoint"),
    path("endpoints/<name:agent_id>/resume/", endpoints.handle_resume, name="resume-endpoint"),
    path("endpoints/<name:agent_id>/remove/", endpoints.handle_remove, name="remove-endpoint"),
    path("endpoints/<name:agent_id>/restore/", endpoints.handle_restore, name="restore-endpoint"),
    path("endpoints/<name:agent_id>/reweight/", weights.set_weight, name="set-endpoint-weight"),
    path("endpoints/<name:agent_id>/reset/", endpoints.handle_breaker_reset, name="reset-breaker"),
    path("capabilities/", capabilities.list_capabilities, name="capabilities"),
    path("capabilities/<name:name>/", capabilities.show_capability, name="capability"),
    path(
        "capabilities/<name:name>/<name:version>/retire/", capabilities.retire_capability_version, name="retire-version"
    ),
    path(
        "capabilities/<name:name>/<name:version>/restore/",
        capabilities.restore_capability_version,
        name="restore-version",
    ),
    path("servers/new/", servers.add_server, name="add-server"),
    path("tools/", tools.list_tools, name="tools"),
    path("tools/<name:name>/", tools.show_tool, name="tool"),
    path("tools/<name:name>/try/", manual_calls.call_tool, name="call-tool"),
    path("tool-requests/", tool_requests.list_tool_requests, name="tool-requests"),
    path("tool-requests/<int:last_id>/approve/", tool_requests.approve_new_tools, name="approve-new-tools"),
    path("tool-requests/<name:name>/<int:request_id>/approve/", tool_requests.approve_tool, name="approve-tool"),
    path("tool-requests/<name:name>/<int:request_id>/reject/", tool_requests.reject_tool, name="reject-tool"),
    path("messages/", subscriptions.list_subscriptions, name="subscriptions"),
    path(
        "messages/subscriptions/<int:subscription_id>/delete/",
        subscriptions.delete_subscription,
        name="delete-subscription",
    ),
    path("messages/dead-letters/", dead_letters.list_dead_letters, name="dead-letters"),
    path(
        "messages/dead-letters/chosen/",
        dead_letters.resolve_selected_dead_letters,
        name="resolve-selected-dead-letters",
    ),
    path(
        "messages/dead-letters/matching/",
        dead_letters.resolve_matching_dead_letters,
        name="resolve-matching-dead-letters",
    ),
    path("messages/dead-letters/<int:dead_letter_id>/", dead_letters.handle_dead_letter, name="dead-letter"),
    path("messages/timeouts/", dead_letters.list_timed_out_requests, name="timed-out-requests"),
    path(
        "messages/timeouts/pick-up/", dead_letters.acknowledge_timed_out_requests, name="acknowledge-timed-out-requests"
    ),
    path("contexts/", contexts.list_contexts, name="contexts"),
    path("contexts/<name:name>/", contexts.show_context, name="context"),
    path("calls/", calls.list_calls, name="calls"),
    path("calls/sample/", calls.set_full_logging, name="set-full-logging"),
    path("traces/<name:trace_id>/", calls.show_trace, name="trace"),
    path("map/", calls.show_call_graph, name="call-graph"),
    path("try/", manual_calls.call_capability, name="call-capability"),
    path("keys/", api_keys.list_api_keys, name="api-keys"),
    path("keys/new/", api_keys.edit_api_key, name="create-api-key"),
    path("keys/<int:key_id>/", api_keys.edit_api_key, name="edit-api-key"),
    path("keys/<int:key_id>/rotate/", api_keys.handle_rotate, name="rotate-api-key"),
    path("keys/<int:key_id>/revoke/", api_keys.handle_revoke, name="revoke-api-key"),
    path("login/", LoginView.as_view(template_name="console/login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("metrics", metrics.MetricsView.as_view()),
]
