"""The definition of a gRPC tool."""

from typing import Annotated

from agent_reach.wire.types import make_pattern_constraint
from toolbox.specs import ToolSpec

MethodName = Annotated[
    str, make_pattern_constraint("[A-Za-z_][A-Za-z0-9_.]*/[A-Za-z0-9_]+", "package.Service/Method", 500)
]


class GrpcSpec(ToolSpec, frozen=True, kw_only=True):
    method: MethodName
    descriptor_set: str | None = None
