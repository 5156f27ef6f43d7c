"""URL patterns of the inbound A2A endpoint."""

import re

from django.urls import re_path

from protocols.a2a import wire
from protocols.a2a.server import views

AGENT_PATH_PATTERN = "^a2a/(?P<capability>[a-z0-9_]{1,64})"

urlpatterns = [
    re_path(rf"{AGENT_PATH_PATTERN}\Z", views.AgentRpcView.as_view()),
    re_path(rf"{AGENT_PATH_PATTERN}/{re.escape(wire.CARD_PATH)}\Z", views.AgentCardView.as_view()),
]
