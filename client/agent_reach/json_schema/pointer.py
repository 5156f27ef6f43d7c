"""JSON Pointers (RFC 6901), in the URI fragment form that follows the `#` of a `$ref`."""

from typing import Any
from urllib.parse import unquote


def resolve_pointer(pointer: str, node: Any) -> Any:
    """Return the value at `pointer` within `node`. Raise LookupError if there is none."""
    try:
        for token in unquote(pointer).split("/")[1:]:
            node = node[int(token) if isinstance(node, list) else token.replace("~1", "/").replace("~0", "~")]
    except (TypeError, ValueError):
        raise LookupError(pointer) from None
    return node
