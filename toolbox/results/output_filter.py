"""A tool's `output_filter`, which keeps only the listed fields of a result. Kept values are copied byte for byte."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypedDict

import msgspec
from msgspec import Raw

FilterTree = dict[str, Any]  # field name -> subtree; an empty tree keeps the entire value

_decode_one_level = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode
_encode_json = msgspec.json.Encoder().encode


class CompiledFilter(FilterTree):
    """The root of a filter tree, with a cached decoder that applies it."""

    @cached_property
    def decoder(self) -> Callable[[Raw], Any]:
        """A function that decodes and filters in one pass.

        It handles the common case, in which each path segment holds an object or a list of objects.
        """
        # msgspec does not match a TypedDict field whose name is not ASCII, or needs a JSON escape.
        if repr(self).isascii() and "\\" not in repr(self):
            return msgspec.json.Decoder(_build_decoder_type(self)).decode
        return partial(_prune_value, filter_tree=self)


def compile_filter(paths: list[str]) -> CompiledFilter:
    """Build a filter tree from dotted `paths`."""
    filter_tree = CompiledFilter()
    for path in sorted(paths, key=lambda path: -path.count(".")):  # deepest first, so that `a` overrides `a.b`
        *parents, leaf = path.split(".")
        subtree: FilterTree = filter_tree
        for parent in parents:
            subtree = subtree.setdefault(parent, {})
        subtree[leaf] = {}
    return filter_tree


def apply_filter(raw_result: Raw, filter_tree: CompiledFilter) -> Raw:
    """Return `raw_result` with only the fields in `filter_tree`. A list is filtered item by item."""
    if not filter_tree:
        return raw_result
    try:
        return Raw(_encode_json(filter_tree.decoder(raw_result)))
    except (ValueError, msgspec.ValidationError):
        return Raw(_encode_json(_prune_value(raw_result, filter_tree)))


def _build_decoder_type(filter_tree: FilterTree) -> Any:
    fields = {name: _build_decoder_type(subtree) if subtree else Raw for name, subtree in filter_tree.items()}
    object_type: Any = TypedDict("level", fields, total=False)  # type: ignore[misc]
    return object_type | list[object_type] | None


def _prune_value(raw_value: Raw, filter_tree: FilterTree) -> Any:
    """Filter `raw_value` one level at a time. This is the slow path, which handles any JSON structure."""
    if not filter_tree:
        return raw_value
    if memoryview(raw_value)[0] not in b"{[":
        return None  # a string in place of an object may contain the very fields to be removed
    container = _decode_one_level(raw_value)
    if isinstance(container, list):
        return [_prune_value(item, filter_tree) for item in container]
    return {name: _prune_value(value, filter_tree[name]) for name, value in container.items() if name in filter_tree}
