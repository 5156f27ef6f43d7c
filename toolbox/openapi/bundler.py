"""Bundles schemas with their `$defs` into self-contained schemas of bounded size.

If a document's schemas refer to each other, every tool could hold a copy of all of them, so the tools share a size
budget. An input schema that exceeds its share first loses the annotations (titles, descriptions and examples) of its
most distant `$defs`. If it is still too large, it keeps the nearest `$defs` and only the types of the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from agent_reach.wire.types import MAX_DEPTH
from toolbox.openapi.schema_converter import SchemaConverter

MIN_SHARE_BYTES = 2000
MIN_DIRECT_DEFS_BYTES = 16_000  # for the root schemas and the $defs that they refer to directly
STUB_BYTES = 40  # the approximate size of a $defs entry that is reduced to its type
MAX_DEFS = 400  # compiling a validator recurses along the chain of $refs


class Bundle(NamedTuple):
    """Converted schemas and the `$defs` that they use. `is_complete` is false if constraints were dropped."""

    schemas: list[Any]
    defs: dict[str, Any]
    size_bytes: int
    is_complete: bool


def build_full_bundle(converter: SchemaConverter, nodes: Sequence[Any], max_bytes: int) -> Bundle | None:
    """Bundle `nodes` with every schema that they refer to. Return None if that exceeds `max_bytes` or `MAX_DEFS`."""
    roots = [converter.convert_schema(node, is_complete=True) for node in nodes]
    size_bytes, defs = sum(root.size_bytes for root in roots), dict[str, Any]()
    queue = [name for root in roots for name in root.dependencies]
    for name in queue:
        if name not in defs and size_bytes <= max_bytes:
            if len(defs) == MAX_DEFS:
                return None
            converted = converter.convert_schema(converter.source_schemas[name], is_complete=True)
            defs[name], size_bytes = converted.schema, size_bytes + converted.size_bytes + len(name)
            queue += converted.dependencies
    return Bundle([root.schema for root in roots], defs, size_bytes, True) if size_bytes <= max_bytes else None


def strip_bundle_annotations(converter: SchemaConverter, bundle: Bundle, max_bytes: int) -> Bundle | None:
    """Remove annotations from `bundle.defs`, most distant first, until the bundle fits in `max_bytes`.

    Every constraint is kept. Return None if the bundle still does not fit.
    """
    size_bytes, defs = bundle.size_bytes, dict(bundle.defs)
    for name in reversed(bundle.defs):
        stripped = converter.get_stripped_def(name)
        annotated = converter.convert_schema(converter.source_schemas[name], is_complete=True)
        defs[name] = stripped.schema
        size_bytes -= annotated.size_bytes - stripped.size_bytes
        if size_bytes <= max_bytes:
            return Bundle(bundle.schemas, defs, size_bytes, True)
    return None


def build_truncated_bundle(converter: SchemaConverter, nodes: Sequence[Any], share_bytes: int) -> Bundle:
    """Bundle `nodes` in about `share_bytes`, reducing the `$defs` that do not fit to their types.

    The result accepts every value that the full bundle accepts.
    """
    direct_limit_bytes = max(share_bytes, MIN_DIRECT_DEFS_BYTES)
    for depth in (MAX_DEPTH, 6, 4, 3, 2, 1, 0):
        roots = [converter.convert_schema(node, is_complete=False, max_depth=depth) for node in nodes]
        if (size_bytes := sum(root.size_bytes for root in roots)) <= direct_limit_bytes:
            break
    queue = list(dict.fromkeys(name for root in roots for name in root.dependencies))
    direct_count, queued_names, defs = len(queue), set(queue), {}
    for index, name in enumerate(queue):
        converted = converter.convert_schema(converter.source_schemas[name], is_complete=False)
        new_names = [def_name for def_name in converted.dependencies if def_name not in queued_names]
        limit_bytes = direct_limit_bytes if index < direct_count else share_bytes
        reserved_bytes = STUB_BYTES * (len(queue) - index + len(new_names))
        available_bytes = limit_bytes - size_bytes - reserved_bytes
        if converted.size_bytes <= available_bytes and len(queued_names) + len(new_names) <= MAX_DEFS:
            queue += new_names
            queued_names.update(new_names)
        else:
            converted = converter.convert_schema(converter.source_schemas[name], is_complete=False, max_depth=0)
        defs[name], size_bytes = converted.schema, size_bytes + converted.size_bytes + len(name)
    return Bundle([root.schema for root in roots], defs, size_bytes, False)


def compute_fair_share(sizes: Sequence[int], budget_bytes: int, max_bytes: int) -> int:
    """Return the size limit per bundle under max-min fairness, or `max_bytes` if all `sizes` fit in `budget_bytes`."""
    for index, size in enumerate(sorted(sizes)):
        share_bytes = budget_bytes // (len(sizes) - index)
        if size > share_bytes:
            return max(MIN_SHARE_BYTES, share_bytes)
        budget_bytes -= size
    return max_bytes
