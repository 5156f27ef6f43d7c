"""Builds a capability's agent card.

It advertises only what every endpoint in the pool supports, and is valid in both A2A 1.0 and 0.3.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from agent_reach.dispatch.pool import Pool
from protocols.a2a import wire
from protocols.a2a.card_parser import ParsedAgentCard

T = TypeVar("T")

DEFAULT_MODES = ["text/plain", "application/json"]
NON_A2A_AGENT_CARD = ParsedAgentCard({}, False, DEFAULT_MODES, DEFAULT_MODES, [], [])
SECURITY_SCHEME_NAME = "key"


def build_agent_card(
    capability: str, url: str, pool: Pool | None, agent_cards: Mapping[str, ParsedAgentCard], *, is_public: bool = False
) -> dict[str, Any]:
    """Return the card of `capability`. `agent_cards` has the cards of A2A endpoints by agent_id.

    With `is_public`, omit the description, tags, examples, extensions and version.
    """
    members = pool.members if pool else {}
    cards = [agent_cards.get(agent_id, NON_A2A_AGENT_CARD) for agent_id in members] or [NON_A2A_AGENT_CARD]
    tags = [member.tag for member in members.values()] or [capability]
    member_skills = [card.resolve_skill(tag) for card, tag in zip(cards, tags, strict=True)]
    input_modes = intersect_modes([member_skill.input_modes or DEFAULT_MODES for member_skill in member_skills])
    output_modes = intersect_modes([member_skill.output_modes or DEFAULT_MODES for member_skill in member_skills])
    skill: dict[str, Any] = {
        "id": capability,
        "name": capability,
        "description": f"The capability {capability}",
        "tags": [capability],
    }
    capabilities: dict[str, Any] = {
        "streaming": all(card.streaming for card in cards),
        "pushNotifications": False,
        "extendedAgentCard": True,
    }
    if pool and not is_public:
        descriptions = {member_skill.description for member_skill in member_skills}
        common_description = descriptions.pop() if len(descriptions) == 1 else None
        skill["description"] = pool.description or common_description or skill["description"]
        skill["tags"] = intersect_lists([member_skill.tags or [] for member_skill in member_skills]) or [capability]
        skill["examples"] = intersect_lists([member_skill.examples or [] for member_skill in member_skills])
        capabilities["extensions"] = intersect_lists([card.extensions for card in cards])
    bearer_scheme = {"scheme": "bearer", "description": "An Agent-Reach API key that is granted this capability"}
    return {
        "name": capability,
        "description": skill["description"],
        "version": (not is_public and pool and pool.default_version) or "1",
        "capabilities": capabilities,
        "defaultInputModes": input_modes,
        "defaultOutputModes": output_modes,
        "skills": [skill],
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": version} for version in wire.VERSIONS
        ],
        "securitySchemes": {
            SECURITY_SCHEME_NAME: {"httpAuthSecurityScheme": bearer_scheme, "type": "http", **bearer_scheme}
        },
        "securityRequirements": [{"schemes": {SECURITY_SCHEME_NAME: {"list": []}}}],
        # The same information in the fields of A2A 0.3.
        "url": url,
        "preferredTransport": "JSONRPC",
        "protocolVersion": "0.3.0",
        "security": [{SECURITY_SCHEME_NAME: []}],
        "supportsAuthenticatedExtendedCard": True,
    }


def intersect_modes(mode_lists: Sequence[Sequence[str]]) -> list[str]:
    """Return the media types that every list accepts. Wildcards match: `image/*` and `image/png` give `image/png`."""
    mode_sets = [set(modes) for modes in mode_lists]
    candidates = dict.fromkeys(mode for modes in mode_lists for mode in modes)
    return [
        mode
        for mode in candidates
        if all(mode_set & {mode, f"{mode.partition('/')[0]}/*", "*/*"} for mode_set in mode_sets)
    ]


def intersect_lists(lists: Sequence[Sequence[T]]) -> list[T]:
    """Return the items that occur in all `lists`, in the order of the first."""
    return [item for item in lists[0] if all(item in other_list for other_list in lists[1:])]
