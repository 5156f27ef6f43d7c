"""URLs of the pages for capabilities, endpoints and tools. A tool is both a capability and an endpoint."""

from django.http import Http404
from django.urls import NoReverseMatch, reverse

from registry.models import TOOL_PREFIX


def get_tool_url(agent_id: str) -> str:
    try:
        return reverse("tool", args=[agent_id.removeprefix(TOOL_PREFIX)])
    except NoReverseMatch:
        raise Http404 from None


def get_capability_url(name: str) -> str:
    return get_tool_url(name) if name.startswith(TOOL_PREFIX) else reverse("capability", args=[name])


def get_endpoint_url(agent_id: str) -> str:
    return get_tool_url(agent_id) if agent_id.startswith(TOOL_PREFIX) else reverse("endpoint", args=[agent_id])
