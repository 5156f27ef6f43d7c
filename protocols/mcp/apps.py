"""Installs the MCP tool adapter and upstream protocol at start-up."""

from django.apps import AppConfig


class McpConfig(AppConfig):
    name = "protocols.mcp"

    def ready(self) -> None:
        from protocols.mcp.actions import close_tool_requests
        from protocols.mcp.client.protocol import McpUpstream
        from protocols.mcp.client.tool_adapter import McpAdapter
        from protocols.probe_writer import probe_writer
        from registry.signals import last_api_key_revoked
        from routing import upstream_protocols
        from toolbox import adapters

        adapters.adapter_classes["mcp"] = McpAdapter
        upstream_protocols.protocols_by_name["mcp"] = McpUpstream(probe_writer)
        last_api_key_revoked.connect(close_tool_requests)
