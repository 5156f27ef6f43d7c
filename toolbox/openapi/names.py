"""Tool names for OpenAPI operations. Names are deterministic, so that a re-import updates the same tools."""

import re
from hashlib import sha256
from typing import Any

from toolbox.definition import RESERVED_NAMES

MAX_NAME_LENGTH = 64


def assign_tool_names(operations: list[tuple[Any, str, str]]) -> list[str]:
    """Return a unique tool name for each (operationId, method, path) in `operations`.

    In a collision, an operationId that is already a valid name has priority, and the other names get a hash suffix.
    """
    preferred_names = [_derive_tool_name(*operation) for operation in operations]
    names, used_names = list(preferred_names), set(RESERVED_NAMES)
    for index in sorted(range(len(preferred_names)), key=lambda index: preferred_names[index] != operations[index][0]):
        _, method, path = operations[index]
        while names[index] in used_names or len(names[index]) > MAX_NAME_LENGTH:
            digest = sha256(f"{names[index]} {method} {path}".encode()).hexdigest()
            names[index] = f"{preferred_names[index][: MAX_NAME_LENGTH - 7]}_{digest[:6]}"
        used_names.add(names[index])
    return names


def _derive_tool_name(operation_id: Any, method: str, path: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", str(operation_id or ""))
    if not name.strip("_-"):
        return "_".join([method, *re.findall(r"[A-Za-z0-9]+", path)])
    return name if name[0].isalpha() else f"op_{name}"
