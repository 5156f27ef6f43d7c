"""Lists an MCP server's tools, and converts each to a tool definition."""

import re
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.types import MAX_BODY_BYTES
from protocols import jsonrpc
from protocols.mcp import wire
from protocols.mcp.client import sessions
from protocols.mcp.client.http_clients import McpHttpClient
from protocols.mcp.client.tool_adapter import MAX_TOOL_NAME_LENGTH
from reach_common.errors import ValidationError
from reach_common.redaction import TextKind, redact_secrets
from toolbox import actions, schemas
from toolbox.adapters.base import UpstreamError

MAX_TOOLS = MAX_PAGES = 1000
HINT_LABELS = {"readOnlyHint": "read-only", "idempotentHint": "idempotent", "destructiveHint": "destructive"}


class DiscoveredTool(NamedTuple):
    """A tool that a server lists. With a `validation_error`, it cannot be imported and has no `digest`."""

    name: str
    values: dict[str, Any]
    digest: str = ""
    hints: str = ""
    validation_error: str = ""


async def list_tools(client: McpHttpClient) -> list[Raw]:
    """Fetch all pages of `tools/list`, and return the redacted definitions. Raises `UpstreamError`."""
    tools: list[Raw] = []
    params: dict[str, Any] = {}
    total_bytes = 0
    for _ in range(MAX_PAGES):
        response = await sessions.send_request(client, "tools/list", params)
        if response.error and response.error.code == jsonrpc.METHOD_NOT_FOUND and not tools:
            return []  # the server has only resources or prompts
        page = response.decode_result(wire.ListToolsResult)
        tools, total_bytes = tools + page.tools, total_bytes + len(response.result)
        if len(tools) > MAX_TOOLS or total_bytes > MAX_BODY_BYTES:
            limit = f"{MAX_TOOLS:,} tools or {MAX_BODY_BYTES // 2**20} MiB"
            raise UpstreamError(f"tools/list returned more than {limit}", Outcome.INVALID_RESULT)
        if not page.next_cursor:
            return redact_secrets(tools, client.secrets, TextKind.RESULT)
        if page.next_cursor == params.get("cursor"):
            break
        params = {"cursor": page.next_cursor}
    raise UpstreamError(f"tools/list repeated a cursor or exceeded {MAX_PAGES:,} pages", Outcome.INVALID_RESULT)


def compute_fingerprint(raw_tools: list[Raw]) -> str:
    return sha256(b"".join(sorted(map(bytes, raw_tools)))).hexdigest()


def derive_local_name(remote_name: str, prefix: str) -> str:
    """Return a tool name that model APIs accept. MCP also allows characters, such as dots, that most reject."""
    name = prefix + re.sub("[^A-Za-z0-9_-]", "_", remote_name)
    name = name if name[:1].isalpha() else f"tool_{name}"
    return name if len(name) <= 64 else f"{name[:55]}_{sha256(name.encode()).hexdigest()[:8]}"


def parse_tools(raw_tools: list[Raw], prefix: str) -> dict[str, DiscoveredTool]:
    """Return the tools by their names on the server. An invalid tool does not affect the others."""
    tools_by_name: dict[str, DiscoveredTool] = {}
    for raw_tool in raw_tools:
        try:
            tool = msgspec.json.decode(raw_tool, type=wire.ListedTool)
        except (msgspec.ValidationError, ValueError) as error:
            remote_name = _extract_tool_name(raw_tool)
            discovered_tool = DiscoveredTool("", {}, validation_error=f"Not a valid MCP tool definition: {error}.")
        else:
            remote_name, discovered_tool = tool.name, _validate_tool(tool, derive_local_name(tool.name, prefix))
        remote_name = remote_name.replace("\0", "_")[:MAX_TOOL_NAME_LENGTH]
        if remote_name in tools_by_name:
            discovered_tool = DiscoveredTool("", {}, validation_error="The server lists this tool name more than once.")
        tools_by_name[remote_name] = discovered_tool._replace(
            name=derive_local_name(remote_name, prefix),
            validation_error=discovered_tool.validation_error.replace("\0", "_")[:500],
        )
    return tools_by_name


def _validate_tool(tool: wire.ListedTool, name: str) -> DiscoveredTool:
    values = {
        "description": tool.description or "",
        "tool": tool.name,
        "input_schema": schemas.add_schema_dialect(tool.input_schema, is_input=True),
        "output_schema": schemas.add_schema_dialect(tool.output_schema, is_input=False) if tool.output_schema else None,
    }
    try:
        actions.parse_definition({"name": name, "protocol": "mcp", "endpoint": f"{wire.SERVER_PREFIX}any", **values})
    except ValidationError as error:
        return DiscoveredTool(name, {}, validation_error=error.detail)
    annotations = tool.annotations or {}
    hints = ", ".join(label for annotation, label in HINT_LABELS.items() if annotations.get(annotation) is True)
    return DiscoveredTool(name, values, sha256(msgspec.json.encode(values, order="sorted")).hexdigest(), hints)


def _extract_tool_name(raw_tool: Raw) -> str:
    try:
        return msgspec.json.decode(raw_tool, type=wire.Implementation).name
    except (msgspec.ValidationError, ValueError):
        return ""
