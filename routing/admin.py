"""The read-only admin page of the call log."""

from django.contrib import admin

from registry.admin.base import ReadOnlyAdmin, format_timestamp
from routing.models import CallLogEntry


@admin.register(CallLogEntry)
class CallLogEntryAdmin(ReadOnlyAdmin):
    list_display = [format_timestamp, "caller", "capability", "schema_version", "agent_id", "outcome", "latency_ms"]
    list_filter = ["outcome"]
    search_fields = ["=trace_id", "=caller", "=capability", "=agent_id"]
    search_help_text = "A trace id, caller, capability or agent id"
