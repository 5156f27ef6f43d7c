"""The form that adds an A2A agent or MCP server by URL, in two steps: a preview, then its confirmation."""

import re
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any, Self

import msgspec
from asgiref.sync import async_to_sync
from django import forms
from django.contrib import messages
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from agent_reach.wire.types import Registration, RegistrationStatus
from console import formatting
from console.permissions import page_view
from console.server_previews import Preview, preview_a2a_agent, preview_mcp_server
from protocols.a2a.actions import register_agent
from protocols.a2a.client.discovery import discover_agent
from protocols.mcp.client.protocol import discover_server
from reach_common import crypto, validation
from reach_common.errors import Problem, ValidationError
from reach_common.services import get_service
from registry.admin.base import StringListField, add_problem_to_form, get_actor
from registry.auth.key_cache import Caller
from registry.models import ApiKey, Endpoint, JournalEntry, Settings
from registry.replication.follower import JournalFollower
from routing import upstream_protocols
from routing.table import RoutingTable

METADATA_FIELDS = ("server", "tool_prefix")


class PreviewState(msgspec.Struct):
    """State passed from one response to the next submission. It is encrypted, because it contains the bearer token."""

    url: str = ""
    auth_token: str = ""
    input_digest: str = ""  # of the previewed registration, its owner, and the registration that it replaces
    item_digests: list[str] = []

    @classmethod
    def decrypt(cls, text: str) -> Self:
        """Return the empty state if `text` is missing or was not encrypted by this deployment."""
        plaintext = crypto.decrypt_secret(text) if text.isascii() else None
        return msgspec.json.decode(plaintext, type=cls) if plaintext else cls()

    def encrypt(self) -> str:
        return crypto.encrypt_secret(msgspec.json.encode(self).decode())


class ServerForm(forms.Form):
    url = forms.CharField(label="URL", help_text="The URL of the MCP server, the A2A agent or its agent card.")
    protocol = forms.ChoiceField(choices=[("mcp", "MCP server"), ("a2a", "A2A agent")], label="Protocol")
    agent_id = forms.CharField(required=False, label="Name", help_text="Default: derived from the URL's host.")
    server = forms.CharField(
        required=False,
        label="Server name",
        help_text="MCP only. Endpoints with the same owner and server name are load-balanced as replicas. "
        "Default: no replicas.",
    )
    tool_prefix = forms.CharField(
        required=False,
        label="Tool prefix",
        help_text="MCP only. Prepended to each tool name. For example, staging_ separates a second deployment's tools.",
    )
    capabilities = StringListField(help_text="Optional. For an A2A agent, tags to provide instead of its skills.")
    auth_token = forms.CharField(
        required=False, label="Bearer token", widget=forms.PasswordInput({"autocomplete": "off"})
    )
    api_key = forms.ModelChoiceField(
        ApiKey.objects.filter(revoked_at=None).order_by("id"),
        empty_label=None,
        label="Owner",
        help_text="The API key that owns the endpoint. Its grants determine which capabilities need approval.",
    )

    def build_registration(self, auth_token: str) -> Registration:
        values: dict[str, Any] = {
            name: value for name, value in self.cleaned_data.items() if value and name != "api_key"
        }
        metadata = {name: values.pop(name) for name in METADATA_FIELDS if name in values}
        if metadata and values["protocol"] != "mcp":
            raise ValidationError(min(metadata), "applies only to MCP servers.")
        values |= {"metadata": metadata, "auth_token": auth_token or None}
        registration = validation.convert_value({"agent_id": _derive_agent_id(values["url"])} | values, Registration)
        # Registering replaces the endpoint that has this agent_id.
        if existing_endpoint := _find_registered_endpoint(registration.agent_id):
            has_same_url = registration.url in (existing_endpoint.url, existing_endpoint.health_check_url)
            has_same_token = crypto.decrypt_secret(existing_endpoint.encrypted_token) == registration.auth_token
            if "agent_id" in values and not has_same_url:
                raise ValidationError("agent_id", "is in use by an endpoint with a different URL.")
            if "agent_id" not in values and not has_same_token:
                raise ValidationError(
                    "agent_id",
                    f"is required, because {existing_endpoint} has this URL and a different bearer token. "
                    "Enter that name to replace its token, or a new name to add a second endpoint.",
                )
        return registration

    def build_owner(self, operator: str) -> Caller:
        api_key: ApiKey = self.cleaned_data["api_key"]
        return Caller(
            api_key.name,
            api_key.role,
            api_key.get_effective_grants(Settings.load_current()),
            api_key.pk,
            operator=operator,
        )


@page_view
def add_server(request: HttpRequest) -> HttpResponse:
    initial = {"protocol": request.GET.get("protocol")}
    form = ServerForm(request.POST if request.method == "POST" else None, initial=initial, label_suffix="")
    previous_state, url = PreviewState.decrypt(request.POST.get("preview", "")), request.POST.get("url", "").strip()
    # The page never shows the token, so an empty field keeps the previous one, unless the URL has changed.
    auth_token = request.POST.get("auth_token", "").strip() or (
        previous_state.auth_token if previous_state.url == url else ""
    )
    state, context = PreviewState(url, auth_token), dict[str, Any](form=form, preview=None)
    if form.is_valid():
        try:
            registration, owner = form.build_registration(auth_token), form.build_owner(get_actor(request))
            inputs = [registration, owner.key_id, _find_registration_version(registration.agent_id)]
            input_digest = sha256(msgspec.json.encode(inputs)).hexdigest()
            shown_digests = previous_state.item_digests if previous_state.input_digest == input_digest else None
            close_old_connections()  # do not hold a pooled database connection during discovery
            if registration.protocol == "mcp":
                result = _submit_mcp_server(request, registration, owner, shown_digests)
            else:
                result = _submit_a2a_agent(request, registration, owner, shown_digests)
        except Problem as problem:
            if isinstance(problem, ValidationError):
                problem.field = problem.field.removeprefix("metadata.")
            add_problem_to_form(form, problem)
        else:
            if isinstance(result, RegistrationStatus):
                messages.success(request, _format_success_message(result))
                return redirect("overview") if result.pending_capabilities else redirect("endpoint", result.agent_id)
            state.input_digest, state.item_digests = input_digest, result.digests
            context |= {
                "preview": result,
                "is_updated": bool(previous_state.input_digest),
                "replaced_endpoint": _find_registered_endpoint(registration.agent_id),
                "can_defer_review": registration.protocol == "mcp" and bool(result.digests),
                "defer_review": "defer_review" in request.POST,
            }
    if auth_token:
        form.fields["auth_token"].widget.attrs["placeholder"] = "Unchanged, unless the URL changes"
    return render(request, "console/add_server.html", context | {"encrypted_state": state.encrypt()})


def _submit_mcp_server(
    request: HttpRequest, registration: Registration, owner: Caller, shown_digests: list[str] | None
) -> Preview | RegistrationStatus:
    """Preview if `shown_digests` is None. Otherwise register: tools that changed since the preview stay pending."""
    listing = async_to_sync(discover_server)(registration, get_service(request, RoutingTable).denied_networks)
    if shown_digests is None:
        return preview_mcp_server(listing, owner)
    approved_digests = [] if "defer_review" in request.POST else shown_digests
    return _commit_registration(request, partial(listing.register_replica, owner, approved_digests))


def _submit_a2a_agent(
    request: HttpRequest, registration: Registration, owner: Caller, shown_digests: list[str] | None
) -> Preview | RegistrationStatus:
    """Register the agent if its card still matches `shown_digests`; otherwise return a new preview.

    A skill's text has no later review.
    """
    denied_networks = get_service(request, RoutingTable).denied_networks
    resolved_registration, card = async_to_sync(discover_agent)(registration, denied_networks)
    preview = preview_a2a_agent(resolved_registration, card, owner)
    if preview.digests != shown_digests:
        return preview
    return _commit_registration(request, partial(register_agent, resolved_registration, card, owner))


@async_to_sync
async def _commit_registration(request: HttpRequest, register: Callable[[], RegistrationStatus]) -> RegistrationStatus:
    async with get_service(request, JournalFollower).read_your_writes(is_write=True):
        return await upstream_protocols.registration_executor.run_write(register)


def _find_registered_endpoint(agent_id: str) -> Endpoint | None:
    return Endpoint.objects.filter(agent_id=agent_id, registered=True).first()


def _find_registration_version(agent_id: str) -> int | None:
    """Return the id of the journal entry for the latest change to the registration of `agent_id`."""
    entries = JournalEntry.objects.filter(topic=JournalEntry.Topic.ENDPOINT, subject=agent_id, event="registered")
    return entries.order_by("id").values_list("id", flat=True).last()


def _derive_agent_id(url: str) -> str:
    """Derive an agent id from the host and a hash of `url`.

    The path and query are omitted, because they often contain a secret and every caller sees the id.
    """
    host = re.sub("^[^/]*//([^/?#]*@)?|[/?#].*", "", url)
    slug = re.sub("[^A-Za-z0-9.]+", "-", host).strip("-.")[:100]
    return f"{slug or 'server'}-{sha256(url.encode()).hexdigest()[:6]}"


def _format_success_message(status: RegistrationStatus) -> str:
    unapproved_by_label = {
        "Pending approval": status.pending_capabilities,
        "Rejected": list(status.rejected_capabilities),
    }
    notes = "".join(
        f" {label}: {formatting.format_list(names, 5)}." for label, names in unapproved_by_label.items() if names
    )
    return f"Added {status.agent_id}.{notes}"
