"""Permissions of an API key: for each kind of action, a list of name patterns in which `*` is a wildcard."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from agent_reach.wire.types import StrictStruct, make_pattern_constraint

Pattern = Annotated[str, make_pattern_constraint("[A-Za-z0-9_.:@*-]+", "a name, in which * is a wildcard", 200)]
Patterns = Annotated[tuple[Pattern, ...], Meta(max_length=1000)]

GRANT_KINDS = ("provides", "reaches", "tools", "subscribes", "produces", "context_owners")


class Grants(StrictStruct, frozen=True, kw_only=True):
    provides: Patterns = ()
    reaches: Patterns = ()
    tools: Patterns = ()
    subscribes: Patterns = ()
    produces: Patterns = ()
    context_owners: Patterns = ()  # API key names whose shared contexts it accepts


ALL_GRANTS = Grants(**dict.fromkeys(GRANT_KINDS, ("*",)))


def merge_grants(grant_sets: Iterable[Grants]) -> Grants:
    grant_sets = list(grant_sets)
    return Grants(
        **{kind: tuple(pattern for grants in grant_sets for pattern in getattr(grants, kind)) for kind in GRANT_KINDS}
    )


def is_granted(patterns: tuple[str, ...], name: str, aliases: Iterable[str] = ()) -> bool:
    """Return whether `patterns` match `name` or one of its `aliases`.

    An alias must match exactly, so that merging a tag into a capability cannot widen a wildcard grant.
    """
    return (
        name in patterns
        or "*" in patterns
        or any(fnmatchcase(name, pattern) for pattern in patterns)
        or any(alias in patterns for alias in aliases)
    )
