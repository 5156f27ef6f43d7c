"""The MCP constants and types that the relay reads or writes. Values that it only forwards stay raw JSON."""

from importlib.metadata import version
from typing import Any

from msgspec import Raw, Struct, field

from protocols.jsonrpc import ABSENT

STATELESS_VERSION = "2026-07-28"  # has no handshake and no session
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")  # for tools, the older two are subsets of the first

PROTOCOL_VERSION_META_KEY = "io.modelcontextprotocol/protocolVersion"
CLIENT_CAPABILITIES_META_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_META_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_META_KEY = "io.modelcontextprotocol/serverInfo"
HEADER_KEYWORD = "x-mcp-header"  # marks an input schema's argument that is also sent as a header

UNSUPPORTED_VERSION = -32022

SERVER_PREFIX = "server:"  # starts the `endpoint` of a tool that a registered server's replicas provide

RELAY_INFO = {"name": "agent-reach", "version": version("agent-reach-relay")}


class Implementation(Struct):
    name: str = ""


class ResultMeta(Struct):
    server: Implementation | None = field(default=None, name=SERVER_INFO_META_KEY)


class DiscoverResult(Struct, rename="camel"):
    supported_versions: list[str]
    meta: ResultMeta | None = field(default=None, name="_meta")


class InitializeResult(Struct, rename="camel"):
    protocol_version: str
    server_info: Implementation | None = None


class ListToolsResult(Struct, rename="camel"):
    tools: list[Raw]
    next_cursor: str | None = None


class ListedTool(Struct, rename="camel"):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    output_schema: dict[str, Any] | None = None
    annotations: dict[str, Any] | None = None


class ContentBlock(Struct):
    type: str
    text: str = ""


class ProgressParams(Struct):
    progress: float
    total: float | None = None
    message: str | None = None


class CallToolResult(Struct, rename="camel"):
    content: Raw = ABSENT
    structured_content: Raw = ABSENT
    is_error: bool | None = False
    result_type: str = "complete"


def has_header_arguments(input_schema: dict[str, Any]) -> bool:
    """Return whether `input_schema` uses the `x-mcp-header` keyword at any depth."""
    return f"'{HEADER_KEYWORD}':" in repr(input_schema)
