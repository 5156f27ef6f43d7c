"""The relay's in-memory cache of the agent cards of A2A endpoints."""

from collections.abc import Callable

import msgspec

from protocols.a2a.card_parser import ParsedAgentCard
from protocols.a2a.models import AgentCard
from registry.journal import Topic
from registry.replication.follower import ChangedSubjects


class AgentCardCache:
    def __init__(self) -> None:
        self.cards: dict[str, ParsedAgentCard] = {}  # by agent_id

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        if changed_subjects is not None and not changed_subjects[Topic.ENDPOINT]:
            return lambda: None
        rows = AgentCard.objects.filter(endpoint__registered=True, endpoint__protocol="a2a")
        if changed_subjects is not None:
            rows = rows.filter(endpoint__agent_id__in=changed_subjects[Topic.ENDPOINT])
        loaded_cards = {
            agent_id: msgspec.convert(stored_card, ParsedAgentCard)
            for agent_id, stored_card in rows.values_list("endpoint__agent_id", "profile")
        }

        def apply_changes() -> None:
            for agent_id in list(self.cards) if changed_subjects is None else changed_subjects[Topic.ENDPOINT]:
                self.cards.pop(agent_id, None)
            self.cards.update(loaded_cards)

        return apply_changes
