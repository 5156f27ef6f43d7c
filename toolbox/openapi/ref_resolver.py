"""Resolution of `$ref` within one document. External references are never fetched."""

from functools import cached_property
from typing import Any

from agent_reach.json_schema.pointer import resolve_pointer

MAX_REF_HOPS = 100


class UnsupportedOperation(Exception):
    """An operation cannot be imported as a tool. The message is the reason shown to the operator."""


class RefResolver:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._targets: dict[str, Any] = {}

    def get_target(self, ref: Any) -> Any:
        if not isinstance(ref, str):
            raise UnsupportedOperation("A $ref is not a string. In YAML, quote a $ref that starts with #.")
        if ref not in self._targets:
            self._targets[ref] = self._find_target(ref)
        return self._targets[ref]

    def resolve_object(self, node: Any) -> Any:
        """Follow the `$ref` chain of a parameter, body, response or path item.

        Siblings of a `$ref` override its target.
        """
        for _ in range(MAX_REF_HOPS):
            if not (isinstance(node, dict) and "$ref" in node):
                return node
            target = self.get_target(node["$ref"])
            siblings = {key: value for key, value in node.items() if key != "$ref"}
            node = target | siblings if siblings and isinstance(target, dict) else target
        raise UnsupportedOperation(f"A $ref chain is circular, or longer than {MAX_REF_HOPS} hops.")

    def collect_subschemas(self, schema: Any) -> list[dict[str, Any]]:
        """Return `schema` and the schemas that it includes through `$ref` and `allOf`."""
        subschemas_by_id: dict[int, dict[str, Any]] = {}
        stack = [schema]
        while stack:
            node = stack.pop()
            if isinstance(node, dict) and id(node) not in subschemas_by_id and len(subschemas_by_id) < MAX_REF_HOPS:
                subschemas_by_id[id(node)] = node
                stack += [self.get_target(node["$ref"])] if "$ref" in node else []
                stack += node["allOf"][::-1] if isinstance(node.get("allOf"), list) else []
        return list(subschemas_by_id.values())

    def _find_target(self, ref: str) -> Any:
        base_uri, _, pointer = ref.partition("#")
        if base_uri and base_uri not in self._schemas_by_identifier:
            raise UnsupportedOperation(f"$ref {ref[:200]} refers to another document, which is never fetched.")
        node: Any = self._schemas_by_identifier[base_uri] if base_uri else self._document
        try:
            if pointer and not pointer.startswith("/"):
                return self._schemas_by_identifier[f"#{pointer}"]
            return resolve_pointer(pointer, node)
        except LookupError:
            raise UnsupportedOperation(f"$ref {ref[:200]} was not found in the document.") from None

    @cached_property
    def _schemas_by_identifier(self) -> dict[str, Any]:
        """The schemas that have an `$id` or an `$anchor`, keyed by the id or by `#anchor`."""
        schemas: dict[str, Any] = {}
        stack: list[Any] = [self._document]
        while stack:
            node = stack.pop()
            if isinstance(node, dict):
                for key, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(node.get(key), str):
                        schemas[prefix + node[key]] = node
                stack += node.values()
            elif isinstance(node, list):
                stack += node
        return schemas
