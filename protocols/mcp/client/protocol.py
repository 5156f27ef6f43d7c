"""Registers and probes MCP servers. Both list the server's tools."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Raw, Struct

from agent_reach.wire.types import Registration, RegistrationStatus, make_pattern_constraint
from protocols.mcp import replica_actions, wire
from protocols.mcp.client import discovery, sessions
from protocols.mcp.client.http_clients import DiscoveryHttpClient
from protocols.mcp.client.session_cache import SessionCache
from protocols.mcp.models import Replica
from protocols.probe_writer import ProbeWriter
from reach_common import crypto, validation
from reach_common.errors import Problem, ValidationError
from reach_common.http import ssrf
from reach_common.redaction import redact_secrets
from registry.auth.key_cache import Caller
from registry.models import Endpoint
from routing.transports.http_client import ConnectError, HttpClient
from routing.upstream_protocols import registration_executor
from toolbox.adapters.base import UpstreamError

DISCOVERY_TIMEOUT_SECONDS = 10
URL_HINT = "`url` must be the full URL of a running Streamable HTTP MCP server, which often ends in /mcp."


class MetadataOptions(Struct):
    """The `metadata` fields that are validated before the server is contacted. `grouping.py` validates `server`."""

    tool_prefix: Annotated[
        str, make_pattern_constraint("[A-Za-z][A-Za-z0-9_-]*", "a name of letters, digits, _ and -", 32)
    ] = ""


class DiscoveredServer(NamedTuple):
    """A validated registration, with the name and tools that its server reported."""

    registration: Registration
    reported_name: str
    tools: dict[str, discovery.DiscoveredTool]
    fingerprint: str

    def register_replica(self, caller: Caller, reviewed_digests: Collection[str] | None = None) -> RegistrationStatus:
        return replica_actions.register_replica(
            self.registration, caller, self.reported_name, self.tools, self.fingerprint, reviewed_digests
        )


class McpUpstream:
    """The `UpstreamProtocol` for MCP servers."""

    def __init__(self, probe_writer: ProbeWriter) -> None:
        self._probe_writer = probe_writer
        self._probe_sessions = SessionCache()

    async def register_endpoint(
        self, registration: Registration, caller: Caller, denied_networks: Sequence[ssrf.Network]
    ) -> RegistrationStatus:
        server = await discover_server(registration, denied_networks)
        return await registration_executor.run_write(server.register_replica, caller)

    async def probe_endpoint(self, endpoint: Endpoint, http_client: HttpClient) -> str | None:
        """Probe the server by listing its tools, and schedule an update of the stored list."""
        token = crypto.decrypt_secret(endpoint.encrypted_token)
        client = DiscoveryHttpClient(endpoint.url, token, self._probe_sessions, http_client)
        try:
            raw_tools = await discovery.list_tools(client)
        except UpstreamError as error:
            return error.reason
        self._probe_writer.submit_write(endpoint.agent_id, partial(_store_changed_tool_list, endpoint, raw_tools))
        return None


async def discover_server(registration: Registration, denied_networks: Sequence[ssrf.Network]) -> DiscoveredServer:
    """Validate `registration`, and fetch the tools at its `url`. Stores nothing."""
    url = registration.url or ""
    options = validation.convert_value(registration.metadata, MetadataOptions, path="metadata")
    if rejection_reason := ssrf.get_url_rejection_reason(url, denied_networks):
        raise ValidationError("url", f"{rejection_reason}.")
    reported_name, raw_tools = await _fetch_name_and_tools(url, registration.auth_token, denied_networks)
    discovered_tools = await asyncio.to_thread(discovery.parse_tools, raw_tools, options.tool_prefix)
    for index, tag in enumerate(registration.capabilities):
        if tag not in discovered_tools or wire.has_header_arguments(discovered_tools[tag].values):
            message = f"must name a tool of the server whose schema does not use {wire.HEADER_KEYWORD}."
            raise ValidationError(f"capabilities[{index}]", message)
    return DiscoveredServer(
        registration=msgspec.structs.replace(registration, health_check_url=url),
        reported_name="".join(filter(str.isprintable, reported_name[:100])) or "unnamed",
        tools=discovered_tools,
        fingerprint=discovery.compute_fingerprint(raw_tools),
    )


async def _fetch_name_and_tools(
    url: str, token: str | None, denied_networks: Sequence[ssrf.Network]
) -> tuple[str, list[Raw]]:
    http_client = HttpClient(denied_networks)
    client = DiscoveryHttpClient(url, token, SessionCache(), http_client)  # a cached session could have an old name
    try:
        async with asyncio.timeout(DISCOVERY_TIMEOUT_SECONDS):
            session = await sessions.get_or_negotiate_session(client)
            return redact_secrets(session.server_name, client.secrets), await discovery.list_tools(client)
    except UpstreamError as error:
        reason = error.reason
    except ConnectError as error:
        reason = str(error)
    except TimeoutError:
        reason = f"no response within {DISCOVERY_TIMEOUT_SECONDS} s"
    finally:
        await http_client.close()
    detail = f"Listing the tools at `url` failed: {reason}. {URL_HINT}"
    raise Problem("upstream_error", redact_secrets(detail, client.secrets), field="url")


def _store_changed_tool_list(endpoint: Endpoint, raw_tools: list[Raw]) -> None:
    fingerprint = discovery.compute_fingerprint(raw_tools)
    if Replica.objects.filter(endpoint=endpoint).exclude(fingerprint=fingerprint).exists():
        discovered_tools = discovery.parse_tools(raw_tools, endpoint.metadata.get("tool_prefix", ""))
        replica_actions.update_tool_list(endpoint, discovered_tools, fingerprint)
