"""Three-way merge and comparison of JSON objects. `UNSET` stands for an absent key."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct

from reach_common.validation import join_path


class Difference(Struct):
    """`field` is a dotted path. `before` or `after` is omitted where the field is absent."""

    field: str
    before: Any = UNSET
    after: Any = UNSET


def merge_edits(base: Any, edited: Any, incoming: Any) -> Any:
    """Apply the changes from `base` to `incoming` to `edited`. Where both changed a value, `edited` wins."""
    if incoming in (base, edited):
        return edited
    if not (isinstance(edited, dict) and isinstance(incoming, dict)):
        return incoming if edited == base else edited
    reference = base if isinstance(base, dict) else incoming
    if reference and reference.keys().isdisjoint(edited):
        return edited  # replaced entirely, for example by a shorthand schema
    base = base if isinstance(base, dict) else {}
    merged = {
        key: merge_edits(base.get(key, UNSET), edited.get(key, UNSET), incoming.get(key, UNSET))
        for key in edited | incoming
    }
    return {key: value for key, value in merged.items() if value is not UNSET}


def find_differences(before: Any, after: Any, path: str = "") -> Iterator[Difference]:
    """Yield the differences between `before` and `after`, descending into objects but not into lists."""
    if before == after:
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from find_differences(before.get(key, UNSET), after.get(key, UNSET), join_path(path, key))
    else:
        yield Difference(path, before, after)
