"""The registry's Django admin. Forms call actions instead of saving rows directly."""

from django.contrib import admin

from registry.admin import capabilities, capability_requests, endpoints, journal, keys, settings

__all__ = ["capabilities", "capability_requests", "endpoints", "journal", "keys", "settings"]

admin.site.site_header = admin.site.site_title = "Agent-Reach"
admin.site.index_title = "Admin"
