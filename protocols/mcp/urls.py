"""URL patterns of the inbound MCP endpoint and the tool approval API."""

from django.urls import path

from protocols.mcp import api
from protocols.mcp.server import views

urlpatterns = [
    path("mcp", views.McpView.as_view()),
    path("api/tool-requests", api.ToolRequestsView.as_view()),
    path("api/tools/<str:name>/approve", api.ApproveToolView.as_view()),
    path("api/tools/<str:name>/reject", api.RejectToolView.as_view()),
]
