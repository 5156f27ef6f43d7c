"""What the view passes to the SDK handlers."""

from typing import NamedTuple

from msgspec import Raw

from protocols import jsonrpc
from protocols.mcp.server.catalog import CatalogEntry, ToolCatalog
from routing.api.base import CallView


class McpRequestContext(NamedTuple):
    """One request. `arguments` is the caller's raw JSON, because the SDK's parser would round long numbers."""

    view: CallView
    catalog: ToolCatalog
    received_at: float
    arguments: Raw = jsonrpc.EMPTY_PARAMS
    is_progress_requested: bool = False
    tool_name: str = ""

    def find_granted_entry(self, name: str) -> CatalogEntry | None:
        return self.catalog.find_entry(name, self.view.caller.grants)

    def list_granted_names(self) -> list[str]:
        return self.catalog.list_names(self.view.caller.grants)
