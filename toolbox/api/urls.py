"""URL patterns of the tools API."""

from django.urls import path

from toolbox.api import call, credentials, import_export, tools

urlpatterns = [
    path("tools", tools.ToolsView.as_view()),
    path("tools/import", import_export.ImportView.as_view()),
    path("tools/export", import_export.ExportView.as_view()),
    path("tools/<str:name>/call", call.ToolCallView.as_view()),
    path("tools/<str:name>", tools.ToolView.as_view()),
    path("credentials", credentials.CredentialsView.as_view()),
    path("credentials/<str:name>", credentials.CredentialView.as_view()),
]
