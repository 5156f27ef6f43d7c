"""Retention rules, and the rank that they assign to each block. Blocks with a higher rank are dropped first.

Ranks are stored and indexed, so a window reads the blocks that it needs without scanning the others.
"""

from enum import IntEnum
from functools import reduce
from operator import and_
from typing import Annotated

import msgspec
from django.db.models import Case, Q, Value, When
from msgspec import Meta

from agent_reach.wire.types import StrictStruct
from context.formats.openai import INSTRUCTION_ROLES, Label, Role
from context.models import Block, Context
from reach_common.errors import ValidationError

MAX_RULES = 20


class Rank(IntEnum):
    KEEP = 0
    DIALOGUE = 1
    EXCHANGE = 2
    REASONING = 3
    # The `drop_first` rules have higher ranks than these, and the first rule has the highest.


EXCHANGE_LABEL = "exchange"


class RuleMatcher(StrictStruct, frozen=True, omit_defaults=True):
    """Matches a message if all of the given fields match. A tool call and its results are matched as one unit."""

    role: Role | None = None
    kind: Label | None = None
    tag: Label | None = None

    def __str__(self) -> str:
        return " and ".join(label.replace(":", " ", 1) for label in self.labels)

    @property
    def labels(self) -> list[str]:
        return [f"{name}:{value}" for name, value in msgspec.structs.asdict(self).items() if value]


class RetentionRules(StrictStruct, frozen=True):
    """Windows always include what matches `keep`, and omit what matches `drop_first` before anything else."""

    keep: Annotated[list[RuleMatcher], Meta(max_length=MAX_RULES)] = []
    drop_first: Annotated[list[RuleMatcher], Meta(max_length=MAX_RULES)] = []

    def validate_matchers(self) -> None:
        for name in self.__struct_fields__:
            for index, matcher in enumerate(getattr(self, name)):
                if not matcher.labels:
                    raise ValidationError(f"{name}[{index}]", "must set at least one of `role`, `kind` and `tag`.")


class BlockRanker:
    """Gives a block the rank of the first rule that matches: in Python for new blocks, in SQL for stored ones."""

    def __init__(self, context: Context) -> None:
        rules = msgspec.convert(context.rules, RetentionRules)
        self.max_rank = Rank.REASONING + len(rules.drop_first)
        self._rules: list[tuple[list[str], int, str]] = [  # (required labels, rank, description)
            *(([f"role:{role}"], Rank.KEEP, "instruction") for role in INSTRUCTION_ROLES),
            *((matcher.labels, Rank.KEEP, f"keep {matcher}") for matcher in rules.keep),
            *(
                (matcher.labels, self.max_rank - index, f"drop {matcher} first")
                for index, matcher in enumerate(rules.drop_first)
            ),
            ([EXCHANGE_LABEL], Rank.EXCHANGE, "tool exchange"),
            (["kind:reasoning"], Rank.REASONING, "reasoning"),
        ]

    def rank_block(self, block: Block) -> tuple[int, str]:
        """Return the rank of `block` and a description of the rule that assigned it."""
        if block.pinned:
            return Rank.KEEP, "pinned"
        block_labels = set(block.labels.split())
        matches = ((rank, rule) for labels, rank, rule in self._rules if block_labels.issuperset(labels))
        return next(matches, (Rank.DIALOGUE, "dialogue"))

    def build_rank_expression(self) -> Case:
        cases = (
            When(reduce(and_, (Q(labels__contains=f" {label} ") for label in labels)), then=Value(int(rank)))
            for labels, rank, _ in self._rules
        )
        return Case(When(pinned=True, then=Value(int(Rank.KEEP))), *cases, default=Value(int(Rank.DIALOGUE)))
