"""The definition of an SQL tool."""

from typing import Annotated

from msgspec import Meta

from agent_reach.wire.types import Milliseconds
from toolbox.specs import ToolSpec


class SqlSpec(ToolSpec, frozen=True, kw_only=True):
    statement: Annotated[str, Meta(min_length=1, max_length=100_000)]
    read_only: bool = True
    max_rows: Annotated[int, Meta(ge=1, le=100_000)] = 1000
    timeout_ms: Milliseconds = 30_000
