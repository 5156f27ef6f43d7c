"""Previews of the registration of an MCP server or an A2A agent. Each runs the real action and rolls it back."""

from hashlib import sha256
from typing import NamedTuple

import msgspec

from agent_reach.wire.types import Registration
from console import formatting
from console.definition_text import format_definition, format_tool
from protocols.a2a.actions import register_agent
from protocols.a2a.card_parser import ParsedAgentCard
from protocols.mcp import approval_queries
from protocols.mcp.client.protocol import DiscoveredServer
from protocols.mcp.models import Replica, ReplicaTool
from reach_common.redaction import redact_secrets
from registry import journal
from registry.auth.key_cache import Caller
from registry.models import EndpointCapability
from toolbox.models import Tool

NAME_CONFLICT_MESSAGE = (
    "Name conflict: will be pending review. To keep both tools, such as staging and production, set a tool prefix."
)


class PreviewItem(NamedTuple):
    """A tool or a skill."""

    name: str
    effect: str  # what a confirmation does with it
    definition: str
    digest: str = ""  # identifies it in the confirmation
    needs_attention: bool = False


class Preview(NamedTuple):
    summary: str
    items: list[PreviewItem]

    @property
    def digests(self) -> list[str]:
        return [item.digest for item in self.items if item.digest]


def preview_mcp_server(listing: DiscoveredServer, owner: Caller) -> Preview:
    """Preview the registration of `listing`. Only the tools that confirming would approve have a digest."""
    with journal.dry_run_transaction():
        existing_tool_ids = set(Tool.objects.values_list("pk", flat=True))
        listing.register_replica(owner, [tool.digest for tool in listing.tools.values()])
        replica = Replica.objects.get(endpoint__agent_id=listing.registration.agent_id)
        imported_tools = approval_queries.get_imported_tools([replica.server])
        replica_tools = list(replica.replica_tools.all())
        peers = Replica.objects.filter(server=replica.server, endpoint__registered=True).exclude(pk=replica.pk)
        peer_ids = sorted(peers.values_list("endpoint__agent_id", flat=True))
    items = [
        _describe_replica_tool(
            row, (replica.server, row.remote_name) in imported_tools, row.tool_id in existing_tool_ids
        )
        for row in replica_tools
    ]
    peers_text = (
        f"Calls will be load-balanced with {formatting.format_list(peer_ids)}" if peer_ids else "It has no replicas"
    )
    return Preview(f"The server lists {formatting.format_count(len(items), 'tool')}. {peers_text}.", items)


def preview_a2a_agent(registration: Registration, card: ParsedAgentCard, owner: Caller) -> Preview:
    """Preview the registration of an A2A agent. Each digest covers the summary and the whole item."""
    with journal.dry_run_transaction():
        registration_status = register_agent(registration, card, owner)
        approved_capabilities = EndpointCapability.objects.filter(endpoint__agent_id=registration.agent_id).exclude(
            capability=None
        )
        capability_by_tag = dict(approved_capabilities.values_list("tag", "capability__name"))
    items = []
    for tag in registration.capabilities:
        if tag in capability_by_tag:
            effect = f"Will receive calls to the existing capability {capability_by_tag[tag]} immediately."
        elif tag in registration_status.rejected_capabilities:
            effect = f"Rejected: {registration_status.rejected_capabilities[tag]}"
        else:
            effect = "Will be pending approval as a capability request."
        skill = card.resolve_skill(tag)
        definition = format_definition(
            {"description": skill.description, "tags": skill.tags, "examples": skill.examples}
        )
        items.append(PreviewItem(tag, effect, definition, needs_attention=tag in capability_by_tag))
    if card.extensions:
        definition = format_definition({"extensions": msgspec.to_builtins(card.extensions)})
        items.append(PreviewItem("Extensions", "Will be listed in the capability's card.", definition))
    summary = f"Calls and the bearer token will go to {redact_secrets(card.url)}."
    return Preview(summary, [item._replace(digest=_hash_item(summary, item)) for item in items])


def _describe_replica_tool(row: ReplicaTool, has_tool: bool, tool_existed: bool) -> PreviewItem:
    definition = format_tool(row.values)
    if row.refusal:
        return PreviewItem(row.name, f"Will not be imported: {row.refusal}", definition, needs_attention=True)
    if not row.matches_approved:
        effect = "Differs from the approved definition: will be pending review." if has_tool else NAME_CONFLICT_MESSAGE
        return PreviewItem(row.name, effect, definition, needs_attention=True)
    if tool_existed:
        return PreviewItem(row.name, "Already approved. This endpoint will receive its calls.", definition)
    return PreviewItem(row.name, "Will be approved as a new tool.", definition, row.digest)


def _hash_item(summary: str, item: PreviewItem) -> str:
    return sha256(msgspec.json.encode([summary, item])).hexdigest()
