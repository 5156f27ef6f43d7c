"""The root URL configuration."""

from django.contrib import admin
from django.urls import include, path

from registry.admin.journal import PasswordChangeView

urlpatterns = [
    path("api/", include("routing.api.urls")),
    path("", include("protocols.a2a.urls")),
    path("", include("protocols.mcp.urls")),
    path("api/", include("context.api.urls")),
    path("api/", include("messaging.api.urls")),
    path("api/", include("toolbox.api.urls")),
    path("api/", include("registry.api.urls")),
    path("", include("console.urls")),
    path("admin/password_change/", admin.site.admin_view(PasswordChangeView.as_view())),
    path("admin/", admin.site.urls),
]
