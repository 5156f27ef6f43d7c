"""Parses an agent card into the fields that the relay stores.

The official SDK is not used, so that Celery workers, which also read cards, never load it.
"""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from protocols.a2a import wire
from protocols.a2a.wire import Version
from reach_common import validation
from reach_common.errors import ValidationError
from reach_common.redaction import TextKind, redact_secrets
from reach_common.secret_forms import Secrets, collect_endpoint_secrets

MediaTypes = list[str]


class Interface(Struct):
    """The address of an agent's JSON-RPC interface for one A2A version."""

    url: str
    tenant: str = ""


class Skill(Struct, rename="camel"):
    id: str
    name: str = ""
    description: str | None = None
    tags: list[str] | None = None
    examples: list[str] | None = None
    input_modes: MediaTypes | None = None
    output_modes: MediaTypes | None = None

    @property
    def capability_tag(self) -> str:
        """The capability tag derived from `id`, or else from `name`. Empty if neither gives a valid tag."""
        word_lists = (re.findall("[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z0-9]+", text) for text in (self.id, self.name))
        tags = ("_".join(words).lower()[:64].rstrip("_") for words in word_lists)
        return next((tag for tag in tags if tag[:1].isalpha()), "")


class Extension(Struct, omit_defaults=True):
    uri: str
    description: str | None = None
    required: bool | None = None
    params: dict[str, Any] | None = None


class ParsedAgentCard(Struct):
    """An agent card, independent of its A2A version.

    It is stored as JSON in `AgentCard.profile`, so renaming a field here or in a nested struct requires a data
    migration.
    """

    interfaces: dict[Version, Interface]
    streaming: bool
    input_modes: MediaTypes
    output_modes: MediaTypes
    skills: list[Skill]
    extensions: list[Extension]

    def select_version(self, preferred_version: Version = "1.0") -> Version:
        return preferred_version if preferred_version in self.interfaces else next(iter(self.interfaces))

    @property
    def url(self) -> str:
        return self.interfaces[self.select_version()].url

    def apply_update(self, update: "ParsedAgentCard") -> "ParsedAgentCard":
        """Return `update` with this card's skills and extensions, whose text reaches callers and so must not change.

        Only the skills' media types are taken from `update`.
        """
        updated_skills = {skill.id: skill for skill in update.skills}
        skill_pairs = ((skill, updated_skills.get(skill.id, skill)) for skill in self.skills)
        skills = [
            replace(old_skill, input_modes=new_skill.input_modes, output_modes=new_skill.output_modes)
            for old_skill, new_skill in skill_pairs
        ]
        return replace(update, skills=skills, extensions=self.extensions)

    def redact_text(self, secrets: Secrets) -> "ParsedAgentCard":
        """Return a copy with `secrets` redacted, except in `interfaces`, which the relay needs and never shows."""
        secrets += collect_endpoint_secrets(None, *(interface.url for interface in self.interfaces.values()))
        redacted_fields = redact_secrets(msgspec.to_builtins(self), secrets, TextKind.RESULT)
        return replace(msgspec.convert(redacted_fields, ParsedAgentCard), interfaces=self.interfaces)

    def resolve_skill(self, tag: str) -> Skill:
        """Return the skill for `tag`, with the card's default modes where it declares none."""
        skill = next((candidate for candidate in self.skills if candidate.capability_tag == tag), Skill(tag))
        input_modes = _normalize_modes(skill.input_modes or self.input_modes)
        output_modes = _normalize_modes(skill.output_modes or self.output_modes)
        return replace(skill, id=tag, input_modes=input_modes, output_modes=output_modes)


def _normalize_modes(modes: MediaTypes) -> MediaTypes:
    """Expand "text", a common shorthand for "text/plain"."""
    return ["text/plain" if mode == "text" else mode for mode in modes]


class _InterfaceEntry(Struct, rename="camel"):
    url: Annotated[str, Meta(max_length=2000)]
    protocol_binding: str | None = None
    transport: str | None = None  # the 0.3 name of `protocol_binding`
    protocol_version: str | None = None
    tenant: str | None = None


class _Capabilities(Struct):
    streaming: bool | None = None
    extensions: list[Extension] | None = None


class _WireCard(Struct, rename="camel"):
    """The fields of an A2A 1.0 or 0.3 card, as an agent serves them."""

    supported_interfaces: list[_InterfaceEntry] | None = None
    url: Annotated[str, Meta(max_length=2000)] | None = None  # this field and the next three are from 0.3
    preferred_transport: str | None = None
    protocol_version: str | None = None
    additional_interfaces: list[_InterfaceEntry] | None = None
    capabilities: _Capabilities | None = None
    default_input_modes: MediaTypes | None = None
    default_output_modes: MediaTypes | None = None
    skills: list[Skill] | None = None


def parse_card(raw_card: bytes) -> ParsedAgentCard:
    """Parse an agent card of either version, or raise `ValidationError`."""
    card = validation.decode_json(raw_card, _WireCard)
    capabilities = card.capabilities or _Capabilities()
    return ParsedAgentCard(
        interfaces=_select_interfaces(card),
        streaming=bool(capabilities.streaming),
        input_modes=card.default_input_modes or [],
        output_modes=card.default_output_modes or [],
        skills=card.skills or [],
        extensions=capabilities.extensions or [],
    )


def _select_interfaces(card: _WireCard) -> dict[Version, Interface]:
    """Return the first JSON-RPC interface of each supported version."""
    entries = card.supported_interfaces or []
    if not entries and card.url:
        preferred_entry = _InterfaceEntry(card.url, card.preferred_transport or "JSONRPC")
        entries = [preferred_entry, *(card.additional_interfaces or [])]
    declared_version = card.protocol_version or ("1.0" if card.supported_interfaces else "0.3")
    # Agents built with a 0.3 SDK often declare 0.2.x, which has the same methods.
    default_version = re.sub(r"^0\.2\b", "0.3", declared_version)
    interfaces: dict[Version, Interface] = {}
    for entry in entries:
        version = wire.parse_version(entry.protocol_version or default_version)
        if version and (entry.protocol_binding or entry.transport or "").upper() == "JSONRPC":
            interfaces.setdefault(version, Interface(entry.url, entry.tenant or ""))
    if not interfaces:
        raise ValidationError("", f"The agent card has no JSONRPC interface for A2A {' or '.join(wire.VERSIONS)}.")
    origin = next(iter(interfaces.values())).url.split("/")[:3]  # an endpoint has one origin and one token
    return {version: interface for version, interface in interfaces.items() if interface.url.split("/")[:3] == origin}
